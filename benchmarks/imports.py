"""Imports of JSON Lines beside `datasets`, and of Parquet beside Lance; and the memory of a large join."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

import chunkstore as cs
from benchmarks.files import build_once, files_in, size_of, warm
from benchmarks.harness import Bench, Case
from benchmarks.jobs import WORKERS
from benchmarks.probe import probe
from benchmarks.results import MIB, OURS, Row, check, memory_row, rate_row
from benchmarks.workloads import KEY, key_of

ROWS = {"json": 312_000, "text": 600_000, "images": 9_000}
"""Each makes 1 to 1.2 GB of files."""
TITLES = {"json": "JSON Lines", "text": "Parquet of text", "images": "Parquet of images"}
FILES = 8
JOINED_ROWS = 10_000_000
_BATCH = {"json": 1000, "text": 1000, "images": 100}


def _rows(name: str, numbers: range) -> list[dict[str, Any]]:
    """Web text has line breaks and quotes, and most of its documents have some letter beyond ASCII."""
    random = np.random.default_rng(numbers.start)
    if name == "images":
        sizes = random.integers(60_000, 160_000, len(numbers))
        return [
            {"image": {"bytes": b"\xff\xd8\xff" + random.bytes(size), "path": f"{n}.jpg"}, "label": n % 1000}
            for n, size in zip(numbers, sizes, strict=True)
        ]
    letters = np.random.default_rng(0).integers(97, 123, (5000, 9), np.uint8)
    words = np.array([word[: 2 + rank % 8].tobytes().decode() for rank, word in enumerate(letters)], object)
    words[[12, 40, 60]] = ["end.\n", '"so"', "it\u2019s"]
    rows = []
    for number, length in zip(numbers, random.integers(100, 1100, len(numbers)), strict=True):
        facts = {"url": f"https://example.com/{random.bytes(12).hex()}", "score": random.random()}
        text = " ".join(words[random.zipf(1.2, length) % len(words)])
        rows.append({"id": key_of(number), "text": text} | ({"meta": facts} if name == "json" else facts))
    return rows


def _write_files(name: str, each: int, folder: Path) -> None:
    for number in range(FILES):
        end = (number + 1) * each
        starts = range(number * each, end, _BATCH[name])
        batches = (_rows(name, range(start, min(start + _BATCH[name], end))) for start in starts)
        if name == "json":
            with open(folder / f"{number}.jsonl", "w", encoding="utf-8") as file:
                file.writelines(
                    json.dumps(row, ensure_ascii=False) + "\n" for rows in batches for row in rows
                )
        else:
            table = pa.Table.from_batches(map(pa.RecordBatch.from_pylist, batches))
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=_BATCH[name])


def _inputs(bench: Bench, name: str) -> tuple[Path, int]:
    each = bench.scaled(ROWS[name] // FILES, least=10)
    return build_once(bench.kept / f"import {name}", partial(_write_files, name, each)), FILES * each


def _sync(folder: Path) -> None:
    for path in files_in(folder):
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def _with_chunkstore(source: Path, target: Path) -> tuple[int, float]:
    """Each contender gives its rows and its seconds, in which loading its library is not counted."""
    start = time.perf_counter()
    report = cs.import_tables(source, target, workers=WORKERS, progress=False)
    return report.samples, time.perf_counter() - start


def _with_datasets(source: Path, target: Path) -> tuple[int, float]:
    os.environ.update(
        HF_DATASETS_OFFLINE="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=str(target)
    )
    import datasets

    datasets.disable_progress_bars()
    start = time.perf_counter()
    made = datasets.Dataset.from_json(
        list(map(str, files_in(source))), cache_dir=str(target), num_proc=WORKERS
    )
    _sync(target)
    return len(made), time.perf_counter() - start


def _with_lance(source: Path, target: Path) -> tuple[int, float]:
    import lance

    start = time.perf_counter()
    made = lance.write_dataset(pyarrow.dataset.dataset(source), target)
    _sync(target)
    return made.count_rows(), time.perf_counter() - start


def _check_last_row(name: str, rows: int, url: Path) -> None:
    each = rows // FILES
    last = _rows(name, range(rows - 1 - (each - 1) % _BATCH[name], rows))[-1]
    if name == "images":
        last["image"] = last["image"]["bytes"]
    check(cs.open(url)[-1] == {KEY: f"{FILES - 1}/{each - 1}", **last}, "the last row differs")


def rate(name: str, bench: Bench) -> Iterator[Row]:
    source, rows = _inputs(bench, name)
    warm(source)

    def measure(contender: Callable[[Path, Path], tuple[int, float]]) -> float:
        with bench.scratch() as folder:
            count, seconds = probe(contender, source, folder / "out", watch=False).value
            check(count == rows, "rows are missing")
            if contender is _with_chunkstore:
                _check_last_row(name, rows, folder / "out")
        return rows / seconds

    peer, contender, must, aim = "lance", _with_lance, 0.7, 1.2
    if name == "json":
        peer, contender, must, aim = "datasets", _with_datasets, 0.8, 1.5
    rates = bench.interleave({OURS: partial(measure, _with_chunkstore), peer: partial(measure, contender)})
    yield rate_row(
        f"import {size_of(source) / 1e9:.1f} GB of {TITLES[name]}, durable", rates, [peer], must, aim
    )


def _as_one_file(source: Path, folder: Path) -> None:
    """Parquet gets as few row groups as pyarrow gives it by default."""
    first, *_ = paths = files_in(source)
    if first.suffix == ".parquet":
        return pq.write_table(pq.read_table(source), folder / "all.parquet")
    with open(folder / "all.jsonl", "wb") as whole:
        for path in paths:
            whole.write(path.read_bytes())


def _ten_times(source: Path, folder: Path) -> None:
    for number in range(10):
        for path in files_in(source):
            (folder / f"{number}-{path.name}").symlink_to(path)


def memory(name: str, bench: Bench) -> Iterator[Row]:
    source, rows = _inputs(bench, name)

    def peak(folder: Path, times: int) -> int:
        with bench.scratch() as target:
            found = probe(_with_chunkstore, folder, target / "out")
        check(found.value[0] == times * rows, "rows are missing")
        return found.peak

    yield memory_row(f"import {TITLES[name]}", [peak(source, 1)])
    for title, arrange, times in (("as one file", _as_one_file, 1), ("ten times as much", _ten_times, 10)):
        with bench.scratch() as folder:
            arrange(source, folder)
            yield memory_row(f"import {TITLES[name]}, {title}", [peak(folder, times)])


def _write_join(rows: int, folder: Path) -> None:
    order = np.random.default_rng(0).permutation(rows)
    schema = pa.schema({KEY: pa.string(), "clip": pa.float64(), "caption": pa.string()})
    with (
        cs.create(folder / "dataset") as writer,
        pq.ParquetWriter(folder / "scores.parquet", schema) as table,
    ):
        for start in range(0, rows, 1 << 19):
            numbers = np.arange(start, min(start + (1 << 19), rows))
            writer.extend({KEY: list(map(key_of, numbers.tolist())), "cls": numbers % 1000})
            shuffled = order[numbers].tolist()
            captions = [f"a photo of thing {number}" for number in shuffled]
            table.write(
                pa.table([list(map(key_of, shuffled)), order[numbers] / rows, captions], schema=schema)
            )


def _join(url: Path, table: Path) -> None:
    with cs.edit(url) as writer:
        writer.join(table)


def join_memory(bench: Bench) -> Iterator[Row]:
    rows = bench.scaled(JOINED_ROWS, least=1000)
    inputs = build_once(bench.kept / "join", partial(_write_join, rows))
    with bench.scratch() as folder:
        url = shutil.copytree(inputs / "dataset", folder / "dataset")
        found = probe(_join, url, inputs / "scores.parquet")
        ds = cs.open(url)
        check(np.array_equal(ds.field("clip")[:], np.arange(rows) / rows), "a join is wrong")
        check(ds[-1]["caption"] == f"a photo of thing {rows - 1}", "a join is wrong")
    yield Row(f"peak memory: `join` of {rows:,} rows", "MiB", [found.peak / MIB], "lower", 1024, 512)
    yield Row(f"`join` of {rows:,} rows, committed", "s", [found.seconds], "lower")


CASES: dict[str, Case] = {
    **{f"rate/{name}": partial(rate, name) for name in ROWS},
    **{f"memory/{name}": partial(memory, name) for name in ROWS},
    "join-memory": join_memory,
}
