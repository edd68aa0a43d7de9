"""The `collate_fn`s of the torch loader. Importing it imports torch."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from chunkstore.errors import UsageError

_PACKED = ("input_ids", "labels", "position_ids")
_INT64 = range(-(1 << 63), 1 << 63)


def collate(values: Sequence[Any]) -> Any:
    """As torch's `default_collate`, but what makes no one tensor stays a list, with `None` where absent.

    Lists stay by sample, whatever their lengths. Only a tuple is a record, whose items are collated.
    """
    if all(isinstance(value, Mapping) for value in values):
        return _collate_mappings(values)
    if all(isinstance(value, tuple) for value in values):
        return _collate_tuples(values)
    if isinstance(values[0], list | tuple) or not _may_stack(values):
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


def collate_packed(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A `collate_fn` that joins rows of `chunkstore.pack` into one long row, for a Hugging Face model.

    The batch has `input_ids`, `labels` and `position_ids`, each `int64[1, tokens]`; the pieces' bounds as
    `cu_seq_lens_q` and `_k`; their greatest length as `max_length_q` and `_k`; and `use_cache=False`, without
    which the documents would attend to each other.

    Args:
        rows: Those of one batch.

    Example:
        >>> from chunkstore.torch import DataLoader, collate_packed
        >>> with cs.create("stories") as writer:
        ...     writer.extend({"tokens": [[5, 6, 7], [8, 9, 5, 6, 7]]})
        >>> rows = cs.pack(cs.open("stories"), "tokens", 4)
        >>> next(iter(DataLoader(rows, 2, collate_fn=collate_packed)))["cu_seq_lens_q"].tolist()
        [0, 3, 4, 8]
    """
    if not all(isinstance(row, Mapping) and row.keys() >= set(_PACKED) for row in rows):
        raise UsageError(
            f"collate_packed needs rows with {', '.join(_PACKED)}. Make them with chunkstore.pack."
        )
    arrays = {name: np.concatenate([row[name] for row in rows], dtype=np.int64) for name in _PACKED}
    bounds = np.flatnonzero(np.append(arrays["position_ids"], 0) == 0).astype(np.int32)
    batch: dict[str, Any] = {name: torch.from_numpy(array[None]) for name, array in arrays.items()}
    batch |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.from_numpy(bounds))
    batch |= dict.fromkeys(("max_length_q", "max_length_k"), int(np.diff(bounds).max()))
    return batch | {"use_cache": False}


def _collate_mappings(values: Sequence[Mapping[Any, Any]]) -> Any:
    keys = dict.fromkeys(chain.from_iterable(values))
    collated = {key: collate([value.get(key) for value in values]) for key in keys}
    if not isinstance(values[0], MutableMapping):
        return collated
    # A tokenizer's result, for one, must keep its type.
    same_type = copy.copy(values[0])
    same_type.update(collated)
    return same_type


def _collate_tuples(values: Sequence[Sequence[Any]]) -> Any:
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
