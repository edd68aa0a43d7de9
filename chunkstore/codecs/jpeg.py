"""The frame header of a JPEG, by which a decoder can be made to stop at the last row that is needed."""

from __future__ import annotations

import re
from typing import NamedTuple

_START_OF_SCAN = 0xDA
_PROGRESSIVE = 0xC2
_PLAIN_FRAMES = (0xC0, 0xC1, _PROGRESSIVE)
"""Baseline, extended and progressive, all with Huffman codes."""
_START_OF_IMAGE = b"\xff\xd8\xff"
_END_OF_IMAGE = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
"""Within a scan, 0xFF may be followed by its escape, by padding, or by a restart."""
_MARKER_AFTER_SCANS = re.compile(rb"\xff[^\x00\xff\xd0-\xd7\xc4\xdd\xda]")
"""Between the scans of a progressive file may also stand Huffman tables, and the interval of restarts."""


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
    ending = _MARKER
    at = 2
    # A segment is 0xFF, its type, and its length, which counts itself.
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _START_OF_SCAN:
            # A decoder stops at any other marker, and fills the rest with grey. It may be a changed byte, or
            # the start of a download that broke off and began again.
            found = ending.search(data, at + 2)
            return frame if found and found[0] == _END_OF_IMAGE else None
        if marker in _PLAIN_FRAMES:
            height = int.from_bytes(data[at + 5 : at + 7])
            width = int.from_bytes(data[at + 7 : at + 9])
            if frame or data[at + 4] != 8 or data[at + 9] not in (1, 3) or not width * height:
                return None
            frame = FrameHeader(width, height, at + 5)
            if marker == _PROGRESSIVE:
                ending = _MARKER_AFTER_SCANS
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
