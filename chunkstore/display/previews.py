"""What a stored value looks like, worked out in bounded memory and without ever raising for a bad one."""

from __future__ import annotations

import codecs
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkstore.api.dataset import selection_of
from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.extensions import split_extension
from chunkstore.codecs.npy import HEADER_PROBE, parse_header
from chunkstore.display.text import printable, shortened
from chunkstore.display.thumbnails import has_image_signature, holds_pixels, open_image
from chunkstore.errors import ChunkstoreError, CorruptionError

if TYPE_CHECKING:
    from chunkstore.api.dataset import Dataset

MAX_READ = 64 << 20
"""A larger value is described from its first bytes alone."""
MAX_TEXT = 100_000

IMAGE_EXTENSIONS = frozenset(
    {
        "jpg",
        "jpeg",
        "png",
        "gif",
        "webp",
        "avif",
        "bmp",
        "tif",
        "tiff",
        "ppm",
        "pgm",
        "pbm",
        "pnm",
        "jp2",
        "qoi",
    }
)
MEDIA_TYPES = {
    "aac": "audio/aac",
    "flac": "audio/flac",
    "m4a": "audio/mp4",
    "mp3": "audio/mpeg",
    "ogg": "audio/ogg",
    "opus": "audio/ogg",
    "wav": "audio/wav",
    "mov": "video/quicktime",
    "mp4": "video/mp4",
    "webm": "video/webm",
}

# Never loads a pickle, whatever the view that is shown allows.
_DECODER = Decoder(image=None)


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


def extension(name: str) -> str:
    return split_extension(name)[1]


def media_type(ds: Dataset, name: str) -> str | None:
    """The type to play a field as, if it holds sound or video."""
    return MEDIA_TYPES.get(extension(name)) if selection_of(ds).stored_field(name).kind == "bytes" else None


def read_previews(ds: Dataset, name: str, rows: Sequence[int], limit: int = MAX_READ) -> list[Preview | None]:
    """One field of some samples, None where absent. Values over `limit` bytes are not read whole."""
    try:
        return _read(ds, name, rows, limit)
    except CorruptionError as error:
        if len(rows) == 1:
            return [Preview("error", 0, printable(str(error)))]
        return [read_previews(ds, name, [row], limit)[0] for row in rows]


def _read(ds: Dataset, name: str, rows: Sequence[int], limit: int) -> list[Preview | None]:
    view = selection_of(ds)
    field = view.stored_field(name)
    positions = view.positions_at(np.asarray(rows, dtype=np.int64))
    sizes = view.snapshot.sizes(positions, [field])[0]
    if media := media_type(ds, name):
        return [None if size < 0 else Preview(media.partition("/")[0], size) for size in sizes.tolist()]
    values = iter(view.snapshot.columns(positions[(sizes >= 0) & (sizes <= limit)], [field])[0])
    previews: list[Preview | None] = []
    for row, position, size in zip(rows, positions.tolist(), sizes.tolist(), strict=True):
        try:
            if size < 0:
                previews.append(None)
            elif size <= limit:
                previews.append(_of_stored(name, next(values), size))
            elif field.kind == "array":
                previews.append(_of_shape(field.dtype, ds.field(name).shape(row), size))
            else:
                start = b"".join(view.snapshot.stream(position, field, 0, HEADER_PROBE))
                previews.append(_of_start(name, start, size))
        except ChunkstoreError:
            raise
        except Exception as error:  # Decoders raise all sorts.
            previews.append(Preview("error", size, decode_failure(name, error)))
    return previews


def decode_failure(name: str, error: Exception) -> str:
    return printable(shortened(f"Cannot decode {name}: {error or type(error).__name__}", 500))


def _of_stored(name: str, value: Any, size: int) -> Preview:
    if isinstance(value, bytes) and (decode := _DECODER.for_field(name)):
        value = decode(value)
    if isinstance(value, bytes):
        if extension(name) in IMAGE_EXTENSIONS or has_image_signature(value):
            image = open_image(value)
            return Preview(
                "image", size, note=f"{image.format} {image.width}x{image.height} {image.mode}", value=value
            )
        return _of_bytes(value[:MAX_TEXT], size, whole=len(value) <= MAX_TEXT)
    if isinstance(value, str):
        return _of_text("text", value, size, value)
    if isinstance(value, np.ndarray):
        kind = "image" if holds_pixels(value.dtype, value.shape) else "array"
        numbers = (
            "" if kind == "image" else np.array2string(value, 58, threshold=64, edgeitems=3, precision=5)
        )
        return Preview(kind, size, _shown(numbers), _array_note(value), value)
    if isinstance(value, int | float | np.generic):
        return Preview("number", size, str(value), value=value)
    return _of_text("json", json.dumps(value, indent=2, ensure_ascii=False, default=_stand_in), size, value)


def _of_start(name: str, start: bytes, size: int) -> Preview:
    if _DECODER.is_plain_npy(name):
        header = parse_header(start)
        return _of_shape(header.dtype, header.shape, size)
    return _of_bytes(start, size, whole=False)


def _of_shape(dtype: Any, shape: Sequence[int], size: int) -> Preview:
    return Preview("array", size, note=f"{dtype}{list(shape)}")


def _of_bytes(start: bytes, size: int, *, whole: bool) -> Preview:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start, final=whole)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" not in text:
        return Preview("text", size, _shown(text), "" if whole else "only the start is shown")
    lines = [start[at : at + 16].hex(" ") for at in range(0, min(len(start), 128), 16)]
    return Preview("bytes", size, "\n".join(lines) + ("\n…" if len(start) > 128 else ""), "binary")


def _of_text(kind: str, text: str, size: int, value: Any) -> Preview:
    return Preview(kind, size, _shown(text), "only the start is shown" if len(text) > MAX_TEXT else "", value)


def _shown(text: str) -> str:
    return printable(text[:MAX_TEXT].replace("\r\n", "\n"), keep="\n\t")


def _array_note(array: np.ndarray) -> str:
    note = f"{array.dtype}{list(array.shape)}"
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.size == 0 or array.dtype.kind not in "biuf":
        return note
    if array.dtype.kind != "f":
        return f"{note}, from {array.min()} to {array.max()}"
    numbers = array[~np.isnan(array)]
    if numbers.size:
        note += f", from {float(numbers.min()):.5g} to {float(numbers.max()):.5g}"
    return note + (f", {array.size - numbers.size:,} NaN" if numbers.size < array.size else "")


def _stand_in(value: Any) -> str:
    """For what `npz`, `ten` and msgpack values hold and JSON cannot."""
    return _array_note(value) if isinstance(value, np.ndarray) else shortened(repr(value), 200)


def read_ids(ds: Dataset, rows: Sequence[int]) -> list[str]:
    """The ids of some samples, fit to be shown."""
    previews = read_previews(ds, "__key__", rows)
    return [printable(p.value) if p and p.kind == "text" else "(unreadable id)" for p in previews]
