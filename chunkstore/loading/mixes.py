"""Mixes: several datasets as one, with an exact share of each epoch for each."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from chunkstore.api.dataset import Dataset
from chunkstore.checks import weight
from chunkstore.errors import UsageError
from chunkstore.loading.packing import Packed
from chunkstore.loading.run import TrainingRun
from chunkstore.loading.sources import MixSource, Sampling, Sources

_ITERATED_AT_ONCE = 64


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


class Mix(Sources):
    """Several datasets for one `Loader`, made by `mix` or `load_mix`. Its length is that of an epoch.

    Example:
        >>> mixed = cs.mix([cs.open("photos")[:2]], epoch_size=4)
        >>> mixed.select("cls").decode().summary()[0].passes
        2.0
    """

    def __init__(self, sources: Sequence[MixSource], epoch_size: int | None) -> None:
        super().__init__(sources, epoch_size)
        for name, source, count in zip(self.names, self.sources, self.counts, strict=True):
            if source.sampling.weight and not count:
                raise UsageError(
                    f"Source {name!r} would never be seen: its share of an epoch of {len(self):,} rounds "
                    "to 0. Raise its weight or the epoch's size, or give it the weight 0."
                )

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

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The samples of the first epoch, unshuffled."""
        order = TrainingRun(self).order(0)
        for start in range(0, len(self), _ITERATED_AT_ONCE):
            stop = min(start + _ITERATED_AT_ONCE, len(self))
            yield from self.take(order.rows(np.arange(start, stop)))

    def __getitems__(self, read: Callable[[], list[Any]]) -> list[Any]:
        """How a torch loader that is built on the `batch_sampler` of ours reads a batch."""
        return read()

    def decode(self, *arguments: Any, **options: Any) -> Mix:
        """The same mix, with each dataset decoded. Packed rows stay as they are.

        Args:
            *arguments: Those of `Dataset.decode`.
            **options: Those of `Dataset.decode`.
        """
        return self._of_views(lambda dataset: dataset.decode(*arguments, **options))

    def select(self, *fields: str) -> Mix:
        """The same mix, with only some fields of each dataset. Packed rows stay as they are.

        Args:
            *fields: As for `Dataset.select`.
        """
        return self._of_views(lambda dataset: dataset.select(*fields))

    def _of_views(self, view_of: Callable[[Dataset], Dataset]) -> Mix:
        sources = []
        for name, source in zip(self.names, self.sources, strict=True):
            try:
                view = source.dataset if isinstance(source.dataset, Packed) else view_of(source.dataset)
            except Exception as error:
                error.add_note(f"This is about source {name!r} of the mix.")
                raise
            sources.append(replace(source, dataset=view))
        mixed = copy.copy(self)
        mixed.sources = tuple(sources)
        return mixed


def mix(
    datasets: Iterable[Dataset | Packed] | Mapping[str, Dataset | Packed],
    weights: Iterable[float] | Mapping[str, float] | None = None,
    *,
    epoch_size: int | None = None,
) -> Mix:
    """Mix datasets for a `Loader`, in proportion to `weights`, or else in turns until all are used up.

    Args:
        datasets: A list of datasets or packed rows, or a dict by name. With names, each sample has its
            dataset's as `__source__`.
        weights: Each dataset's share of an epoch: a list, or a dict of the same names.
        epoch_size: The samples in an epoch. By default, as many as the datasets have together.

    Example:
        >>> len(cs.mix([cs.open("photos")[:2], cs.open("photos")[2:]], weights=[0.7, 0.3], epoch_size=1000))
        1000
    """
    if isinstance(datasets, Dataset | Packed | Mix | str) or not isinstance(datasets, Iterable):
        raise UsageError("mix takes a list of datasets, such as mix([ds_a, ds_b]). For a file, use load_mix.")
    named = list(datasets.items() if isinstance(datasets, Mapping) else zip(repeat(None), datasets))
    if not named:
        raise UsageError("A mix needs at least one dataset.")
    for _, dataset in named:
        if not isinstance(dataset, Dataset | Packed):
            raise UsageError(
                f"mix takes what chunkstore.open or pack returns, not a {type(dataset).__name__}."
            )
    shares = _listed(weights, [name for name, _ in named])
    sources = [MixSource(ds, name, Sampling(share)) for (name, ds), share in zip(named, shares, strict=True)]
    return Mix(sources, epoch_size)


def _listed(weights: Iterable[float] | Mapping[Any, float] | None, names: list[str | None]) -> list[Any]:
    if weights is None:
        return [None] * len(names)
    if isinstance(weights, Mapping):
        if set(weights) != set(names):
            raise UsageError(f"weights names {list(weights)}, so datasets must be a dict of the same names.")
        weights = [weights[name] for name in names]
    listed = list(weights) if isinstance(weights, Iterable) else [weights]
    if len(listed) != len(names):
        raise UsageError(f"There are {len(names)} datasets but {len(listed)} weights. Give one for each.")
    return [weight(f"weights[{number}]", value) for number, value in enumerate(listed)]
