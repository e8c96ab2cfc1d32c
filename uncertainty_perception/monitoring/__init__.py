"""Per-frame scores and the state machine behind `not_sure`."""
