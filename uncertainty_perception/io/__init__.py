"""Image decoding and frame sources."""
