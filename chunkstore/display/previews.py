"""What a stored value looks like, worked out in bounded memory and without ever raising for a bad one."""

from __future__ import annotations

import codecs
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np

from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.extensions import inner_extension
from chunkstore.codecs.kinds import type_of_field
from chunkstore.codecs.media import IMAGE_EXTENSIONS, FileType, named_type, sniff
from chunkstore.codecs.npy import HEADER_PROBE, parse_header
from chunkstore.display.text import printable, range_note, shortened
from chunkstore.display.thumbnails import Picture, holds_pixels, open_picture
from chunkstore.errors import ChunkstoreError, CorruptionError
from chunkstore.format.manifest import KEY, Field
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot

MAX_READ = 64 << 20
"""A larger value is described from its first bytes alone."""
MAX_TEXT = 100_000
FIRST_NUMBERS = 64
"""Of a larger array, only the edges are shown at first."""
MAX_NUMBERS = 100_000

_CUT_NOTE = "only the start is shown"
_HEX_BYTES = 128
# Never loads a pickle, whatever the view that is shown allows.
_DECODER = Decoder(image=None, audio=None)


@dataclass(frozen=True)
class Preview:
    kind: str
    """image, audio, video, text, json, number, array, bytes or error."""
    size: int
    text: str = ""
    """The content, with no control character but tabs and line ends. For an error, its message."""
    note: str = ""
    """One line about the content, such as its shape."""
    value: Any = None
    """The decoded value, or for an image what `thumbnails.render` takes. None if it was not read."""

    def line(self, limit: int) -> str:
        """One short line that stands for the value."""
        if self.kind in ("text", "json", "number", "error"):
            return shortened(" ".join(self.text[: 20 * limit].split()), limit)
        return shortened(self.note or self.kind, limit)


def playable_type(field: Field) -> FileType | None:
    """The type of sound or video that a byte field's extension names."""
    named = named_type(field.name, shown=True)
    return named if named and named.medium != "image" and type_of_field(field).is_bytes else None


def read_previews(
    selection: Selection, name: str, indexes: Sequence[int], limit: int = MAX_READ
) -> list[Preview | None]:
    """One field of some samples, None where absent. Values over `limit` bytes are not read whole."""
    try:
        return _read(selection, name, indexes, limit)
    except CorruptionError as error:
        if len(indexes) == 1:
            return [Preview("error", 0, printable(str(error), keep="\n"))]
        return [read_previews(selection, name, [index], limit)[0] for index in indexes]


def read_ids(selection: Selection, indexes: Sequence[int]) -> list[str | None]:
    """None where damage hides one."""
    return [preview.value if preview else None for preview in read_previews(selection, KEY, indexes)]


def shown_id(key: str | None) -> str:
    return "(unreadable id)" if key is None else printable(key)


def decode_failure(name: str, error: Exception) -> str:
    return printable(shortened(f"Cannot decode {name}: {error or type(error).__name__}", 500), keep="\n")


def numbers_text(array: np.ndarray, limit: int) -> str:
    """All of an array's numbers, or beyond `limit` those at its edges."""
    text = np.array2string(array, 58, threshold=limit, edgeitems=3, precision=5)
    return printable(text, keep="\n")


def _read(selection: Selection, name: str, indexes: Sequence[int], limit: int) -> list[Preview | None]:
    snapshot = selection.snapshot
    field = selection.stored_field(name)
    positions = selection.positions_at(np.asarray(indexes, np.int64))
    (sizes,) = snapshot.sizes(positions, [field])
    playable = playable_type(field)
    if playable:
        return [None if size < 0 else Preview(playable.medium, size) for size in sizes.tolist()]
    (small_values,) = snapshot.columns(positions[(sizes >= 0) & (sizes <= limit)], [field])
    values = iter(small_values)
    previews: list[Preview | None] = []
    for position, size in zip(positions.tolist(), sizes.tolist(), strict=True):
        try:
            if size < 0:
                previews.append(None)
            elif size <= limit:
                previews.append(_of_stored(field, next(values), size))
            else:
                previews.append(_of_large(snapshot, field, position, size))
        except ChunkstoreError:
            raise
        except Exception as error:  # Decoders raise all sorts.
            previews.append(Preview("error", size, decode_failure(name, error)))
    return previews


def _of_stored(field: Field, value: Any, size: int) -> Preview:
    decode = _DECODER.for_field(field.name, field.media)
    if decode and isinstance(value, bytes):
        value = decode(value)
    if isinstance(value, bytes):
        if field.media == "image" or inner_extension(field.name) in IMAGE_EXTENSIONS:
            return _of_image(value, size)
        found = sniff(value, shown=True)
        if found and found.medium != "image":
            return Preview(found.medium, size, value=value)
        if found:
            # Nothing but its first bytes says that it is an image, and many a TIFF is beyond Pillow.
            with suppress(ValueError, OSError):
                return _of_image(value, size)
        return _of_bytes(value[:MAX_TEXT], size, is_whole=len(value) <= MAX_TEXT)
    if isinstance(value, str):
        return _of_text("text", value, size, value)
    if isinstance(value, date):
        return Preview(
            "text", size, value.isoformat(), getattr(getattr(value, "tzinfo", ""), "key", ""), value
        )
    if isinstance(value, np.ndarray):
        kind = "image" if holds_pixels(value.dtype, value.shape) else "array"
        numbers = "" if kind == "image" else numbers_text(value, FIRST_NUMBERS)
        return Preview(kind, size, numbers[:MAX_TEXT], _array_note(value), value)
    if isinstance(value, int | float | np.generic):
        return Preview("number", size, str(value), value=value)
    text = json.dumps(_with_json_keys(value), indent=2, ensure_ascii=False, default=_stand_in)
    return _of_text("json", text, size, value)


def _of_large(snapshot: Snapshot, field: Field, position: int, size: int) -> Preview:
    if type_of_field(field).has_shapes:
        (shape,) = snapshot.shapes(np.array([position]), field)
        return _of_shape(field.dtype, shape, size)
    start = b"".join(snapshot.stream(position, field, 0, HEADER_PROBE))
    if _DECODER.is_plain_npy(field.name):
        header = parse_header(start)
        return _of_shape(header.dtype, header.shape, size)
    found = sniff(start, shown=True)
    if found and (found.medium != "image" or size <= MAX_READ):
        return Preview(found.medium, size)
    return _of_bytes(start, size, is_whole=False)


def _of_image(data: bytes, size: int) -> Preview:
    image = open_picture(data)
    return Preview(
        "image", size, note=f"{image.format} {image.width}x{image.height} {image.mode}", value=data
    )


def with_range(preview: Preview, picture: Picture) -> Preview:
    """Adds the true range of an image file that is shown stretched."""
    return replace(preview, note=preview.note + picture.range_note)


def _of_shape(dtype: Any, shape: Sequence[int], size: int) -> Preview:
    kind = "image" if holds_pixels(dtype, tuple(shape)) and size <= MAX_READ else "array"
    return Preview(kind, size, note=f"{dtype}{list(shape)}")


def _of_bytes(start: bytes, size: int, *, is_whole: bool) -> Preview:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start, final=is_whole)
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        lines = [start[at : at + 16].hex(" ") for at in range(0, min(len(start), _HEX_BYTES), 16)]
        return Preview("bytes", size, "\n".join(lines) + "\n…" * (len(start) > _HEX_BYTES), "binary")
    if is_whole:
        return Preview("text", size, _shown(text), value=start)
    return Preview("text", size, _shown(text), _CUT_NOTE)


def _of_text(kind: str, text: str, size: int, value: Any) -> Preview:
    note = _CUT_NOTE if len(text) > MAX_TEXT else ""
    return Preview(kind, size, _shown(text), note, value)


def _shown(text: str) -> str:
    return printable(text[:MAX_TEXT].replace("\r\n", "\n"), keep="\n\t")


def _array_note(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)}{range_note(array)}"


def _with_json_keys(value: Any) -> Any:
    """msgpack also takes bytes as keys."""
    if isinstance(value, list):
        return list(map(_with_json_keys, value))
    if not isinstance(value, dict):
        return value
    return {
        repr(key) if isinstance(key, bytes) else key: _with_json_keys(item) for key, item in value.items()
    }


def _stand_in(value: Any) -> str:
    """For what `npz`, `ten` and msgpack values hold and JSON cannot."""
    return _array_note(value) if isinstance(value, np.ndarray) else shortened(repr(value), 200)
