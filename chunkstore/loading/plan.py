"""A loader's checked arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from chunkstore.loading.batchers import Batcher
from chunkstore.loading.run import TrainingRun

OnError = Literal["raise", "replace", "skip"]


@dataclass(frozen=True)
class LoaderPlan:
    """All that a worker needs to make any batch of any epoch."""

    run: TrainingRun
    batcher: Batcher
    transform: Callable[[dict[str, Any]], Any] | None
    on_error: OnError
    max_errors: int
    read_ahead: int
    random_transform: Callable[[Any, np.random.Generator], Any] | None
    seed_globals: bool
    threads: int
    prefetched: frozenset[int] = frozenset()
    """The sources whose blocks are fetched whole."""
