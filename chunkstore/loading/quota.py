"""How many batches by cost or bucket every epoch has, though epochs may need different numbers.

Lightning and Trainer ask only once. Saved states depend on the answer, so it must not change.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from statistics import fmean, pstdev, pvariance
from typing import NamedTuple

import numpy as np

_DEVIATIONS = 5


class Survey(NamedTuple):
    """What one epoch needs: its full batches, the smallest of them, and its short ones.

    `variance` estimates by how much the number of batches differs in other epochs.
    """

    full: int
    smallest: int
    short: int
    variance: float

    @classmethod
    def of(cls, windows: Iterable[tuple[list[int], int]], by_order: bool, by_samples: bool) -> Survey:
        """From each window's sizes of full batches and count of short ones, and by what the need varies."""
        full = [np.empty(0, np.int64)]
        short, variance = 0, 0.0
        for own, short in windows:
            full.append(np.array(own, np.int64))
            variance += (4 + short) / 8 if by_order else 0
        sizes = np.concatenate(full)
        if by_samples and len(sizes):
            # A sample takes up its share of a batch, and the shares vary with the samples that are drawn.
            variance += max(math.fsum(1 / sizes) - len(sizes) ** 2 / int(sizes.sum()), 0)
        variance += max(short - 1, 0) / 12
        return cls(len(sizes), int(sizes.min()) if len(sizes) else 1, short, variance)


def quota(surveys: list[Survey], length: int, *, are_all: bool, drops_short: bool) -> int:
    """The most batches that an epoch of `length` samples needs; or, if it `drops_short`, the fewest it fills.

    Unless the surveys `are_all` the epochs that there can be, that is some deviations from their mean.
    """
    counts = [survey.full + (0 if drops_short else survey.short) for survey in surveys]
    if are_all:
        return min(counts) if drops_short else max(counts)
    variance = max(fmean(survey.variance for survey in surveys), pvariance(counts))
    margin = _DEVIATIONS * math.sqrt(variance * (1 + 1 / len(surveys)))
    shorts = [survey.short for survey in surveys]
    size = min(survey.smallest for survey in surveys)
    # The count differs from that of whole batches of that size by less than one for each bucket.
    slack = max(*shorts, 1) * (1 - 1 / size)
    if drops_short:
        return int(min(*counts, max(fmean(counts) - margin, math.ceil(length / size - slack), 0)))
    # Other epochs may have rare buckets that the surveys lack.
    slack += _DEVIATIONS * pstdev(shorts)
    return int(max(*counts, min(math.ceil(fmean(counts) + margin), length / size + slack, length)))
