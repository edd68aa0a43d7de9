"""`pack`: the documents of a view as rows of one length."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from chunkstore.api.dataset import Dataset, selection_of, title_of
from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.format.rows import Ints
from chunkstore.loading.layouts import EndToEnd, Fitted, Spans
from chunkstore.loading.runs import Runs
from chunkstore.loading.tokens import TokenField
from chunkstore.read.lookup import check_index
from chunkstore.storage.mapping import keep_freed_memory

NO_LOSS = -100
SUM_PERIODS = (89, 97, 101)
_TOKENS_AT_ONCE = 1 << 16


class Packing(NamedTuple):
    """The arguments of `pack`."""

    tokens: str
    length: int
    labels: str | None
    whole: bool
    end_id: int | None
    pad_id: int
    seed: int | None


def lengths_in(dataset: Dataset, packing: Packing) -> np.ndarray:
    """The tokens in each document, with its `end_id`."""
    tokens = TokenField(dataset, packing.tokens)
    lengths = tokens.lengths()
    if packing.labels is not None:
        labels = TokenField(dataset, packing.labels).lengths()
        if not np.array_equal(lengths, labels):
            index = int((lengths != labels).argmax())
            raise UsageError(
                f"Sample {tokens.key(index)!r} has {lengths[index]:,} tokens but {labels[index]:,} labels. "
                f"Give one for each token, with {NO_LOSS} where there is no loss."
            )
    if packing.end_id is not None:
        lengths += 1
    if packing.whole and lengths.max(initial=0) > packing.length:
        index = int((lengths > packing.length).argmax())
        raise UsageError(
            f"Sample {tokens.key(index)!r} takes {lengths[index]:,} tokens, so it cannot be whole in a row "
            f"of {packing.length:,}. Raise the length, shorten or leave out such samples, or drop whole=True."
        )
    return lengths


def digest_of(lengths: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(lengths.astype("<u4", copy=False).data)


def sums_of(lengths: np.ndarray) -> np.ndarray:
    """For each period, the sum of the lengths at each remainder. A few that are lost follow from the rest."""
    cycle = int(np.prod(SUM_PERIODS))
    whole = len(lengths) - len(lengths) % cycle
    folded = lengths[whole:]
    if whole:
        folded = lengths[:whole].reshape(-1, cycle).sum(axis=0, dtype=np.uint32)
        folded[: len(lengths) - whole] += lengths[whole:]
    sums = [np.bincount(np.arange(len(folded)) % period, folded, period) for period in SUM_PERIODS]
    return np.concatenate(sums).astype(np.int64).astype("<u4")


class Cut:
    """Documents cut into rows, with a digest and the sums of their lengths, for a state."""

    def __init__(self, lengths: np.ndarray, packing: Packing) -> None:
        self.digest = digest_of(lengths)
        self.sums = sums_of(lengths).tobytes()
        self.layout = (Fitted if packing.whole else EndToEnd)(lengths, packing.length, packing.seed)


class Packed:
    """Rows of tokens, made by `pack`. It has `len`, `[i]`, `take` and iteration."""

    def __init__(self, dataset: Dataset, packing: Packing) -> None:
        self._tokens = TokenField(dataset, packing.tokens)
        self._labels = None if packing.labels is None else TokenField(dataset, packing.labels)
        view = selection_of(dataset)
        names = dict.fromkeys(filter(None, (packing.tokens, packing.labels)))
        self.dataset = Dataset(view.named({name: (name,) for name in names}).but(decoder=None))
        self.packing = packing
        self.cut = Cut(lengths_in(dataset, packing), packing)
        self._numbers: tuple[Runs, Runs] | None = None

    def __len__(self) -> int:
        return len(self.cut.layout)

    def __repr__(self) -> str:
        documents = f"{len(self.dataset):,} documents of {title_of(self.dataset)}"
        return f"<chunkstore rows: {len(self):,} of {self.packing.length:,} tokens, from {documents}>"

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.take([index])[0]

    def __getitems__(self, rows: Iterable[int] | Callable[[], list[Any]]) -> list[Any]:
        """How torch's `DataLoader` reads a batch. One built on our `batch_sampler` passes a function."""
        return rows() if callable(rows) else self.take(rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        step = max(_TOKENS_AT_ONCE // self.packing.length, 1)
        for start in range(0, len(self), step):
            yield from self.take(np.arange(start, min(start + step, len(self))))

    def take(self, rows: Iterable[int]) -> list[dict[str, Any]]:
        """The rows with these numbers, in that order."""
        rows = self._checked(rows)
        if not len(rows):
            return []
        keep_freed_memory()
        spans = self._spans(rows)
        length = self.packing.length
        sizes = spans.stops - spans.starts
        ends = np.cumsum(sizes)
        used = np.bincount(spans.owners, sizes, len(rows)).astype(np.int64)
        is_used = None if used.min() == length else np.arange(length) < used[:, None]

        def joined(field: TokenField) -> np.ndarray:
            values = field.read(spans).astype(np.int64)
            if self.packing.end_id is not None:
                values[ends[spans.stops == spans.lengths] - 1] = self.packing.end_id
            return values

        def padded(values: np.ndarray, padding: Any) -> np.ndarray:
            if is_used is None:
                return values.reshape(len(rows), length)
            full = np.full((len(rows), length), padding, np.int64)
            full[is_used] = values
            return full

        tokens = joined(self._tokens)
        labels = tokens.copy() if self._labels is None else joined(self._labels)
        labels[ends - sizes] = NO_LOSS
        ramp = np.arange(length, dtype=np.int64)
        positions = np.concatenate([ramp[:0], *(ramp[:size] for size in sizes.tolist())])
        arrays = (
            padded(tokens, self.packing.pad_id),
            padded(labels, NO_LOSS),
            padded(positions, 0 if is_used is None else ramp - used[:, None]),
        )
        return [
            {"__key__": str(row), "input_ids": ids, "labels": targets, "position_ids": places}
            for row, ids, targets, places in zip(rows.tolist(), *arrays, strict=True)
        ]

    def keys_of(self, row: int) -> list[str]:
        """The ids of the documents in a row, in order."""
        view = selection_of(self.dataset)
        return view.snapshot.keys(view.positions_at(self._spans(self._checked([row])).documents))

    def prefetch(self, rows: Iterable[int]) -> None:
        """Bring the documents of these rows into the disk cache, if they are remote."""
        self.dataset.prefetch(np.unique(self._spans(self._checked(rows)).documents))

    def as_cut_before(self, cut: Cut, then: Runs, now: Runs) -> Packed:
        """The rows that the documents of `then` made, less those that are not in the view `now`."""
        earlier = copy.copy(self)
        earlier.cut = cut
        earlier._numbers = (then, now)
        return earlier

    def _spans(self, rows: Ints) -> Spans:
        spans = self.cut.layout.spans(rows)
        if self._numbers is None:
            return spans
        then, now = self._numbers
        documents = now.find(then.at(spans.documents))
        return spans._replace(documents=documents).only(documents >= 0)

    def _checked(self, rows: Iterable[int]) -> Ints:
        length = len(self)
        return np.array([check_index(row, length) for row in rows], np.int64)


def pack(
    ds: Dataset,
    tokens: str,
    length: int,
    *,
    labels: str | None = None,
    whole: bool = False,
    end_id: int | None = None,
    pad_id: int = 0,
    seed: int | None = None,
) -> Packed:
    """Cut the documents of a view into rows of one length, for a loader or a mix. Nothing is copied.

    A row has `input_ids`, `labels` and `position_ids`, each `int64[length]`, and its number as `__key__`.
    Positions start at 0 for each piece of a document, and for padding. The label is -100 at a piece's first
    token, and in padding. `keys_of(i)` gives the ids of a row's documents.

    Args:
        ds: A dataset or a view, with a document in each sample.
        tokens: A field of one-dimensional integer arrays. Lists do too, but are all read first.
        length: The tokens in a row.
        labels: Such a field with each token's label, or -100 for no loss. By default, the tokens.
        whole: Cut no document, and fill the rows by best fit. By default only the last row is padded.
        end_id: A token to put after each document.
        pad_id: The token that fills a row.
        seed: Shuffles the documents before they are packed. By default they are in the view's order.

    Example:
        >>> with cs.create("stories") as writer:
        ...     writer.extend({"tokens": [np.array([5, 6, 7]), np.array([8])]})
        >>> rows = cs.pack(cs.open("stories"), "tokens", 4, end_id=1)
        >>> [row["input_ids"].tolist() for row in rows]
        [[5, 6, 7, 1], [8, 1, 0, 0]]
    """
    if not isinstance(ds, Dataset):
        raise UsageError(f"pack takes a dataset, not a {type(ds).__name__}. For a mix, pack each source.")
    packing = Packing(
        tokens,
        whole_number("length", length, 1),
        labels,
        bool(whole),
        None if end_id is None else whole_number("end_id", end_id),
        whole_number("pad_id", pad_id, None),
        None if seed is None else whole_number("seed", seed, None),
    )
    return Packed(ds, packing)
