"""Evenly spaced selection from a sequence."""

import math


def select_even_indices(count: int, max_count: int) -> range:
    """Return at most `max_count` of the indices below `count`, at a constant step from 0."""
    return range(0, count, max(math.ceil(count / max_count), 1))
