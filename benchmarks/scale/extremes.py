"""Very many shards, one huge shard, one huge value, and more chunks than file descriptors."""

from __future__ import annotations

import resource
import tarfile
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice, zip_longest
from pathlib import Path
from random import Random

import xxhash

import chunkstore as cs
from benchmarks import jobs
from benchmarks.files import build_once, files_in
from benchmarks.harness import Bench, drain, timed
from benchmarks.probe import probe
from benchmarks.results import MIB, OURS, RATE, Row, check, memory_row, unzip
from benchmarks.workloads import KEY, Workload, key_of, make_sample, write_tar

TINY_SHARDS = 10_000
SAMPLES_A_TINY_SHARD = 5
CHUNKS = 4000
DESCRIPTORS = 128


def tiny_shards(bench: Bench) -> Iterator[Row]:
    count = bench.scaled(TINY_SHARDS, least=10)

    def samples() -> Iterator[dict[str, object]]:
        return map(partial(make_sample, "small"), range(count * SAMPLES_A_TINY_SHARD))

    def write(folder: Path) -> None:
        remaining = samples()
        for number in range(count):
            write_tar(islice(remaining, SAMPLES_A_TINY_SHARD), folder / f"{number:06d}.tar")

    shards = files_in(build_once(bench.kept / "tiny-shards", write))
    with bench.scratch() as folder:
        job = probe(jobs.import_shards, shards, folder)
        check(
            all(a == b for a, b in zip_longest(cs.open(folder), samples())), "the tiny shards came in wrong"
        )
    work = f"import {count:,} shards of {SAMPLES_A_TINY_SHARD} samples"
    yield Row(work, "shards/s", [count / job.seconds])
    yield memory_row(work, [job.peak])


def one_shard(bench: Bench, members: int, size: int) -> Iterator[Row]:
    """Import a shard, delete it, and export it again, so that the disk holds two copies at most."""
    if members > 1:
        members = bench.scaled(members)
    else:
        size = bench.scaled(size // MIB) * MIB
    what = f"one {'shard' if members > 1 else 'value'} of {members * size / (1 << 30):.3g} GiB"
    with bench.scratch() as folder:
        shard, dataset = folder / "huge.tar", folder / "dataset"
        digests = _write_shard(shard, members, size)
        imported = probe(jobs.import_shards, [shard], dataset)
        shard.unlink()
        probe(_check_values, dataset, digests, watch=False)
        exported = probe(jobs.export_shards, dataset, folder, members)
        check(list(_digests_in(exported.value)) == digests, f"the export of {what} is wrong")
    for work, job in ((f"import {what}", imported), (f"export {what}", exported)):
        yield Row(work, "MB/s", [members * size / 1e6 / job.seconds])
        yield memory_row(work, [job.peak])


def few_descriptors(bench: Bench) -> Iterator[Row]:
    workload = bench.workload("images")
    chunk_size = 1 << ((int(workload.sizes.sum()) // CHUNKS).bit_length() - 1)
    with bench.scratch() as folder:
        jobs.import_shards(workload.shards, folder, chunk_size=chunk_size)
        files = len(files_in(folder))
        check(files >= CHUNKS, "the dataset has too few chunks to test the limit")
        read = partial(probe, _read_with_limit, folder, workload, watch=False)
        singly, in_batches = unzip(bench.interleave({OURS: lambda: read().value}))
    for title, rates in (("`ds[i]`", singly), ("`take`", in_batches)):
        yield Row(f"{title} of images in {files:,} files, with {DESCRIPTORS} descriptors", RATE, rates[OURS])


def _read_with_limit(folder: Path, workload: Workload) -> tuple[float, float]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    dataset, order = cs.open(folder), workload.shuffled()[: workload.count // 2]
    batches = [order[start : start + 256] for start in range(0, len(order), 256)]
    workload.check(map(dataset.__getitem__, order), order, OURS)
    workload.check(dataset.take(batches[0]), batches[0], OURS)
    singly = timed(lambda: drain(map(dataset.__getitem__, order)))
    return len(order) / singly, len(order) / timed(lambda: drain(map(dataset.take, batches)))


@cache
def _noise() -> memoryview:
    return memoryview(Random(0).randbytes(2 * MIB))


def _write_shard(path: Path, members: int, size: int) -> list[tuple[str, int]]:
    """Write members of whole MiBs, each MiB different, and return their ids and digests."""
    digests, pieces = [], size // MIB
    with path.open("wb") as file:
        for position in range(members):
            header, digest = tarfile.TarInfo(f"{key_of(position)}.bin"), xxhash.xxh3_64()
            header.size = size
            file.write(header.tobuf())
            for start in range(position * pieces, (position + 1) * pieces):
                piece = _noise()[start : start + MIB]
                file.write(piece)
                digest.update(piece)
            digests.append((key_of(position), digest.intdigest()))
        file.write(bytes(2 * tarfile.BLOCKSIZE))
    return digests


def _check_values(folder: Path, digests: list[tuple[str, int]]) -> None:
    found = [(sample[KEY], xxhash.xxh3_64_intdigest(sample["bin"])) for sample in cs.open(folder)]
    check(found == digests, "a huge shard came in wrong")


def _digests_in(shards: list[str]) -> Iterator[tuple[str, int]]:
    for shard in shards:
        with tarfile.open(shard) as tar:
            for member in tar:
                file, digest = tar.extractfile(member), xxhash.xxh3_64()
                while piece := file.read(MIB):
                    digest.update(piece)
                yield member.name.removesuffix(".bin"), digest.intdigest()
