"""The three seeded workloads, as shards written by webdataset's `TarWriter`, and the check of samples."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, zip_longest
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import xxhash

from benchmarks.files import build_once
from benchmarks.results import check

Sample = dict[str, Any]

KEY = "__key__"
SHARDS = 10
SAMPLES = {"small": 200_000, "images": 20_000, "tensors": 100_000}
FIELDS = {"small": ("cls", "json", "txt"), "images": ("cls", "jpg", "json"), "tensors": ("npy",)}
TENSOR_LENGTH = 768
_AS_TEXT = bytes(b"etaoinshrdlucmfwypvbgkjqxz      "[byte % 32] for byte in range(256))


def key_of(position: int) -> str:
    return f"{position:09d}"


def make_sample(name: str, position: int) -> Sample:
    """A pure function of its arguments, so any sample can be made again."""
    random = Random(f"{name} {position}")
    sample: Sample = {KEY: key_of(position)}
    if name == "tensors":
        file = io.BytesIO()
        np.save(file, np.random.default_rng(position).standard_normal(TENSOR_LENGTH, np.float32))
        return sample | {"npy": file.getvalue()}
    details = {
        "url": f"https://images.example.com/{random.randbytes(random.randint(12, 24)).hex()}.jpg",
        "width": random.randint(200, 2000),
        "height": random.randint(200, 2000),
        "similarity": round(random.random(), 6),
        "status": "success",
    }
    sample |= {"cls": b"%d" % random.randrange(1000), "json": json.dumps(details).encode()}
    if name == "images":
        return sample | {"jpg": random.randbytes(random.randint(60_000, 160_000))}
    return sample | {"txt": random.randbytes(random.randint(100, 400)).translate(_AS_TEXT)}


def fingerprint(sample: Mapping[str, Any], fields: Iterable[str]) -> int:
    digest = xxhash.xxh3_64_intdigest(sample[KEY].encode())
    for field in fields:
        digest = xxhash.xxh3_64_intdigest(sample[field], digest)
    return digest


def write_tar(samples: Iterable[Sample], path: Path) -> None:
    """Write a shard with `TarWriter` and its defaults."""
    import webdataset  # It imports torch, which would count toward the memory of every probe.

    with path.open("wb") as file, webdataset.TarWriter(file) as writer:
        for sample in samples:
            writer.write(sample)


def read_tars(shards: Iterable[Path | str]) -> Iterator[Sample]:
    """The undecoded samples, as webdataset reads them."""
    import webdataset

    return iter(webdataset.WebDataset([str(shard) for shard in shards], shardshuffle=False))


def count_in(folder: Path) -> int:
    """The number of samples in a generated workload's folder."""
    return len(np.load(folder / "facts.npy", mmap_mode="r"))


@dataclass(frozen=True)
class Workload:
    name: str
    count: int
    folder: Path

    @classmethod
    def generate(cls, name: str, count: int, folder: Path) -> Workload:
        workload = cls(name, count, folder)
        build_once(folder, lambda _: workload._write())
        return workload

    @property
    def fields(self) -> tuple[str, ...]:
        return FIELDS[self.name]

    @property
    def shards(self) -> list[Path]:
        return [self.folder / f"{self.name}-{number:06d}.tar" for number in range(SHARDS)]

    @property
    def sizes(self) -> np.ndarray:
        """The bytes of each sample's id and values."""
        return self._facts[:, 1]

    def samples(self) -> Iterator[Sample]:
        return map(partial(make_sample, self.name), range(self.count))

    def shuffled(self, seed: int = 0) -> list[int]:
        return np.random.default_rng(seed).permutation(self.count).tolist()

    def check(self, samples: Iterable[Sample], positions: Iterable[int], source: str) -> None:
        """Raise `WrongResult` unless these are exactly the samples at `positions`."""
        expected = self._facts[:, 0].tolist()
        for sample, position in zip_longest(samples, positions):
            check(sample is not None and position is not None, f"{source} gave too few or too many samples")
            right = fingerprint(sample, self.fields) == expected[position]
            check(right, f"{source} gave a wrong sample for position {position} of {self.name}")

    @cached_property
    def _facts(self) -> np.ndarray:
        return np.load(self.folder / "facts.npy")

    def _write(self) -> None:
        facts = []

        def noted(sample: Sample) -> Sample:
            facts.append((fingerprint(sample, self.fields), sum(map(len, sample.values()))))
            return sample

        samples = map(noted, self.samples())
        for shard in self.shards:
            write_tar(islice(samples, self.count // SHARDS), shard)
        np.save(self.folder / "facts.npy", np.array(facts, np.uint64))
