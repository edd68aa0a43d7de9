"""Reading a field of tokens: the documents' lengths, and pieces of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.codecs.values import numpy_dtype
from chunkstore.errors import UsageError
from chunkstore.format.rows import Ints
from chunkstore.loading.layouts import Spans
from chunkstore.read.passes import as_array, cut_batches

_LARGEST = (1 << 63) - 1
_SIZED_AT_ONCE = 1 << 16
_SLICED_FROM = 1 << 16
"""Of a document with more tokens than this, only the piece is read."""


class TokenField:
    """A field of a view whose values are integer arrays of one axis, or decode to arrays or lists.

    The index maps hold the lengths of the first kind. The others must be read to tell.
    """

    def __init__(self, dataset: Dataset, name: str) -> None:
        self._dataset = dataset.decode(None, audio=None)
        self._view = selection_of(self._dataset)
        self._field = field = self._view.stored_field(name)
        self._reader = self._dataset.field(name)
        self._is_plain = field.kind == "array" and numpy_dtype(field.dtype).kind in "iu"
        self._is_plain &= len(field.min_shape or ()) == len(field.max_shape or ()) == 1
        self.dtype = numpy_dtype(field.dtype) if self._is_plain else np.dtype(np.int64)

    def lengths(self) -> np.ndarray:
        """The tokens in each sample."""
        snapshot = self._view.snapshot.for_one_pass()
        lengths = np.empty(len(self._view), np.uint32)
        for start in range(0, len(lengths), _SIZED_AT_ONCE):
            rows = self._view.rows[start : start + _SIZED_AT_ONCE]
            if self._is_plain:
                (sizes,) = snapshot.sizes(as_array(rows), [self._field])
                if sizes.min() < 0:
                    raise self._no_tokens(start + int(sizes.argmin()), None)
                lengths[start : start + len(rows)] = sizes >> self.dtype.itemsize.bit_length() - 1
                continue
            for batch in cut_batches(snapshot, rows, [self._field]):
                arrays = self._arrays(np.arange(start, start + len(batch)))
                lengths[start : start + len(batch)] = list(map(len, arrays))
                start += len(batch)
        return lengths

    def read(self, spans: Spans) -> np.ndarray:
        """The pieces, joined. A token past a document's end is 0."""
        width = self.dtype.itemsize
        starts, stops = spans.starts * width, spans.stops * width
        values: list[Any]
        if not self._is_plain:
            values = [array.tobytes() for array in self._arrays(spans.documents)]
        else:
            is_long = spans.lengths > _SLICED_FROM
            positions = self._view.positions_at(spans.documents)
            snapshot = self._view.snapshot
            (values,) = snapshot.columns(positions[~is_long], [self._field], raw=True)
            for at in np.flatnonzero(is_long).tolist():
                piece = snapshot.stream(int(positions[at]), self._field, int(starts[at]), int(stops[at]))
                values.insert(at, b"".join(piece))
                starts[at], stops[at] = 0, stops[at] - starts[at]
        zero = bytes(width)
        pieces = []
        for value, start, stop in zip(values, starts.tolist(), stops.tolist(), strict=True):
            pieces.append(value[start:stop])
            if stop > len(value):
                pieces.append(zero)
        tokens = np.frombuffer(b"".join(pieces), self.dtype)
        if not np.can_cast(self.dtype, np.int64) and tokens.max(initial=0) > _LARGEST:
            self._arrays(spans.documents)  # This names the sample.
        return tokens

    def key(self, index: int) -> str:
        return self._view.snapshot.keys(self._view.positions(index, index + 1))[0]

    def _arrays(self, indexes: Ints) -> list[np.ndarray]:
        arrays = []
        for index, value in zip(indexes.tolist(), self._reader.values(indexes), strict=True):
            is_list = isinstance(value, list) and set(map(type, value)) <= {int}
            is_array = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
            if not is_list and not is_array:
                raise self._no_tokens(index, value)
            if is_array and not np.can_cast(value.dtype, np.int64):
                value = value.tolist()  # A cast would wrap around.
            try:
                arrays.append(np.asarray(value, np.int64))
            except OverflowError:
                raise self._no_tokens(index, value) from None
        return arrays

    def _no_tokens(self, index: int, value: Any) -> UsageError:
        found = "no value" if value is None else f"{value!r:.60}"
        if isinstance(value, np.ndarray):
            found = f"{value.dtype}{list(value.shape)}"
        return UsageError(
            f"Field {self._field.name!r} must hold lists or one-dimensional arrays of integers that fit "
            f"int64, but sample {self.key(index)!r} has {found}. Tokenize it with derive, or leave it out "
            "with where or filter."
        )
