"""The default `collate_fn` of the torch loader. Importing it imports torch."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

_INT64 = range(-(1 << 63), 1 << 63)


def collate(values: Sequence[Any]) -> Any:
    """As torch's `default_collate`, but what makes no one tensor stays a list, with `None` where absent."""
    if all(isinstance(value, Mapping) for value in values):
        return _collate_mappings(values)
    if all(isinstance(value, list | tuple) for value in values):
        return _collate_sequences(values)
    if not _may_stack(values):
        return list(values)
    are_arrays = all(isinstance(value, np.ndarray | torch.Tensor) for value in values)
    # torch has no tensor for an image, a date or an array of text.
    with suppress(TypeError):
        if not are_arrays or len({value.dtype for value in values}) == 1:
            return default_collate(values)  # type: ignore[arg-type]
        # In a worker, `default_collate` would cast them all to the first one's dtype, whatever that loses.
        with suppress(RuntimeError):
            return torch.stack([torch.as_tensor(array) for array in values])
    return list(values)


def _collate_mappings(values: Sequence[Mapping[Any, Any]]) -> Any:
    keys = dict.fromkeys(chain.from_iterable(values))
    collated = {key: collate([value.get(key) for value in values]) for key in keys}
    if not isinstance(values[0], MutableMapping):
        return collated
    # A tokenizer's result, for one, must keep its type.
    same_type = copy.copy(values[0])
    same_type.update(collated)
    return same_type


def _collate_sequences(values: Sequence[Sequence[Any]]) -> Any:
    if len(set(map(len, values))) > 1:
        return list(values)
    collated = [collate(items) for items in zip(*values, strict=True)]
    if hasattr(values[0], "_fields"):
        return type(values[0])(*collated)
    return collated


def _may_stack(values: Sequence[Any]) -> bool:
    if isinstance(values[0], str | bytes):
        return True
    shapes = set()
    for value in values:
        if isinstance(value, int) and int(value) not in _INT64:
            return False
        if not isinstance(value, int | float) and not hasattr(value, "shape"):
            # Such a type may be one that the user has taught torch to collate.
            return len(set(map(type, values))) == 1
        shapes.add(getattr(value, "shape", ()))
    return len(shapes) == 1
