"""A dataset in a notebook: its fields and first samples, as HTML in which all stored text is escaped."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from html import escape

from chunkstore.display.previews import Preview, decode_failure, read_ids, read_previews, shown_id, with_range
from chunkstore.display.text import FieldRow, field_rows, printable, shortened_id
from chunkstore.display.thumbnails import render
from chunkstore.progress import counted, size_text
from chunkstore.read.selection import Selection

SAMPLES = 5
LISTED_FIELDS = 50
SHOWN_FIELDS = 10
_MAX_READ = 16 << 20
_THUMBNAIL_SIDE = 96


def dataset_html(selection: Selection) -> str:
    names = [field.name for field in selection.fields[:SHOWN_FIELDS]]
    indexes = range(min(SAMPLES, len(selection)))
    columns = [[_text(shortened_id(shown_id(key), 80)) for key in read_ids(selection, indexes)]]
    for name in names:
        previews = read_previews(selection, name, indexes, _MAX_READ)
        columns.append([_cell(name, preview) for preview in previews])
    snapshot = selection.snapshot
    samples = counted(len(selection), "sample")
    parts = [
        f"<p><b>{_text(format(snapshot.storage))}</b>, version {snapshot.manifest.version}: {samples}</p>",
        _table(FieldRow._fields, (map(_text, row) for row in field_rows(selection)[:LISTED_FIELDS])),
    ]
    if indexes:
        parts.append(_table(["id", *names], zip(*columns, strict=True)))
    if len(selection) > SAMPLES or len(selection.fields) > SHOWN_FIELDS:
        fields = counted(len(selection.fields), "field")
        parts.append(
            f"<p><small>Showing {len(indexes)} of {samples} and {len(names)} of {fields}.</small></p>"
        )
    # The classes stop Jupyter from typesetting text between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(text: str) -> str:
    return escape(printable(text))


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The header is plain text; the rows are HTML."""
    head = "".join(f'<th style="text-align:left">{_text(name)}</th>' for name in header)
    cell = '<td style="text-align:left;max-width:28em;overflow-wrap:anywhere">{}</td>'
    body = "".join(f"<tr>{''.join(map(cell.format, row))}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _cell(name: str, preview: Preview | None) -> str:
    if preview is None:
        return ""
    if preview.kind == "image" and preview.value is not None:
        try:
            picture = render(preview.value, _THUMBNAIL_SIDE)
        except Exception as error:  # Pillow raises all sorts.
            return _cell(name, Preview("error", preview.size, decode_failure(name, error)))
        source = f"data:{picture.media_type};base64,{base64.b64encode(picture.data).decode()}"
        note = _text(with_range(preview, picture).note)
        return f'<img src="{source}" alt="{note}" title="{note}">'
    line = _text(preview.line(200))
    if preview.kind == "error":
        return f'<span style="color:#d33">{line}</span>'
    if preview.kind in ("image", "audio", "video", "bytes"):
        return f"<i>{line}, {size_text(preview.size)}</i>"
    return line
