"""What the fuzzer runs.

Each target takes any bytes, and may raise only `ChunkstoreError`, which it catches.
"""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import zstandard

import chunkstore as cs
from chunkstore.format import column_encoder, index_map, records, tables
from chunkstore.format.imported import ShardFacts
from chunkstore.read.compiled import LocalReader
from chunkstore.storage.memory import MemoryStorage
from chunkstore.tar import headers, scanner
from chunkstore.write import thresholds

_SCRATCH = tempfile.TemporaryDirectory(
    prefix="chunkstore-fuzz-", dir="/dev/shm" if Path("/dev/shm").is_dir() else None
)
_SHARD = Path(_SCRATCH.name, "shard.tar")


def _tar(form: int) -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as tar:
        for name, data in (
            ("a.txt", b"one"),
            ("d/" + "b" * 90 + ".cls", b"2"),
            ("a.bin", bytes(700)),
            ("é.x", b""),
        ):
            info = tarfile.TarInfo(
                name if form == tarfile.USTAR_FORMAT else name.replace("b" * 90, "b" * 120)
            )
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
        for kind in (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.DIRTYPE):
            info = tarfile.TarInfo(f"l{kind.decode()}.txt")
            info.type = kind
            info.linkname = "a.txt"
            tar.addfile(info)
        if form == tarfile.PAX_FORMAT:
            info = tarfile.TarInfo("s.bin")
            info.size = 2
            info.pax_headers = {"GNU.sparse.map": "5,2", "GNU.sparse.size": "9"}
            tar.addfile(info, io.BytesIO(b"xy"))
        size = tar.offset + 1024
    return file.getvalue()[:size]


def tar_seeds() -> list[bytes]:
    plain = [_tar(form) for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)]
    packed = [pack(plain[1]) for pack in (gzip.compress, bz2.compress, lzma.compress, zstandard.compress)]
    return [bytes([mode]) + tar for tar in plain for mode in (1, 3, 5)] + [b"\0" + data for data in packed]


def _mend_header_sums(shard: bytearray) -> None:
    for at in range(0, len(shard) - 511, 512):
        if shard[at + 257 : at + 262] == b"ustar":
            shard[at + 148 : at + 156] = b" " * 8
            shard[at + 148 : at + 156] = b"%06o\0 " % sum(shard[at : at + 512])


def tar_target(data: bytes) -> None:
    """The first byte picks options. One mends the headers' sums, so that a changed header is still read."""
    mode = data[0] if data else 0
    shard = bytearray(data[1:])
    if mode & 1:
        _mend_header_sums(shard)
    _SHARD.write_bytes(shard)
    store = MemoryStorage()
    with (
        warnings.catch_warnings(action="ignore"),
        patch.object(scanner, "WINDOW", 1024 if mode & 2 else 1 << 20),
        patch.object(headers, "MAX_HOLES", 1 << 22),
    ):
        try:
            report = cs.import_tars(_SHARD, store, workers=1, on_error="salvage" if mode & 4 else "raise")
        except cs.ChunkstoreError:
            return
    ds = cs.open(store)
    assert len(list(ds)) == report.samples
    if not report.errors:
        # It checks the rebuilt tar against the hash of the one that was read.
        cs.restore_tars(ds, _SHARD.parent / "back", overwrite=True, workers=1)


@contextmanager
def _without_checksums() -> Iterator[None]:
    """Every checksum is 0, so that changed bytes reach the parsers, as those of a forged dataset would."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for module in (records, tables, index_map, column_encoder, sys.modules[LocalReader.__module__]):
            stack.enter_context(patch.object(module, "checksum", lambda *_: 0))
        yield


@cache
def _objects() -> dict[str, bytes]:
    """A small dataset with every kind of object. Its ids and times are fixed, so findings can be replayed."""
    store = MemoryStorage()
    ids = (bytes([n]) * 12 for n in range(1, 256))
    _SHARD.write_bytes(_tar(tarfile.GNU_FORMAT))
    with (
        _without_checksums(),
        patch("chunkstore.format.names.new_id", lambda: next(ids)),
        patch("chunkstore.ingest.unpacking.facts_of", lambda *_: ShardFacts()),
        patch("time.time", lambda: 1.0),
        patch.object(thresholds, "INLINE_ROW_RUNS", 1),
    ):
        with patch.object(thresholds, "INLINE_SEGMENTS", 0):
            cs.import_tars(_SHARD, store, workers=1, chunk_size=512)
        with cs.edit(store, compression={"z": "zstd"}) as writer:
            columns = {
                "a": [np.ones((n % 2, 2), "u1") for n in range(20)],
                "m": np.ones((20, 2), "f2"),
                "n": range(20),
            }
            writer.extend(
                columns | {"__key__": list(map(str, range(20))), "z": ["z" * 40] * 20, "j": [{"k": [1]}] * 20}
            )
            writer.update_many([0, 2], {"n": [7, None], "s": np.arange(2, dtype="i1")})
            writer.delete(["3", "5"])
        cs.open(store).subset([3, 1]).save_view("v")
    hint = "versions/latest.msgpack"
    return {info.name: store.read(info.name) for info in store.list() if info.name != hint}


def format_seeds() -> list[bytes]:
    return [
        bytes([number, remote]) + data for number, data in enumerate(_objects().values()) for remote in (0, 1)
    ]


def format_target(data: bytes) -> None:
    """The first byte picks the object that the rest replaces, and the second the way of reading."""
    objects = _objects()
    store = MemoryStorage()
    if len(data) < 2:
        return
    for name, content in (objects | {list(objects)[data[0] % len(objects)]: data[2:]}).items():
        store.put(name, content)
    store.remote = bool(data[1] & 1)
    with _without_checksums():
        for action in _actions(store):
            with suppress(cs.ChunkstoreError):
                action()


def _actions(store: MemoryStorage) -> Iterator[Callable[[], object]]:
    yield lambda: cs.verify(store)
    yield lambda: cs.history(store)
    yield lambda: list(cs.open(store, view="v", cache_dir=None))
    yield lambda: cs.gc(store, older_than=timedelta(0), dry_run=True)
    try:
        ds = cs.open(store, cache_dir=None)
    except cs.ChunkstoreError:
        return
    first = ds[:40]
    yield lambda: (ds.attrs, ds.fields, repr(ds))
    yield lambda: list(first.with_source())
    yield lambda: [first[n] for n in range(len(first))]
    yield lambda: ds.take(["a", "7", "none"], missing="none")
    yield lambda: [ds["7"] for _ in range(20)]
    if len(first):
        for name in ds.field_names:
            yield lambda name=name: first.field(name)[first.field(name).present()]
            yield lambda name=name: (first.field(name).locate(-1), first.field(name)[-1, ...])
    yield lambda: cs.restore_tars(ds, _SHARD.parent / "back", overwrite=True, workers=1)


_MAPPED = Path(_SCRATCH.name, "mapped")
_MAPPED_ROWS = 4100


@cache
def _indexes() -> dict[Path, bytes]:
    """All but the chunks of a dataset on disk, with two index pages, overlays, deletes and gaps."""
    ids = (bytes([n]) * 12 for n in range(1, 256))
    rows = range(_MAPPED_ROWS)
    with (
        _without_checksums(),
        patch("chunkstore.format.names.new_id", lambda: next(ids)),
        patch("time.time", lambda: 1.0),
        patch.object(thresholds, "INLINE_ROW_RUNS", 1),
    ):
        with cs.create(_MAPPED, chunk_size=4096) as writer:
            sizes = [9000 if row == 4097 else 3 for row in rows]
            writer.extend({"__key__": [f"{row:04}" for row in rows], "b": list(map(bytes, sizes)), "n": rows})
        with cs.edit(_MAPPED) as writer:
            writer.delete(["0001", "0003"])
        cs.compact(_MAPPED)
        with cs.edit(_MAPPED) as writer:
            arrays = {"a": [np.ones((n % 2, 2), "u1") for n in range(4)], "m": np.ones((4, 2), "f2")}
            writer.extend({"__key__": list("wxyz"), "b": [b"", b"1", bytes(5000), b""], **arrays})
            writer.update_many([0, 2], {"n": [7, None]})
            writer.delete(["0006", "0008"])
        cs.gc(_MAPPED, keep_versions=1, older_than=timedelta(0))
    (_MAPPED / "versions/latest.msgpack").unlink()
    files = sorted(path for path in _MAPPED.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.parent.name.isdigit()}


def index_seeds() -> list[bytes]:
    return [bytes([number, 0]) + data for number, data in enumerate(_indexes().values())]


def index_target(data: bytes) -> None:
    """Reads mapped files by a forged index. The first byte picks the object that all but two replace."""
    if len(data) < 2:
        return
    indexes = _indexes()
    path = list(indexes)[data[0] % len(indexes)]
    path.write_bytes(data[2:])
    try:
        with _without_checksums(), suppress(cs.ChunkstoreError), cs.open(_MAPPED) as ds:
            for read in _local_reads(ds):
                with suppress(cs.ChunkstoreError):
                    read()
    finally:
        path.write_bytes(indexes[path])


def _local_reads(ds: cs.Dataset) -> Iterator[Callable[[], object]]:
    picks = [n for n in (0, 2, 5, 2000, *range(4090, 4100), 1) if n < len(ds)]
    for position in picks:
        yield partial(ds.__getitem__, position)
    for key in ("0000", "0003", "0006", "4097", "y", "none"):
        yield partial(ds.__getitem__, key)
    yield lambda: ds.take(picks)
    yield lambda: ds.take(["0002", "4099", "w"], missing="none")
    yield lambda: list(ds[-8:])
    for name in ds.field_names:
        yield lambda name=name: ds.field(name)[picks[:4]]
        yield lambda name=name: ds.field(name)[-3:]


TARGETS = {
    "tar": (tar_target, tar_seeds),
    "format": (format_target, format_seeds),
    "index": (index_target, index_seeds),
}
