"""ArrayRecord: msgpack records in groups of one, with the reader's options for each kind of access."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgpack
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from benchmarks.peers import COLD_THREADS
from benchmarks.workloads import KEY, Sample

SHARE = {"by_position": 0.25, "by_batch": 0.25, "in_order": 0.25}
FILE = "samples.array_record"


def write(samples: Iterable[Sample], fields: Sequence[str], folder: Path) -> None:
    writer = ArrayRecordWriter(str(folder / FILE), "group_size:1,uncompressed")
    for sample in samples:
        writer.write(msgpack.packb({name: sample[name] for name in (KEY, *fields)}))
    writer.close()


def by_position(folder: Path, fields: Sequence[str]) -> Callable[[int], Sample]:
    read = _open_for_random_access(folder).read
    return lambda position: msgpack.unpackb(read([position])[0])


def by_batch(folder: Path, fields: Sequence[str]) -> Callable[[list[int]], list[Sample]]:
    read = _open_for_random_access(folder).read
    return lambda positions: list(map(msgpack.unpackb, read(positions)))


def by_cold_batch(folder: Path, fields: Sequence[str]) -> Callable[[list[int]], list[Sample]]:
    read = _open_for_random_access(folder, COLD_THREADS).read
    return lambda positions: list(map(msgpack.unpackb, read(positions)))


def in_order(folder: Path, fields: Sequence[str]) -> Callable[[], Iterable[Sample]]:
    reader = ArrayRecordReader(str(folder / FILE))

    def read() -> Iterable[Sample]:
        reader.seek(0)
        return (msgpack.unpackb(reader.read()) for _ in range(reader.num_records()))

    return read


def _open_for_random_access(folder: Path, threads: int = 0) -> ArrayRecordReader:
    options = f"readahead_buffer_size:0,max_parallelism:{threads}"
    return ArrayRecordReader(str(folder / FILE), options, file_reader_buffer_size=32768)
