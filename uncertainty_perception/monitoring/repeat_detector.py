"""Recognizes the images of a stalled driver, which cycles through its last few buffers."""

from collections import deque
from typing import Any

import numpy as np

MAX_CYCLE_LENGTH = 32  # V4L2's limit on the number of buffers
WORDS_PER_BLOCK = 127


class RepeatDetector:
    def __init__(self) -> None:
        self._checksums: deque[int] = deque(maxlen=MAX_CYCLE_LENGTH)

    def add_image(self, data: Any) -> bool:
        """Return whether `data`, an image's bytes, equal those of a recent image."""
        # Block sums read every byte, in a twentieth of the time of a CRC.
        words = np.frombuffer(data, np.uint64, len(data) // 8)
        sums = np.add.reduceat(words, np.arange(0, len(words), WORDS_PER_BLOCK))
        checksum = hash(sums.tobytes() + bytes(data[8 * len(words) :]))
        is_repeated = checksum in self._checksums
        if not is_repeated:
            self._checksums.append(checksum)
        return is_repeated
