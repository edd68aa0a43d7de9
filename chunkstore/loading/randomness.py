"""A sample's random draws, which depend only on the seed, the epoch and its position."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from chunkstore.permutation import derive_key


def generator_for(seed: int, epoch: int, position: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive_key("sample", seed, epoch, position)))


def seed_globals_for(seed: int, epoch: int, position: int) -> None:
    # All three are Mersenne Twisters, which may give the same numbers for one seed.
    random.seed(derive_key("random", seed, epoch, position))
    np.random.seed(divmod(derive_key("numpy", seed, epoch, position), 1 << 32))
    generator = _torch_generator()
    if generator is not None:
        generator.manual_seed(derive_key("torch", seed, epoch, position))


@contextmanager
def globals_kept() -> Iterator[None]:
    """Afterwards, the global generators of `random`, NumPy and torch are as they were."""
    generator = _torch_generator()
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = None if generator is None else generator.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if generator is not None:
            generator.set_state(torch_state)


@cache
def _torch_generator() -> Any:
    """That of the CPU. torch is imported here, since a transform that did so itself would start unseeded."""
    try:
        import torch
    except ImportError:
        return None
    return torch.default_generator
