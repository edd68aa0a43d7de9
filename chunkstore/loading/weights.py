"""Each sample's share of an epoch, by the loader's `weights` and `balance_by`."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from chunkstore.errors import UsageError
from chunkstore.loading.measures import Measure
from chunkstore.loading.order import Shares
from chunkstore.loading.sources import Sources


def shares_of(mix: Sources, weights: Any, balance_by: Any) -> list[Shares]:
    """How often each row comes in an epoch, on average, in groups that each fill a fixed part of it.

    A mix that gives its sources shares keeps them. In any other, all the samples are one group.
    """
    for name, source in zip(mix.names, mix.sources, strict=True):
        if source.sampling.resampled or source.sampling.subsample < 1:
            raise UsageError(
                f"weights and balance_by draw the samples, so source {name!r} cannot too. Take "
                "'subsample' and 'resampled' out of it."
            )
    values = np.ones(mix.first_rows[-1])
    if weights is not None:
        measure = Measure("weights", weights, mix)
        for rows in measure.used_rows():
            values[rows] = measure.costs(rows)
    labels = None
    if balance_by is not None:
        labels = np.zeros(len(values), np.int64)
        measure = Measure("balance_by", balance_by, mix)
        numbers: dict[Hashable, int] = {}
        for rows in measure.used_rows():
            labels[rows] = measure.buckets(rows, numbers)
    groups = [(0, len(values), len(mix), "")]
    if mix.weighted or 0 in mix.counts or any(source.sampling.count for source in mix.sources):
        sources = zip(pairwise(mix.first_rows), mix.counts, mix.names, strict=True)
        groups = [(*span, count, f" of source {name!r}") for span, count, name in sources]
    return [
        _scaled(values[start:stop], None if labels is None else labels[start:stop], count, of)
        for start, stop, count, of in groups
    ]


def digest_of_shares(shares: list[Shares]) -> str:
    """The labels count too, since they decide which shares are rounded up."""
    digest = xxhash.xxh3_64()
    for values, labels in shares:
        digest.update(values.astype("<f8", copy=False).data)
        if labels is not None:
            digest.update(labels.astype("<i8", copy=False).data)
    return digest.hexdigest()


def _scaled(values: np.ndarray, labels: np.ndarray | None, count: int, of: str) -> Shares:
    if not count:
        return Shares(np.zeros(len(values)), None)
    if not values.any():
        raise UsageError(f"The weight of every sample{of} is 0. Give some a weight above 0.")
    values = values / values.max()
    if labels is not None:
        values = np.divide(values, np.bincount(labels, values)[labels], out=values, where=values > 0)
    # Unlike `sum`, `cumsum` adds in the same order on every machine.
    shares = values * (count / np.cumsum(values)[-1])
    whole = shares.round()
    return Shares(np.where(np.isclose(shares, whole, 1e-9, 0), whole, shares), labels)
