"""Lance: one column a field, `take` for positions, and a B-tree index on the id."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path

import lance
import pyarrow as pa

from benchmarks.workloads import KEY, Sample

SHARE = {"by_position": 0.005, "by_id": 0.002, "by_batch": 0.1}
WRITE_BATCH = 1024


def write(samples: Iterable[Sample], fields: Sequence[str], folder: Path) -> None:
    schema = pa.schema([(KEY, pa.string()), *((name, pa.binary()) for name in fields)])
    remaining = iter(samples)
    groups = iter(lambda: list(islice(remaining, WRITE_BATCH)), [])
    batches = (pa.RecordBatch.from_pylist(group, schema) for group in groups)
    dataset = lance.write_dataset(pa.RecordBatchReader.from_batches(schema, batches), str(folder))
    dataset.create_scalar_index(KEY, "BTREE")


def by_position(folder: Path, fields: Sequence[str]) -> Callable[[int], Sample]:
    dataset = lance.dataset(str(folder))
    return lambda position: dataset.take([position]).to_pylist()[0]


def by_id(folder: Path | str, fields: Sequence[str], **options: object) -> Callable[[str], Sample]:
    dataset = lance.dataset(str(folder), **options)
    return lambda key: dataset.to_table(filter=f"{KEY} = '{key}'").to_pylist()[0]


def by_batch(
    folder: Path | str, fields: Sequence[str], **options: object
) -> Callable[[list[int]], list[Sample]]:
    dataset = lance.dataset(str(folder), **options)
    return lambda positions: dataset.take(positions).to_pylist()


by_cold_batch = by_batch


def in_order(folder: Path, fields: Sequence[str]) -> Callable[[], Iterable[Sample]]:
    dataset = lance.dataset(str(folder))
    return lambda: chain.from_iterable(batch.to_pylist() for batch in dataset.to_batches())
