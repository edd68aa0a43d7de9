"""The frame header of a JPEG, by which a decoder can be made to stop at the last row that is needed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_START_OF_SCAN = 0xDA
_PROGRESSIVE = 0xC2
_PLAIN_FRAMES = (0xC0, 0xC1, _PROGRESSIVE)
"""Baseline, extended and progressive, all with Huffman codes."""
_START_OF_IMAGE = b"\xff\xd8\xff"
_END_OF_IMAGE = b"\xd9"
_WITHIN_A_SCAN = bytes([0x00, 0xFF, *range(0xD0, 0xD8)])
"""What may follow 0xFF: its escape, padding, or a restart."""
_BETWEEN_SCANS = bytes([0xC4, 0xDD, _START_OF_SCAN])
"""Huffman tables, the interval of restarts, and the next scan."""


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
    """The header of an 8-bit grey or colour JPEG whose scans run unbroken to its end marker."""
    if not data.startswith(_START_OF_IMAGE):
        return None
    frame = None
    allowed = _WITHIN_A_SCAN
    at = 2
    # A segment is 0xFF, its type, and its length, which counts itself.
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _START_OF_SCAN:
            return frame if _reaches_its_end(data, at + 2, allowed) else None
        if marker in _PLAIN_FRAMES:
            height = int.from_bytes(data[at + 5 : at + 7])
            width = int.from_bytes(data[at + 7 : at + 9])
            if frame or data[at + 4] != 8 or data[at + 9] not in (1, 3) or not width * height:
                return None
            frame = FrameHeader(width, height, at + 5)
            if marker == _PROGRESSIVE:
                allowed += _BETWEEN_SCANS
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None


def _reaches_its_end(data: bytes, at: int, allowed: bytes) -> bool:
    """Whether the first marker from `at` on, but for those that are `allowed`, is the end of the image.

    A decoder stops at any other, and fills the rest with grey. It may be a changed byte, or the start of a
    download that broke off and began again.
    """
    scans = np.frombuffer(data, np.uint8, offset=at)
    markers = scans[1:][(scans[:-1] == 0xFF).nonzero()]
    return markers.tobytes().lstrip(allowed).startswith(_END_OF_IMAGE)
