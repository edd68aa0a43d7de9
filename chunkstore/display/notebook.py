"""A dataset in a notebook: its fields and first samples, as HTML in which all stored text is escaped."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

from chunkstore.display.previews import Preview, decode_failure, read_ids, read_previews
from chunkstore.display.text import FieldRow, counted, field_rows, printable, shortened, size_text
from chunkstore.display.thumbnails import render

if TYPE_CHECKING:
    from chunkstore.api.dataset import Dataset

SAMPLES = 5
LISTED_FIELDS = 50
SHOWN_FIELDS = 10
_MAX_READ = 16 << 20
_THUMBNAIL_SIDE = 96


def dataset_html(ds: Dataset) -> str:
    names = ds.field_names[:SHOWN_FIELDS]
    rows = range(min(SAMPLES, len(ds)))
    columns = [[_text(shortened(key, 80)) for key in read_ids(ds, rows)]]
    columns += [
        [_cell(name, preview) for preview in read_previews(ds, name, rows, _MAX_READ)] for name in names
    ]
    parts = [
        f"<p><b>{_text(ds.url)}</b>, version {ds.version}: {counted(len(ds), 'sample')}</p>",
        _table(FieldRow._fields, (map(_text, row) for row in field_rows(ds)[:LISTED_FIELDS])),
    ]
    if rows:
        parts.append(_table(["id", *names], zip(*columns, strict=True)))
    if len(ds) > SAMPLES or len(ds.field_names) > SHOWN_FIELDS:
        shown = (
            f"{len(rows)} of {counted(len(ds), 'sample')} and {len(names)} of "
            f"{counted(len(ds.field_names), 'field')}"
        )
        parts.append(f"<p><small>Showing {shown}.</small></p>")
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
    if preview.kind == "image":
        try:
            media_type, data = render(preview.value, _THUMBNAIL_SIDE)
        except Exception as error:  # Pillow raises all sorts.
            return _cell(name, Preview("error", preview.size, decode_failure(name, error)))
        source = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
        return f'<img src="{source}" alt="{_text(preview.note)}" title="{_text(preview.note)}">'
    line = _text(preview.line(200))
    if preview.kind == "error":
        return f'<span style="color:#d33">{line}</span>'
    if preview.kind in ("audio", "video", "bytes"):
        return f"<i>{line}, {size_text(preview.size)}</i>"
    return line
