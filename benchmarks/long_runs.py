"""Packed rows and resuming after changes, for the training suite."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

import chunkstore as cs
from benchmarks.files import build_once, warm
from benchmarks.harness import Bench, drain, timed
from benchmarks.probe import probe
from benchmarks.results import MIB, OURS, Row, check, cost_row, rate_row, ratios, unzip

LENGTH = 2048
END_ID = 50256
BATCH = 8
MEMMAP = "a loop over np.memmap"
GRAIN = "Grain"
TENTH = "a tenth"
_WRITTEN_AT_ONCE = 500_000
_ALIKE = 2500
"""Arrays of one length are quicker to write. Each page of the index map still has several."""
_SIZES = {OURS: 10, TENTH: 1}


def _write_documents(lengths: np.ndarray, folder: Path) -> None:
    rng = np.random.default_rng(0)
    with cs.create(folder) as writer:
        for start in range(0, len(lengths), _WRITTEN_AT_ONCE):
            bounds = [0, *np.cumsum(lengths[start : start + _WRITTEN_AT_ONCE]).tolist()]
            tokens = rng.integers(0, END_ID, bounds[-1], np.uint16)
            writer.extend({"tokens": [tokens[low:high] for low, high in pairwise(bounds)]})


def _memmap_rows(tokens: np.ndarray, starts: np.ndarray, order: list[int]) -> Iterator[dict[str, Any]]:
    """From a flat copy that has the end tokens already, and the place where each document starts."""
    ramp = np.arange(LENGTH)
    for row in order:
        low = row * LENGTH
        ids = tokens[low : low + LENGTH].astype(np.int64)
        first, last = starts.searchsorted((low + 1, low + LENGTH))
        labels, positions = ids.copy(), ramp.copy()
        labels[0] = -100
        for start in (starts[first:last] - low).tolist():
            labels[start] = -100
            positions[start:] = ramp[: LENGTH - start]
        yield {"input_ids": ids, "labels": labels, "position_ids": positions}


def _grain_rows(tokens: np.ndarray, starts: np.ndarray) -> Any:
    import grain

    documents = grain.MapDataset.range(len(starts) - 1).shuffle(0)
    documents = documents.map(
        lambda number: {"input_ids": np.array(tokens[starts[number] : starts[number + 1]])}
    )
    stream = documents.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return grain.experimental.ConcatThenSplitIterDataset(stream, length_struct={"input_ids": LENGTH})


def packed_rows(bench: Bench) -> Iterator[Row]:
    lengths = (
        np.random.default_rng(0).lognormal(np.log(700) - 0.5, 1, bench.scaled(200_000, 500)).astype(int) + 1
    )
    with bench.scratch() as folder:
        _write_documents(lengths, folder / "data")
        ds = cs.open(folder / "data")
        with open(folder / "flat", "wb") as file:
            file.writelines(own.tobytes() + np.uint16(END_ID).tobytes() for own in ds.field("tokens"))
        warm(folder)
        tokens = np.memmap(folder / "flat", np.uint16, "r")
        starts = np.append(0, np.cumsum(lengths + 1))
        rows = cs.pack(ds, "tokens", LENGTH, end_id=END_ID)
        count = len(rows) - 1
        order = np.random.default_rng(0).permutation(count).tolist()
        for row, theirs in zip(order[:50], _memmap_rows(tokens, starts, order), strict=False):
            check(all(np.array_equal(rows[row][name], theirs[name]) for name in theirs), "a row differs")
        rates = bench.interleave(
            {
                OURS: lambda: len(rows) / timed(lambda: drain(cs.Loader(rows, BATCH, shuffle=True))),
                MEMMAP: lambda: count / timed(lambda: drain(_memmap_rows(tokens, starts, order))),
                GRAIN: lambda: (
                    count // 10 / timed(lambda: drain(islice(_grain_rows(tokens, starts), count // 10)))
                ),
            }
        )
    work = "shuffled packed rows of 2,048 tokens, from documents of 700"
    yield rate_row(work, rates, [MEMMAP], 0.5, 1)
    yield rate_row(work, rates, [GRAIN])


def whole_documents(bench: Bench) -> Iterator[Row]:
    lengths = (
        np.random.default_rng(0).lognormal(6, 0.9, bench.scaled(50_000, 2000)).clip(8, LENGTH).astype(int)
    )
    with bench.scratch() as folder:
        _write_documents(lengths, folder)
        rows = cs.pack(cs.open(folder), "tokens", LENGTH, whole=True, pad_id=-1)
        real = sum(int((row["input_ids"] >= 0).sum()) for row in rows)
    check(real == lengths.sum(), "tokens are lost")
    work = "`whole=True`, on lengths like those of chats"
    yield Row(work, "of the places hold tokens", [real / (len(rows) * LENGTH)], "higher", 0.98, 0.995)


def _many_documents(bench: Bench, tens_of_millions: int) -> Path:
    """Of a few tokens each, since planning reads only their lengths. Version 2 has other samples."""
    total = tens_of_millions * bench.scaled(10_000_000, 20_000)
    rng = np.random.default_rng(0)

    def write(folder: Path) -> None:
        with cs.create(folder) as writer:
            for start in range(0, total, _ALIKE):
                writer.extend(
                    {"tokens": np.ones((min(_ALIKE, total - start), rng.integers(1, 8)), np.uint16)}
                )
        with cs.edit(folder) as writer:
            writer.delete(rng.choice(total, 1000, replace=False))
            writer.extend({"tokens": [np.ones(3, np.uint16)] * 1000})

    folder = build_once(bench.temporary / f"documents-{tens_of_millions}", write)
    warm(folder)
    return folder


def _first_packed_batch(folder: Path) -> None:
    rows = cs.pack(cs.open(folder), "tokens", LENGTH, end_id=END_ID, seed=0)
    check(len(next(iter(cs.Loader(rows, BATCH, shuffle=True)))) == BATCH, "the first batch is short")


def first_packed_batch(bench: Bench) -> Iterator[Row]:
    """Each time in a new process, and with the opening of the dataset."""

    def measure(folder: Path) -> tuple[float, float]:
        found = probe(_first_packed_batch, folder)
        return found.seconds, found.peak / MIB

    contenders = {name: partial(measure, _many_documents(bench, size)) for name, size in _SIZES.items()}
    seconds, memory = unzip(bench.interleave(contenders))
    work = "first packed batch, at 100 million documents"
    yield Row(work, "times the time at 10 million", ratios(*seconds.values()), "lower", 12, 1.5, seconds, "s")
    yield cost_row(work, "s", seconds, 10)
    yield cost_row(work, "MiB", memory, 2048)


def _resume(folder: Path, state: dict[str, Any]) -> tuple[float, float, float]:
    """The milliseconds to the first batch and for two calls of `keys_at`, and the state's KiB."""
    began = time.perf_counter()
    loader = cs.Loader(cs.open(folder), 256, shuffle=True, allow_changes=True)
    loader.load_state_dict(state)
    batch = next(iter(loader))
    resumed = time.perf_counter()
    step = state["position"] // 256
    keys = [loader.keys_at(number) for number in (step // 2, step)]
    ended = time.perf_counter()
    check(keys[1] == [sample["__key__"] for sample in batch], "keys_at names other samples")
    return 1000 * (resumed - began), 1000 * (ended - resumed), len(json.dumps(loader.state_dict())) / 1024


def resume_after_changes(bench: Bench) -> Iterator[Row]:
    """From the middle of an epoch, after 1,000 scattered samples were deleted and 1,000 added."""
    contenders = {}
    for name, size in _SIZES.items():
        folder = _many_documents(bench, size)
        loader = cs.Loader(old := cs.open(folder, version=1), 256, shuffle=True)
        loader.load_state_dict(loader.state_dict() | {"position": len(old) // 512 * 256})
        contenders[name] = partial(
            lambda *given: probe(_resume, *given, watch=False).value, folder, loader.state_dict()
        )
    resume, keys, kib = unzip(bench.interleave(contenders))
    for work, found in {"resume with `allow_changes`": resume, "`keys_at`": keys}.items():
        figures = ratios(*found.values())
        yield Row(
            f"{work}, at 100 million samples",
            "times the time at 10 million",
            figures,
            "lower",
            3,
            1.5,
            found,
            "ms",
        )
    yield cost_row("the state after that", "KiB", kib, 64)
