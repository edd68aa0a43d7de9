"""The functions that start a change: create, edit, revert, and the shortcuts for arrays."""

from __future__ import annotations

import random
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from chunkstore.api import opening
from chunkstore.api.writer import OnDuplicate, Writer
from chunkstore.codecs.values import from_torch
from chunkstore.commit.commit import check_divisible, exists
from chunkstore.commit.transaction import check_message, check_unchanged, check_writable, transact
from chunkstore.errors import ConflictError, SchemaError
from chunkstore.format.manifest import Manifest
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import (
    check_version,
    newest,
    not_found,
    open_newest,
    read_version,
    split_storage,
)
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.storage.uploads import Uploader
from chunkstore.write.intake import Encoders
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import check_attrs, check_field_name

_SEARCH_WINDOW = 1 << 16
_ARRAY_TRIES = 30


def find_target(root: Storage, split: str | None) -> tuple[Storage, Manifest | None]:
    """Where a dataset or a split is to be written, and its newest version if it exists."""
    storage = split_storage(root, split)
    base = newest(storage)
    if split is not None:
        check_divisible(root, newest(root))
    elif base and base.splits:
        raise not_found(root, None)
    return storage, base


def create(
    url: Url,
    *,
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    attrs: Mapping[str, Any] | None = None,
    encoders: Encoders | None = None,
    on_duplicate: OnDuplicate = "error",
    overwrite: bool = False,
    split: str | None = None,
    message: str = "",
    single_writer: bool = False,
    storage_options: Options = None,
) -> Writer:
    """Start a new dataset. With `overwrite`, start an empty new version of one, and keep the old versions."""
    root, layout = resolve(url, storage_options), Layout.of(chunk_size, compression)
    storage, base = find_target(root, split)
    if base and not overwrite:
        raise exists(storage)
    check_writable(root, single_writer)
    writer = Writer(
        root, split, base, "overwrite" if base else "create", layout, encoders, on_duplicate, message
    )
    writer.attrs = check_attrs({} if attrs is None else attrs)
    return writer


def edit(
    url: Url,
    *,
    message: str = "",
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    encoders: Encoders | None = None,
    on_duplicate: OnDuplicate = "error",
    split: str | None = None,
    single_writer: bool = False,
    storage_options: Options = None,
) -> Writer:
    """Change the newest version of a dataset. Other writers may work beside this one."""
    root, layout = resolve(url, storage_options), Layout.of(chunk_size, compression)
    _, base = open_newest(root, split, None)
    check_writable(root, single_writer)
    return Writer(root, split, base, "edit", layout, encoders, on_duplicate, message)


def revert(
    url: Url,
    version: int,
    *,
    message: str | None = None,
    split: str | None = None,
    single_writer: bool = False,
    storage_options: Options = None,
) -> int:
    """Commit an old version as the newest, and return its new number."""
    storage, base = open_newest(url, split, storage_options)
    old = read_version(storage, check_version(version))
    check_writable(storage, single_writer)

    def build(parent: Manifest | None, stub: Manifest, _: Uploader) -> Manifest:
        if not check_unchanged(storage, base, parent, "a revert").fence.keeps(old.version):
            raise ConflictError(
                f"gc has expired version {old.version} of {storage}. `history` lists the others."
            )
        content = {
            name: getattr(old, name)
            for name in ("schema", "groups", "runs", "attrs", "chunk_size", "compression")
        }
        return replace(stub, lineage=stub.commit, **content)

    manifest = transact(
        storage, "revert", check_message(f"to version {version}" if message is None else message), build
    )
    assert manifest
    return manifest.version


def write_array(
    array: Any,
    name: str,
    url: Url,
    *,
    batched: bool = False,
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    split: str | None = None,
    single_writer: bool = False,
    storage_options: Options = None,
) -> None:
    """Store an array, or with `batched` one for each entry of its first axis, after the field's last value.

    The dataset, the field and any samples that this needs are created.
    """
    check_field_name(name)
    try:
        array = np.asanyarray(from_torch(array))
    except (TypeError, ValueError) as error:
        raise SchemaError(f"The value for field {name!r} is not an array: {error}.") from error
    if batched and not array.ndim:
        raise SchemaError("batched=True needs an array with at least one axis.")
    values = array if batched else [array]
    root, layout = resolve(url, storage_options), Layout.of(chunk_size, compression)
    check_writable(root, single_writer)
    for tries in range(1, _ARRAY_TRIES + 1):
        storage, base = find_target(root, split)
        start, total = (_after_last_value(Snapshot(storage, base), name), base.samples) if base else (0, 0)
        inside = min(total - start, len(values))
        try:
            with Writer(root, split, base, "edit", layout) as writer:
                # Were another writer's new samples to come first, the fields would fall out of step.
                writer._fills = inside < len(values)
                writer.update_many(range(start, start + inside), {name: values[:inside]})
                return writer.extend({name: values[inside:]})
        except ConflictError:
            if tries == _ARRAY_TRIES:
                raise
            time.sleep(random.uniform(0, 0.02 * tries))


def _after_last_value(snapshot: Snapshot, name: str) -> int:
    field = snapshot.manifest.fields.get(name)
    for end in range(len(snapshot), 0, -_SEARCH_WINDOW) if field and field.length else ():
        positions = np.arange(max(end - _SEARCH_WINDOW, 0), end)
        if len(found := positions[snapshot.present(positions, field)]):  # type: ignore[arg-type]
            return int(found[-1]) + 1
    return 0


def read_array(
    name: str,
    url: Url,
    *,
    version: int | None = None,
    split: str | None = None,
    storage_options: Options = None,
) -> np.ndarray:
    """A field's values, stacked. Samples that lack it are passed over."""
    ds = opening.open(url, version=version, split=split, storage_options=storage_options)
    field = ds.decode().field(name)
    values = field[field.present()]
    if not isinstance(values, np.ndarray):
        raise SchemaError(
            f"Field {name!r} holds neither numbers nor arrays. Use open(url).field({name!r}).values()."
        )
    return values
