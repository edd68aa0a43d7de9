"""Runs one of the fuzz targets under atheris. `tools/fuzz` starts it."""

import argparse
import random
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import atheris
import msgpack

with atheris.instrument_imports(include=["chunkstore"]):
    from tools.fuzz_targets import TARGETS


_NUMBERS = [
    0,
    1,
    2,
    3,
    7,
    20,
    4096,
    4097,
    *(2**power - less for power in (16, 26, 28, 31, 32, 40, 56) for less in (0, 1)),
    -1,
]
_WORDS = [
    "bytes",
    "str",
    "int",
    "float",
    "bool",
    "scalar",
    "array",
    "json",
    "zstd",
    "int64",
    "uint8",
    "complex64",
]


def _changed(value: Any, chance: random.Random) -> Any:
    """The msgpack value with one part changed, perhaps inside bytes that are msgpack too."""
    if value and isinstance(value, list | dict) and chance.random() < 0.95:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        (key,) = chance.choices(keys, [len(repr(value[key])) ** 0.7 for key in keys])
        value[key] = _changed(value[key], chance)
        return value
    if isinstance(value, bytes) and value[:1] == b"\x99":
        return msgpack.packb(_changed(msgpack.unpackb(value), chance))
    if isinstance(value, list):
        return chance.choice([value[1:], value[:-1], value + value[-1:], value[::-1], None])
    if isinstance(value, int):
        return chance.choice([value + 1, value - 1, chance.choice(_NUMBERS), chance.choice(_NUMBERS), None])
    return chance.choice(
        [None, chance.choice(_WORDS), chance.choice(_NUMBERS), [chance.choice(_NUMBERS)], b""]
    )


def mutate_format(seeds: list[bytes], data: bytes, limit: int, seed: int) -> bytes:
    """Changed bytes seldom parse, so records are most often changed as records."""
    chance = random.Random(seed)
    if chance.random() < 0.6:
        # Every sound seed covers the same code, so the corpus keeps only the shortest of them.
        (data,) = chance.choices(seeds, [min(len(each), 2000) for each in seeds])
    if chance.random() < 0.8:
        with suppress(ValueError, TypeError, OverflowError):
            return (data[:2] + msgpack.packb(_changed(msgpack.unpackb(data[2:]), chance)))[:limit]
    return atheris.Mutate(data, limit)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/fuzz")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("seconds", type=int, nargs="?", default=600)
    arguments = parser.parse_args()
    target, seeds = TARGETS[arguments.target]
    findings = Path(__file__).parent.parent / "tests" / "fuzz_findings"
    findings.mkdir(exist_ok=True)
    corpus = Path(tempfile.gettempdir(), f"chunkstore-corpus-{arguments.target}")
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = [
        f"-max_total_time={arguments.seconds}",
        "-timeout=20",
        "-rss_limit_mb=4096",
        "-malloc_limit_mb=1024",
        "-max_len=70000",
    ]
    mutator = {} if arguments.target == "tar" else {"custom_mutator": partial(mutate_format, seeds())}
    atheris.Setup(
        [sys.argv[0], *limits, f"-artifact_prefix={findings}/{arguments.target}-", str(corpus)],
        target,
        **mutator,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
