"""The large pictures of the samples that were opened last."""

from __future__ import annotations

import threading

import numpy as np
import xxhash

from chunkstore.display.thumbnails import Picture, render

PICTURE_SIDE = 2048
_KEPT = 8


class RecentPictures:
    """A page asks for a picture's range, and then for the picture. One decoding serves both."""

    def __init__(self) -> None:
        self._by_digest: dict[bytes, Picture] = {}
        self._lock = threading.Lock()

    def of(self, value: bytes | np.ndarray) -> Picture:
        if isinstance(value, np.ndarray):
            return render(value, PICTURE_SIDE)
        digest = xxhash.xxh3_128_digest(value)
        picture = self._by_digest.get(digest) or render(value, PICTURE_SIDE)
        with self._lock:
            self._by_digest[digest] = picture
            if len(self._by_digest) > _KEPT:
                oldest = next(iter(self._by_digest))
                del self._by_digest[oldest]
        return picture
