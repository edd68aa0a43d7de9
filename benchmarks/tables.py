"""Conditions, joins and Arrow streams, over metadata such as img2dataset writes."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import chunkstore as cs
from benchmarks.harness import Bench, Case, timed
from benchmarks.probe import probe
from benchmarks.results import MIB, OURS, Row, check, memory_row, rate_row, ratios, unzip
from benchmarks.workloads import KEY, key_of

SAMPLES = 1_000_000
WRITE_BATCH = 100_000
IMAGE_EVERY = 100
"""One sample in so many has a large value, which keeps the dataset small enough to copy for each join."""
ON_JSON = "json.width >= 512 AND json.height >= 512"
ON_SCORE = "score > 0.9"
DOCUMENT = (
    b'{"uid": "%s", "url": "https://example.com/images/%d.jpg", "caption": "a photo of thing %d", '
    b'"status": "success", "width": %d, "height": %d}'
)


def _uid(number: int) -> bytes:
    return b"%032x" % (number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % (1 << 128))


def _sides(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return 64 + numbers * 7919 % 1021, 64 + numbers * 104_729 % 997


def _scores(numbers: np.ndarray) -> np.ndarray:
    return numbers * 0.6180339887 % 1


def _documents(numbers: np.ndarray) -> list[bytes]:
    widths, heights = _sides(numbers)
    facts = zip(numbers.tolist(), widths.tolist(), heights.tolist(), strict=True)
    return [DOCUMENT % (_uid(number), number, number, width, height) for number, width, height in facts]


def _large_images(count: int) -> np.ndarray:
    widths, heights = _sides(np.arange(count))
    return ((widths >= 512) & (heights >= 512)).nonzero()[0]


def write_samples(folder: Path, count: int) -> None:
    with cs.create(folder) as writer:
        for first in range(0, count, WRITE_BATCH):
            numbers = np.arange(first, min(first + WRITE_BATCH, count))
            writer.extend(
                {
                    KEY: list(map(key_of, numbers.tolist())),
                    "json": _documents(numbers),
                    "score": _scores(numbers),
                }
            )
        writer.commit()
        pictured = range(0, min(count, SAMPLES), IMAGE_EVERY)
        writer.update_many(pictured, {"jpg": [bytes(10_000)] * len(pictured)})


@contextmanager
def described_samples(bench: Bench) -> Iterator[Path]:
    with bench.scratch() as folder:
        write_samples(folder, bench.scaled(SAMPLES, least=1000))
        yield folder


def _rates(bench: Bench, count: int, contenders: dict[str, Callable[[], object]]) -> dict[str, list[float]]:
    seconds = bench.interleave({name: partial(timed, work) for name, work in contenders.items()})
    return {name: [count / own for own in rounds] for name, rounds in seconds.items()}


def _check_chosen(view: cs.Dataset, expected: np.ndarray) -> None:
    check(list(view.keys()) == list(map(key_of, expected.tolist())), "where chose the wrong samples")


def where_on_json(bench: Bench) -> Iterator[Row]:
    folder = bench.shared(described_samples)
    count = len(cs.open(folder))
    with bench.scratch() as scratch:
        path = str(scratch / "documents.parquet")
        pq.write_table(pa.table({"json": pa.array(_documents(np.arange(count)), pa.string())}), path, 100_000)

        def in_duckdb() -> np.ndarray:
            sql = """
                SELECT file_row_number FROM (
                    SELECT file_row_number, json_transform(json, '{"width": "INT", "height": "INT"}') AS json
                    FROM read_parquet(?, file_row_number = true)
                ) WHERE """
            with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
                return connection.execute(sql + ON_JSON, [path]).fetchnumpy()["file_row_number"]

        check(np.array_equal(in_duckdb(), _large_images(count)), "DuckDB chose the wrong rows")
        _check_chosen(cs.open(folder).where(ON_JSON), _large_images(count))
        rates = _rates(bench, count, {OURS: lambda: cs.open(folder).where(ON_JSON), "duckdb": in_duckdb})
    yield rate_row("`where` on two JSON keys", rates, ["duckdb"], 0.7, 2)


def where_on_typed_field(bench: Bench) -> Iterator[Row]:
    import lance

    folder = bench.shared(described_samples)
    count = len(cs.open(folder))
    expected = (_scores(np.arange(count)) > 0.9).nonzero()[0]
    with bench.scratch() as scratch:
        lance.write_dataset(cs.open(folder).decode(decoders={"json": None}).to_arrow(), scratch / "lance")

        def in_lance() -> np.ndarray:
            table = lance.dataset(scratch / "lance").to_table(columns=[], filter=ON_SCORE, with_row_id=True)
            return table["_rowid"].to_numpy()

        check(len(in_lance()) == len(expected), "Lance chose the wrong rows")
        _check_chosen(cs.open(folder).where(ON_SCORE), expected)
        rates = _rates(bench, count, {OURS: lambda: cs.open(folder).where(ON_SCORE), "lance": in_lance})
    yield rate_row("`where` on a typed field", rates, ["lance"], 0.7, 1)


def join_by_json_key(bench: Bench) -> Iterator[Row]:
    folder = bench.shared(described_samples)
    count = len(cs.open(folder))
    order = np.random.default_rng(0).permutation(count)

    def by_join(url: Path, table: Path) -> None:
        with cs.edit(url) as writer:
            writer.join(table, on="json.uid")

    def by_pandas(url: Path, table: Path) -> None:
        scores = pq.read_table(table).to_pandas().set_index("uid")["clip"]
        matched = scores.reindex(cs.open(url).to_pandas(["json"])["json.uid"])
        with cs.edit(url) as writer:
            writer.update_many(range(count), {"clip": matched.to_numpy()})

    def rate(join: Callable[[Path, Path], None], table: Path) -> float:
        with bench.scratch() as scratch:
            url = Path(shutil.copytree(folder, scratch / "dataset"))
            seconds = timed(lambda: join(url, table))
            check(np.array_equal(cs.open(url).field("clip")[:], np.arange(count) / count), "a join is wrong")
        return count / seconds

    with bench.scratch() as scratch:
        table = scratch / "scores.parquet"
        uids = pa.array(map(_uid, order.tolist()), pa.string())
        pq.write_table(pa.table({"uid": uids, "clip": order / count}), table)
        joins = {OURS: by_join, "to_pandas and update_many": by_pandas}
        rates = bench.interleave({name: partial(rate, join, table) for name, join in joins.items()})
    yield rate_row("`join` by a JSON key, committed", rates, ["to_pandas and update_many"], 3, 10)


def _where(folder: Path) -> int:
    return len(cs.open(folder).where(ON_JSON))


def _stream(folder: Path) -> int:
    return sum(map(len, cs.open(folder).to_arrow(["json", "score"])))


def ten_times_the_samples(
    title: str, job: Callable[[Path], int], expected: Callable[[int], int], bench: Bench
) -> Iterator[Row]:
    def measure(folder: Path) -> list[float]:
        found = probe(job, folder)
        check(found.value == expected(len(cs.open(folder))), f"{title} gave the wrong number of samples")
        return [found.seconds, found.peak / MIB]

    folders = {"fewer": bench.shared(described_samples), "more": bench.shared(more_described_samples)}
    fewer, more = (len(cs.open(folder)) for folder in folders.values())
    seconds, peaks = unzip(bench.interleave({name: partial(measure, own) for name, own in folders.items()}))
    growth = ratios(seconds["more"], seconds["fewer"])
    yield Row(f"{title}, {more:,} samples against {fewer:,}", "times the time", growth, "lower", 12)
    yield Row(f"{title}, {more:,} samples", "s", seconds["more"], "lower")
    yield memory_row(f"{title}, {more:,} samples", [round(peak * MIB) for peak in peaks["more"]])


@contextmanager
def more_described_samples(bench: Bench) -> Iterator[Path]:
    with bench.scratch() as folder:
        write_samples(folder, 10 * bench.scaled(SAMPLES, least=1000))
        yield folder


CASES: dict[str, Case] = {
    "where-json": where_on_json,
    "where-typed": where_on_typed_field,
    "join": join_by_json_key,
    "where-growth": partial(
        ten_times_the_samples, "`where`", _where, lambda count: len(_large_images(count))
    ),
    "arrow-growth": partial(ten_times_the_samples, "`to_arrow`", _stream, lambda count: count),
}
