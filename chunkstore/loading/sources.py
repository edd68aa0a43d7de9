"""Datasets laid end to end, and how many samples each gives an epoch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.loading.interleave import MAX_LENGTH, count_turns
from chunkstore.loading.packing import Packed


@dataclass(frozen=True)
class Sampling:
    """How a mix draws on one source. docs/training.md describes each option."""

    weight: float | None = None
    count: int | None = None
    subsample: float = 1.0
    resampled: bool = False
    shuffle: bool = False
    epoch_shuffle: bool = False

    @property
    def share(self) -> float:
        """The weight by which it shares what the sources with a `count` leave."""
        if self.count is not None:
            return 0
        return 1 if self.weight is None else self.weight

    def pool(self, length: int) -> int:
        """How many of so many samples one epoch may draw on."""
        return min(length, max(1, round(length * self.subsample)))


@dataclass(frozen=True)
class MixSource:
    """One dataset of a mix."""

    dataset: Dataset | Packed
    name: str | None = None
    sampling: Sampling = Sampling()
    shards: str | None = None
    """A digest of the tars. It stands for the dataset in a state, where each machine has imported its own."""

    @property
    def pool(self) -> int:
        return self.sampling.pool(len(self.dataset))

    @property
    def stored(self) -> Dataset:
        """The view that it reads: itself, or the documents that it packs."""
        return self.dataset.dataset if isinstance(self.dataset, Packed) else self.dataset


class Sources:
    """What a loader reads: one dataset, or those of a mix. It never changes. Its length is that of an epoch.

    A "row" is a sample's place in the datasets laid end to end.
    """

    def __init__(self, sources: Sequence[MixSource], epoch_size: int | None = None) -> None:
        if epoch_size is not None:
            epoch_size = whole_number("epoch_size", epoch_size, 1)
        self.sources = tuple(sources)
        self.names = [str(n) if source.name is None else source.name for n, source in enumerate(sources)]
        self.weighted = any(source.sampling.weight is not None for source in sources)
        self.counts = self._count(epoch_size)
        has_own_count = any(source.sampling.count or source.sampling.resampled for source in sources)
        self.takes_all = epoch_size is None and not self.weighted and not has_own_count
        """Whether an epoch is one pass through each source, however many samples that has."""
        self.first_rows = [0, *accumulate(len(source.dataset) for source in sources)]
        # If any sample has __source__, all do, so that it collates as text.
        self._labelled = any(source.name is not None for source in sources)
        if sum(self.counts) > MAX_LENGTH:
            raise UsageError(f"An epoch holds at most {MAX_LENGTH:,} samples, not {sum(self.counts):,}.")
        for name, source, count in zip(self.names, sources, self.counts, strict=True):
            if count and not source.pool:
                which = f"Source {name!r}" if len(sources) > 1 else "The dataset"
                raise UsageError(f"{which} is empty, so it cannot give {count:,} samples an epoch.")

    def __len__(self) -> int:
        return sum(self.counts)

    @property
    def decodes_locally(self) -> bool:
        """Whether reading is mostly decoding, so that small reads cost no more than large ones."""
        datasets = [source.stored for source in self.sources]
        if any(dataset.remote for dataset in datasets):
            return False
        return any(selection_of(dataset).decoders for dataset in datasets)

    def take(self, rows: np.ndarray) -> list[Any]:
        return self.gather(rows, self._take_from)

    def key(self, row: int) -> str:
        """What a message calls a row."""
        (sample,) = self.gather(np.array([row]), lambda number, own: self._bare(number).take(own))
        return str(sample["__key__"])

    def extended(self, others: Sequence[tuple[int, Packed]]) -> Sources:
        """The same epoch, with more rows at the end, each lot under the name of the source of that number."""
        extended = copy.copy(self)
        extended.sources += tuple(replace(self.sources[number], dataset=rows) for number, rows in others)
        extended.names = self.names + [self.names[number] for number, _ in others]
        extended.counts = self.counts + [0] * len(others)
        extended.first_rows = [0, *accumulate(len(source.dataset) for source in extended.sources)]
        return extended

    def gather(self, rows: np.ndarray, read: Callable[[int, np.ndarray], list[Any]]) -> list[Any]:
        """A value for each row, from one `read` for each source, of its number and positions in it."""
        if len(self.sources) == 1:
            return read(0, rows)
        values: list[Any] = [None] * len(rows)
        for number, where, positions in split_by_source(rows, self.first_rows):
            for place, value in zip(where.tolist(), read(number, positions), strict=True):
                values[place] = value
        return values

    def ask_ahead(self, rows: np.ndarray) -> None:
        """Have local disks start on rows that will be taken soon."""
        for number, _, positions in split_by_source(rows, self.first_rows):
            dataset = self.sources[number].dataset
            if isinstance(dataset, Dataset):
                selection_of(dataset).ask_ahead(positions)

    def _bare(self, number: int) -> Dataset | Packed:
        dataset = self.sources[number].dataset
        return dataset.select() if isinstance(dataset, Dataset) else dataset

    def _take_from(self, number: int, positions: np.ndarray) -> list[Any]:
        samples: list[Any] = self.sources[number].dataset.take(positions)
        if self._labelled:
            name = self.names[number]
            for sample in samples:
                sample["__source__"] = name
        return samples

    def _count(self, epoch_size: int | None) -> list[int]:
        """How many samples each source gives an epoch."""
        sizes = [source.sampling.count or source.pool for source in self.sources]
        if self.weighted:
            return self._count_by_weight(epoch_size, sum(sizes))
        if epoch_size is None:
            return sizes
        if not any(sizes):
            raise UsageError(f"There are no samples to fill an epoch of {epoch_size:,}.")
        return count_turns(epoch_size, sizes)

    def _count_by_weight(self, epoch_size: int | None, default_size: int) -> list[int]:
        fixed = [source.sampling.count or 0 for source in self.sources]
        weights = [source.sampling.share for source in self.sources]
        if not any(weights):
            if not any(fixed):
                raise UsageError("Every weight of the mix is 0. Give at least one source a positive weight.")
            return apportion(epoch_size or sum(fixed), fixed)
        total = epoch_size or default_size
        if sum(fixed) > total:
            raise UsageError(
                f"The sources with an 'epoch' of their own give {sum(fixed):,} samples, but an epoch of the "
                f"mix has only {total:,}. Make it longer, or lower theirs."
            )
        shares = apportion(total - sum(fixed), weights)
        return [count + share for count, share in zip(fixed, shares, strict=True)]


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, each within 1 of its exact share (largest remainders)."""
    exact = [Fraction(str(w)) for w in weights]
    scale = total / sum(exact, Fraction())
    counts = [int(w * scale) for w in exact]
    neediest = sorted(range(len(counts)), key=lambda n: counts[n] - exact[n] * scale)
    for number in neediest[: total - sum(counts)]:
        counts[number] += 1
    return counts


def split_by_source(
    values: np.ndarray, starts: Sequence[int]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each source that owns some of these rows or slots: its number, where in `values` they are, and
    their offsets from its start."""
    if len(starts) == 2:
        yield 0, np.arange(len(values)), values
        return
    owners = np.searchsorted(starts, values, side="right") - 1
    for number in np.flatnonzero(np.bincount(owners)).tolist():
        where = np.flatnonzero(owners == number)
        yield number, where, values[where] - starts[number]
