"""The frame header of a JPEG, by which a decoder can be made to stop at the last row that is needed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_START_OF_SCAN = 0xDA
_PLAIN_FRAMES = (0xC0, 0xC1, 0xC2)
"""Baseline, extended and progressive, all with Huffman codes."""
_START_OF_IMAGE = b"\xff\xd8\xff"
_END_OF_IMAGE = b"\xff\xd9"


class FrameHeader(NamedTuple):
    """The size of a picture, and the place in its file where the height stands."""

    width: int
    height: int
    place: int

    def with_height(self, data: bytes, height: int) -> bytes:
        """The file of the picture's first rows. A decoder passes over the bytes of the others."""
        whole = memoryview(data)
        return b"".join((whole[: self.place], height.to_bytes(2), whole[self.place + 2 :]))


def plain_frame(data: bytes) -> FrameHeader | None:
    """The header of an 8-bit grey or colour JPEG that has its end marker, and so is not cut short."""
    if not data.startswith(_START_OF_IMAGE):
        return None
    frame = None
    at = 2
    # A segment is 0xFF, its type, and its length, which counts itself.
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _START_OF_SCAN:
            # A download that broke off and began again has the end marker of its second try.
            following = data.find(_START_OF_IMAGE, at) if _has_start_marker(data, at) else -1
            return frame if data.rfind(_END_OF_IMAGE, at, following if following > 0 else None) > 0 else None
        if marker in _PLAIN_FRAMES:
            height = int.from_bytes(data[at + 5 : at + 7])
            width = int.from_bytes(data[at + 7 : at + 9])
            if frame or data[at + 4] != 8 or data[at + 9] not in (1, 3) or not width * height:
                return None
            frame = FrameHeader(width, height, at + 5)
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None


def _has_start_marker(data: bytes, at: int) -> bool:
    """NumPy compares all pairs of bytes, at even and odd places, ten times faster than `find` looks."""
    marker = int.from_bytes(_START_OF_IMAGE[:2], "little")
    pairs = (np.frombuffer(data, "<u2", (len(data) - start) // 2, start) for start in (at, at + 1))
    return any((own == marker).any() for own in pairs)
