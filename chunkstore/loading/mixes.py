"""Mixes: several datasets as one, with an exact share of each epoch for each."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.checks import weight, whole_number
from chunkstore.errors import UsageError
from chunkstore.loading.interleave import MAX_LENGTH, count_turns


@dataclass(frozen=True)
class Sampling:
    """How a mix draws on one source. docs/training.md describes each option."""

    weight: float | None = None
    count: int | None = None
    subsample: float = 1.0
    resampled: bool = False
    shuffle: bool = False
    epoch_shuffle: bool = False


@dataclass(frozen=True)
class MixSource:
    """One dataset of a mix."""

    dataset: Dataset
    name: str | None = None
    sampling: Sampling = Sampling()
    identity: Mapping[str, Any] | None = None
    """Stands in for the dataset's own in a state, where each machine has imported a copy for itself."""

    @property
    def pool(self) -> int:
        """How many of its samples one epoch may draw on."""
        length = len(self.dataset)
        return min(length, max(1, round(length * self.sampling.subsample)))


class SourceSummary(NamedTuple):
    """One source's part in an epoch. `passes` is how often each of its samples is seen, on average."""

    name: str
    samples: int
    per_epoch: int
    share: float
    passes: float


class MixSummary(tuple[SourceSummary, ...]):
    """One `SourceSummary` for each source. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("source", "samples", "per epoch", "share", "passes")]
        rows += [
            (s.name, f"{s.samples:,}", f"{s.per_epoch:,}", f"{s.share:.1%}", f"{s.passes:.3g}") for s in self
        ]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows
        )


class Mix:
    """Several datasets for one `Loader`, made by `mix` or `load_mix`. Its length is that of an epoch.

    A "row" of a mix is a position in its datasets laid end to end.
    """

    def __init__(self, sources: Sequence[MixSource], epoch_size: int | None = None) -> None:
        self.sources = tuple(sources)
        self.names = [str(n) if source.name is None else source.name for n, source in enumerate(sources)]
        self.weighted = any(source.sampling.weight is not None for source in sources)
        self.counts = self._count(epoch_size)
        self.first_rows = [0, *accumulate(len(source.dataset) for source in sources)]
        # If any sample has __source__, all do, since collation needs the same keys throughout a batch.
        self._labelled = any(source.name is not None for source in sources)
        if sum(self.counts) > MAX_LENGTH:
            raise UsageError(f"An epoch holds at most {MAX_LENGTH:,} samples, not {sum(self.counts):,}.")
        for name, source, count in zip(self.names, sources, self.counts, strict=True):
            if count and not source.pool:
                which = f"Source {name!r}" if len(sources) > 1 else "The dataset"
                raise UsageError(f"{which} is empty, so it cannot give {count:,} samples an epoch.")

    def __len__(self) -> int:
        return sum(self.counts)

    def __repr__(self) -> str:
        return f"Mix of {len(self):,} samples an epoch\n{self.summary()}"

    def summary(self) -> MixSummary:
        """How often each source is seen in an epoch."""
        total = max(len(self), 1)
        return MixSummary(
            SourceSummary(
                name, len(source.dataset), count, count / total, count / max(len(source.dataset), 1)
            )
            for name, source, count in zip(self.names, self.sources, self.counts, strict=True)
        )

    def take(self, rows: np.ndarray) -> list[Any]:
        """The samples in these rows, with one read for each source."""
        if len(self.sources) == 1:
            return self._take_from(0, rows)
        samples: list[Any] = [None] * len(rows)
        for number, where, positions in split_by_source(rows, self.first_rows):
            for place, sample in zip(where.tolist(), self._take_from(number, positions), strict=True):
                samples[place] = sample
        return samples

    def ask_ahead(self, rows: np.ndarray) -> None:
        """Have local disks start on rows that will be taken soon."""
        if len(self.sources) == 1:
            selection_of(self.sources[0].dataset).ask_ahead(rows)
            return
        for number, _, positions in split_by_source(rows, self.first_rows):
            selection_of(self.sources[number].dataset).ask_ahead(positions)

    def _take_from(self, number: int, positions: np.ndarray) -> list[Any]:
        samples: list[Any] = self.sources[number].dataset.take(positions)
        if self._labelled:
            name = self.names[number]
            for sample in samples:
                sample["__source__"] = name
        return samples

    def _count(self, epoch_size: int | None) -> list[int]:
        """How many samples each source gives an epoch."""
        options = [source.sampling for source in self.sources]
        sizes = [s.pool if s.sampling.count is None else s.sampling.count for s in self.sources]
        if not self.weighted:
            if epoch_size is None:
                return sizes
            if not any(sizes):
                raise UsageError(f"There are no samples to fill an epoch of {epoch_size:,}.")
            return count_turns(epoch_size, sizes)
        total = sum(sizes) if epoch_size is None else epoch_size
        fixed = [option.count or 0 for option in options]
        weights = [0 if o.count is not None else 1 if o.weight is None else o.weight for o in options]
        if not any(weights):
            if not any(fixed):
                raise UsageError("Every weight of the mix is 0. Give at least one source a positive weight.")
            return apportion(sum(fixed) if epoch_size is None else epoch_size, fixed)
        if sum(fixed) > total:
            raise UsageError(
                f"The sources with an 'epoch' of their own give {sum(fixed):,} samples, but an epoch of the "
                f"mix has only {total:,}. Make it longer, or lower theirs."
            )
        return [a + b for a, b in zip(fixed, apportion(total - sum(fixed), weights), strict=True)]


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
    owners = np.searchsorted(starts, values, side="right") - 1
    for number in np.flatnonzero(np.bincount(owners)).tolist():
        where = np.flatnonzero(owners == number)
        yield number, where, values[where] - starts[number]


def warn_of_unseen(mixed: Mix) -> None:
    """Warn of sources whose weight rounds to no sample at all."""
    for name, source, count in zip(mixed.names, mixed.sources, mixed.counts, strict=True):
        if source.sampling.weight and not count:
            warnings.warn(
                f"Source {name!r} is never seen: its share of an epoch of {len(mixed):,} rounds to 0. "
                "Raise its weight or the epoch's size.",
                stacklevel=3,
            )


def mix(
    datasets: Iterable[Dataset] | Mapping[str, Dataset],
    weights: Iterable[float] | Mapping[str, float] | None = None,
    *,
    epoch_size: int | None = None,
) -> Mix:
    """Mix datasets for a `Loader`, in proportion to `weights`, or else in turns until all are used up.

    An epoch has `epoch_size` samples, by default as many as the datasets together. Where `datasets` maps
    names to datasets, each sample has its name as `__source__`, and `weights` may map the same names.
    """
    if isinstance(datasets, Dataset | str) or not isinstance(datasets, Iterable):
        raise UsageError("mix takes a list of datasets, such as mix([ds_a, ds_b]). For a file, use load_mix.")
    named: list[tuple[str | None, Dataset]]
    named = list(datasets.items()) if isinstance(datasets, Mapping) else [(None, ds) for ds in datasets]
    if not named:
        raise UsageError("A mix needs at least one dataset.")
    for _, dataset in named:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"mix takes datasets from chunkstore.open, not a {type(dataset).__name__}.")
    shares = [None] * len(named) if weights is None else _listed(weights, [name for name, _ in named])
    sources = [MixSource(ds, name, Sampling(share)) for (name, ds), share in zip(named, shares, strict=True)]
    mixed = Mix(sources, None if epoch_size is None else whole_number("epoch_size", epoch_size, 1))
    warn_of_unseen(mixed)
    return mixed


def _listed(weights: Iterable[float] | Mapping[Any, float], names: list[str | None]) -> list[Any]:
    if isinstance(weights, Mapping):
        if set(weights) != set(names):
            raise UsageError(f"weights names {list(weights)}, so datasets must be a dict of the same names.")
        weights = [weights[name] for name in names]
    listed = list(weights) if isinstance(weights, Iterable) else [weights]
    if len(listed) != len(names):
        raise UsageError(f"There are {len(names)} datasets but {len(listed)} weights. Give one for each.")
    return [weight(f"weights[{number}]", value) for number, value in enumerate(listed)]
