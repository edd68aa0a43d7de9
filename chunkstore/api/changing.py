"""The functions that start a change: create, edit and revert."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from chunkstore.api.writer import OnDuplicate, Writer
from chunkstore.commit.change import Change, Mode, check_message
from chunkstore.commit.conflicts import exists
from chunkstore.commit.transaction import Transaction, check_writable, find_destination
from chunkstore.read import versions
from chunkstore.read.tar_locations import TarAccess
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.write.intake import Encoders
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import check_attrs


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
    """Start a new dataset, and return its writer.

    Args:
        url, split, storage_options: Where it goes, as in `open`.
        chunk_size: The bytes in each stored chunk. Multiples of 16 KiB read fastest from a local disk.
        compression: `"zstd"` for every field, or a dict such as `{"json": "zstd"}`.
        attrs: Metadata of your own, as plain values.
        encoders: For some fields, a function that turns each value into bytes.
        on_duplicate: Whether an id that is taken is an `"error"`, or to `"keep"` both samples.
        overwrite: Start an empty new version of a dataset that exists. Its old versions stay.
        message: A note for the `history`.
        single_writer: Promise that nobody else is writing, which allows a store with no exclusive create.

    Example:
        >>> with cs.create("notes") as writer:
        ...     writer.append({"__key__": "first", "text": "hello", "tokens": np.arange(3)})
    """
    root = resolve(url, storage_options)
    layout = Layout.of(chunk_size, compression)
    storage, base = find_destination(root, split)
    if base and not overwrite:
        raise exists(storage)
    check_writable(root, single_writer)
    mode: Mode = "overwrite" if base else "create"
    writer = Writer(root, split, base, mode, layout, encoders, on_duplicate, message)
    writer.attrs.update(check_attrs({} if attrs is None else attrs))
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
    source_root: str | os.PathLike[str] | None = None,
    source_options: Options = None,
) -> Writer:
    """Return a writer for the newest version of a dataset. Other writers may work beside it.

    Args:
        url, split, storage_options: As in `open`.
        message, chunk_size, compression, encoders, on_duplicate, single_writer: As in `create`.
        source_root, source_options: As in `open`. Only a join on a field that stays in tars needs them.

    Example:
        >>> with cs.edit("photos", message="takedown") as writer:
        ...     writer.delete("photo3")
    """
    root = resolve(url, storage_options)
    layout = Layout.of(chunk_size, compression)
    _, base = versions.open_newest(root, split, None)
    check_writable(root, single_writer)
    access = TarAccess.of(source_root, source_options)
    return Writer(root, split, base, "edit", layout, encoders, on_duplicate, message, access)


def revert(
    url: Url,
    version: int,
    *,
    message: str | None = None,
    split: str | None = None,
    single_writer: bool = False,
    storage_options: Options = None,
) -> int:
    """Commit the old `version` as the newest, and return its new number. The newest may be damaged.

    Args:
        url, split, storage_options: As in `open`.
        message, single_writer: As in `create`.

    Example:
        >>> with cs.edit("photos") as writer:
        ...     writer.drop_field("txt")
        >>> cs.revert("photos", 1)
        3
    """
    root = resolve(url, storage_options)
    storage = versions.split_storage(root, split)
    readable, _ = versions.last_readable(storage)
    base = versions.require_dataset(root, split, readable)
    old = versions.read_version(storage, version)
    old.check_writable()
    if message is None:
        message = f"to version {version}"
    change = Change(operation="revert", message=check_message(message), base=base, reverts_to=old)
    check_writable(storage, single_writer)
    with Transaction(storage) as transaction:
        return transaction.commit(change).version
