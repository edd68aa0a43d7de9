"""Folds a field's small overlays together, so that an edit costs no more for the edits before it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from chunkstore.format.manifest import Field
from chunkstore.format.segment import Layer
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.write import thresholds
from chunkstore.write.folder_writer import FolderWriter
from chunkstore.write.stored_values import shapes_in_rows, values_in_rows

_ROW_WEIGHT = 64
"""What a row costs to fold beyond its value, in bytes."""


def fold_overlays(
    snapshot: Snapshot, reader: SegmentReader, field: Field, folder: FolderWriter
) -> tuple[Sequence[Layer], Sequence[Layer]]:
    """The field's last layers, and new ones that give the same values. There are none if it would not pay."""
    overlays = [layer for layer in reader.segment.layers if layer.field == field.id][1:]
    small = _small_tail(overlays)
    if len(small) < thresholds.FOLDED_LAYERS:
        return (), ()
    rows = np.unique(np.concatenate([snapshot.run(reader.layer_rows, layer).rows() for layer in small]))
    rows = rows[reader.deleted.entries(rows) < 0]
    values = values_in_rows(snapshot, reader, field.id, rows)
    shapes = shapes_in_rows(snapshot, reader, field, rows) or [None] * len(rows)
    column = folder.column(field)
    for row, value, shape in zip(rows.tolist(), values, shapes, strict=True):
        if value is None:
            column.remove(row)
        else:
            column.add_one(row, value, shape)
    return small, column.finish().layers


def _small_tail(layers: Sequence[Layer]) -> Sequence[Layer]:
    """A layer joins only later ones of half its weight, so a value is rewritten a few times in all."""
    count = 0
    total = 0
    for layer in reversed(layers):
        weight = _ROW_WEIGHT * layer.rows.count + (layer.column.nbytes if layer.column else 0)
        is_small = count < thresholds.FOLDED_LAYERS // 2 or weight <= max(2 * total, thresholds.SMALL_OVERLAY)
        is_in_tar = layer.column is not None and layer.column.tar is not None
        if is_in_tar or not is_small or total + weight > thresholds.LARGE_OVERLAY:
            break
        count += 1
        total += weight
    return layers[len(layers) - count :]
