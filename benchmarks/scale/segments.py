"""A synthetic dataset of 100,000 segments: one real segment, listed again and again."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

import chunkstore as cs
from benchmarks.harness import Bench
from benchmarks.metered import MeteredStorage
from benchmarks.results import Row, check
from benchmarks.workloads import KEY, key_of, make_sample
from chunkstore.api.dataset import selection_of
from chunkstore.commit.paging import regroup
from chunkstore.format.manifest import encode_manifest
from chunkstore.format.names import LATEST
from chunkstore.storage.uploads import Uploader
from chunkstore.write.schema import add_totals

SEGMENTS = 100_000
ROWS = 10_000


def _write(folder: Path, segments: int) -> None:
    with cs.create(folder) as writer:
        for position in range(ROWS):
            writer.append(make_sample("small", position))
    snapshot = selection_of(cs.open(folder)).snapshot
    (real,) = (reader.segment for reader in snapshot.catalog)
    copies = [replace(real, base=number * ROWS) for number in range(1, segments)]
    more = len(copies)
    first = snapshot.manifest
    uploader = Uploader(snapshot.storage)
    groups = regroup(snapshot, uploader, {}, copies)
    uploader.wait()
    schema = tuple(
        add_totals(f, f.length * more, f.nbytes * more, f.stored_nbytes * more) for f in first.schema
    )
    # A commit refuses a key index that counts fewer ids than there are samples.
    runs = tuple(replace(run, count=segments * ROWS) for run in first.runs)
    manifest = replace(first, groups=groups, next_row=segments * ROWS, schema=schema, runs=runs)
    for name in (manifest.name, LATEST):
        snapshot.storage.put(name, encode_manifest(manifest))


def large_manifest(bench: Bench) -> Iterator[Row]:
    segments = bench.scaled(SEGMENTS, least=100)
    with bench.scratch() as folder:
        _write(folder, segments)
        middle = segments // 2 * ROWS + 7

        def read(store: cs.Storage) -> None:
            check(cs.open(store, cache_dir=None)[middle][KEY] == key_of(7), "a sample is wrong")

        def commit(store: cs.Storage) -> None:
            with cs.edit(store) as writer:
                writer.update(middle, {"txt": b"mended"})
                writer.append({KEY: "new", "txt": b"added"})

        for title, action in (("open and one sample", read), ("a small commit", commit)):
            store = MeteredStorage(folder, remote=True)
            action(store)
            moved = (store.bytes_read + store.bytes_written) / 1e6
            yield Row(f"{segments:,} segments: {title}", "MB moved", [moved], "lower", 1)
        dataset = cs.open(folder)
        check((dataset[middle]["txt"], dataset["new"]["txt"]) == (b"mended", b"added"), "the commit was lost")
