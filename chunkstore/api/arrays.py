"""The shortcuts for a dataset that is only arrays: `write_array` and `read_array`."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from chunkstore.api import opening
from chunkstore.api.writer import Writer, staging_of
from chunkstore.codecs.values import from_torch
from chunkstore.commit.transaction import check_writable, find_destination
from chunkstore.errors import ConflictError, SchemaError, UsageError
from chunkstore.read.by_id import check_in_order, labels_of
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import check_field_name

_SEARCH_WINDOW = 1 << 16
_TRIES = 30


def write_array(
    array: Any,
    name: str,
    url: Url,
    *,
    batched: bool = False,
    tobytes: Callable[[np.ndarray], bytes] | None = None,
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    split: str | None = None,
    single_writer: bool = False,
    storage_options: Options = None,
) -> None:
    """Store an `array` after the last value of the field `name`, making the dataset and samples if need be.

    Args:
        batched: Store one array for each entry of its first axis.
        tobytes: A function from each array to the bytes that are stored in its place.
        url, chunk_size, compression, split, single_writer, storage_options: As in `create`.

    Example:
        >>> cs.write_array(np.zeros((10, 4)), "embedding", "photos", batched=True)
    """
    check_field_name(name)
    values = _values_of(array, name, batched, tobytes)
    root = resolve(url, storage_options)
    layout = Layout.of(chunk_size, compression)
    check_writable(root, single_writer)
    for tries in range(1, _TRIES + 1):
        storage, base = find_destination(root, split)
        free = _after_last_value(Snapshot(storage, base), name) if base else range(0)
        inside = free[: len(values)]
        try:
            with Writer(root, split, base, "edit", layout) as writer:
                # Were another writer's new samples to come first, the fields would fall out of step.
                staging_of(writer).fills = len(inside) < len(values)
                writer.update_many(inside, {name: values[: len(inside)]})
                writer.extend({name: values[len(inside) :]})
            return
        except ConflictError:
            if tries == _TRIES:
                raise
            time.sleep(random.uniform(0, 0.02 * tries))


def _values_of(array: Any, name: str, batched: bool, tobytes: Callable[[np.ndarray], bytes] | None) -> Any:
    if labels_of(array) is not None:
        raise UsageError(
            f"write_array goes by position, and the values for {name!r} have an index of text. To go by id, "
            "use add_field or update_many; else pass .to_numpy()."
        )
    check_in_order(f"the values for {name!r}", array)
    try:
        array = np.asanyarray(from_torch(array))
    except (TypeError, ValueError) as error:
        raise SchemaError(f"The value for field {name!r} is not an array: {error}.") from error
    if batched and not array.ndim:
        raise SchemaError("batched=True needs an array with at least one axis.")
    values = array if batched else [array]
    if tobytes is None:
        return values
    if not callable(tobytes):
        raise UsageError(f"tobytes must be a function from an array to bytes, not {tobytes!r:.60}.")
    encoded = list(map(tobytes, values))
    for data in encoded:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise SchemaError(f"tobytes must return bytes for field {name!r}, not {type(data).__name__}.")
    return list(map(bytes, encoded))


def _after_last_value(snapshot: Snapshot, name: str) -> range:
    """The positions after the last sample that has the field."""
    field = snapshot.manifest.fields.get(name)
    if field and field.length:
        for end in range(len(snapshot), 0, -_SEARCH_WINDOW):
            positions = np.arange(max(end - _SEARCH_WINDOW, 0), end)
            found = positions[snapshot.present(positions, field)]
            if len(found):
                return range(int(found[-1]) + 1, len(snapshot))
    return range(len(snapshot))


def read_array(
    name: str,
    url: Url,
    *,
    version: int | None = None,
    split: str | None = None,
    storage_options: Options = None,
) -> np.ndarray:
    """Read the values of the field `name` as one array. Samples that lack it are passed over.

    Args:
        url, version, split, storage_options: As in `open`.

    Example:
        >>> cs.read_array("cls", "photos")
        array([0, 1, 2, 0, 1, 2, 0, 1, 2, 0])
    """
    ds = opening.open(url, version=version, split=split, storage_options=storage_options)
    field = ds.decode().field(name)
    values = field[field.present()]
    if not isinstance(values, np.ndarray):
        raise SchemaError(
            f"Field {name!r} holds neither numbers nor arrays. Use open(url).field({name!r}).values()."
        )
    return values
