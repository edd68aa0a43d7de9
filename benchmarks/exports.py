"""Exports to Parquet, beside pyarrow writing the same table from memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import chunkstore as cs
from benchmarks.files import build_once
from benchmarks.harness import Bench, Case, timed
from benchmarks.jobs import WORKERS
from benchmarks.probe import probe
from benchmarks.results import OURS, Row, check, memory_row, rate_row
from benchmarks.workloads import KEY, key_of
from chunkstore.codecs.kinds import IMAGE

ROWS = {"text": 330_000, "nested text": 330_000, "pictures": 9_000}
"""Each makes about 1 GB."""
FILES = 4
_BATCH = 1000


def _columns(name: str, numbers: range) -> dict[str, list[Any]]:
    random = np.random.default_rng(numbers.start)
    columns: dict[str, list[Any]] = {KEY: list(map(key_of, numbers))}
    if name == "pictures":
        files = [random.bytes(size) for size in random.integers(60_000, 160_000, len(numbers))]
        return columns | {"image": files, "label": random.integers(0, 1000, len(numbers)).tolist()}
    letters = np.random.default_rng(0).integers(97, 123, (5000, 9), np.uint8)
    words = np.array([word[: 2 + rank % 8].tobytes().decode() for rank, word in enumerate(letters)], object)
    lengths = random.integers(100, 900, len(numbers))
    columns["text"] = [" ".join(words[random.zipf(1.2, length) % len(words)]) for length in lengths]
    facts = [
        {"url": f"https://example.com/{random.bytes(12).hex()}", "score": random.random()} for _ in numbers
    ]
    if name == "nested text":
        return columns | {"meta": facts}
    return columns | {key: [own[key] for own in facts] for key in facts[0]}


def _write_table(name: str, rows: int, folder: Path) -> None:
    batches = []
    for start in range(0, rows, _BATCH):
        columns = _columns(name, range(start, min(start + _BATCH, rows)))
        if "image" in columns:
            media = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
            columns["image"] = pa.array([{"bytes": data} for data in columns["image"]], media)
        batches.append(pa.record_batch(columns))
    pq.write_table(pa.Table.from_batches(batches), folder / "table.parquet", row_group_size=_BATCH)


def _write_dataset(table: pa.Table, folder: Path) -> None:
    with cs.create(folder) as writer:
        for batch in table.to_batches(_BATCH):
            columns = batch.to_pydict()
            if "image" in columns:
                columns["image"] = [IMAGE.mark(own["bytes"]) for own in columns["image"]]
            writer.extend(columns)


def _inputs(bench: Bench, name: str) -> tuple[pa.Table, Path]:
    rows = FILES * bench.scaled(ROWS[name] // FILES, least=10)
    kept = build_once(bench.kept / f"export {name}", partial(_write_table, name, rows))
    table = pq.read_table(kept / "table.parquet")
    return table, build_once(bench.temporary / f"export {name}", partial(_write_dataset, table))


def export(url: Path, pattern: str, repeats: int = 1, **options: Any) -> list[str]:
    ds = cs.open(url)
    if repeats > 1:
        ds = ds.subset(np.tile(np.arange(len(ds)), repeats))
    return cs.export_tables(ds, pattern, workers=WORKERS, progress=False, **options).paths


def _export_with_pyarrow(table: pa.Table, pattern: str) -> list[str]:
    """As many files as ours, on as many threads, and as durable."""

    def write(number: int) -> str:
        each = len(table) // FILES
        pq.write_table(table.slice(number * each, each), pattern % number)
        with open(pattern % number, "rb") as file:
            os.fsync(file.fileno())
        return pattern % number

    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(write, range(FILES)))


def rate(name: str, bench: Bench) -> Iterator[Row]:
    table, url = _inputs(bench, name)

    def measure(write: Any) -> float:
        with bench.scratch() as folder:
            seconds = timed(partial(write, f"{folder}/%d.parquet"))
            files = [pq.ParquetFile(path) for path in sorted(folder.iterdir())]
            last = files[-1].read_row_group(files[-1].num_row_groups - 1)[-10:]
            check(sum(file.metadata.num_rows for file in files) == len(table), "rows are missing")
            check(last.to_pylist() == table[-10:].to_pylist(), "the last rows differ")
        return len(table) / seconds

    writers = {OURS: partial(export, url, shards=FILES), "pyarrow": partial(_export_with_pyarrow, table)}
    rates = bench.interleave({own: partial(measure, write) for own, write in writers.items()})
    yield rate_row(f"export {name} to Parquet, durable", rates, ["pyarrow"], 0.6, 0.9)


def memory(name: str, bench: Bench) -> Iterator[Row]:
    url = _inputs(bench, name)[1]
    for label, file, options in [
        ("", "%d.parquet", {"shards": FILES}),
        (", as one file", "all.parquet", {}),
        (", each row ten times", "%d.parquet", {"repeats": 10, "post": os.remove}),
    ]:
        with bench.scratch() as folder:
            peak = probe(export, url, f"{folder}/{file}", **options).peak
        yield memory_row(f"export {name} to Parquet{label}", [peak])


CASES: dict[str, Case] = {
    f"{case.__name__}/{name.replace(' ', '-')}": partial(case, name)
    for case in (rate, memory)
    for name in ROWS
}
