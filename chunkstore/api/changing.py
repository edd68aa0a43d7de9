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
    """Start a new dataset. With `overwrite`, start an empty new version of one, and keep the old versions."""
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
    """Change the newest version of a dataset. Other writers may work beside this one.

    `source_root` is as for `open`, and is needed only to join on a field that stays in tars.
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
    """Commit an old version as the newest, and return its new number. The newest may be damaged."""
    root = resolve(url, storage_options)
    storage = versions.split_storage(root, split)
    readable, _ = versions.last_readable(storage)
    base = versions.require_dataset(root, split, readable)
    old = versions.read_version(storage, versions.check_version(version))
    old.check_writable()
    if message is None:
        message = f"to version {version}"
    change = Change(operation="revert", message=check_message(message), base=base, reverts_to=old)
    check_writable(storage, single_writer)
    with Transaction(storage) as transaction:
        return transaction.commit(change).version
