"""What a change costs to write, and what many changes cost the readers."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import zip_longest
from pathlib import Path
from random import Random

import numpy as np

import chunkstore as cs
from benchmarks.harness import Bench, Case, drain, timed
from benchmarks.local.reads import BATCH
from benchmarks.metered import MeteredStorage
from benchmarks.results import Row, check, ratios, unzip
from benchmarks.workloads import KEY, Sample, Workload, key_of, make_sample

SAMPLES = 1_000_000
COMMITS = 1000
SEGMENT_SAMPLES = 10_000
UNCHANGED = 0.95
"""The part of its speed that counts as all of it, since equal runs differ by a few percent."""


@contextmanager
def captioned_samples(bench: Bench) -> Iterator[Path]:
    count = bench.scaled(SAMPLES, least=1000)
    with bench.scratch() as folder:
        with cs.create(folder) as writer:
            keys = list(map(key_of, range(count)))
            captions = [f"a picture of the thing that is known here as number {key}" for key in keys]
            writer.extend({KEY: keys, "label": np.arange(count) % 1000, "caption": captions})
        yield folder


def one_update(bench: Bench) -> Iterator[Row]:
    folder, written = bench.shared(captioned_samples), []
    count = len(cs.open(folder))
    for position in Random(0).sample(range(count), bench.rounds):
        storage = MeteredStorage(folder)
        with cs.edit(storage) as writer:
            writer.update(key_of(position), {"caption": "a better caption"})
        written.append(storage.bytes_written / 1000)
        sample = cs.open(folder)[position]
        check(
            (sample["caption"], sample["label"]) == ("a better caption", position % 1000),
            "an update is wrong",
        )
    yield Row(f"one update in {count:,} samples", "KB written", written, "lower", 64)


def new_field(bench: Bench) -> Iterator[Row]:
    """The new field is no larger than any other, so rewriting one would at least double the figure."""
    folder = bench.shared(captioned_samples)
    before, storage = cs.open(folder), MeteredStorage(folder)
    scores = np.random.default_rng(0).random(len(before))
    with cs.edit(storage) as writer:
        writer.add_field("score", scores)
    after = cs.open(folder)
    check(np.array_equal(after.field("score")[:], scores), "the new field is wrong")
    for name in before.fields:
        for position in range(0, len(before), len(before) // 100):
            check(
                after.field(name).locate(position) == before.field(name).locate(position), f"{name} has moved"
            )
    figure = storage.bytes_written / scores.nbytes
    yield Row(
        f"a new field for {len(before):,} samples", "times its own bytes written", [figure], "lower", 1.1
    )


def many_commits(bench: Bench) -> Iterator[Row]:
    workload, commits = bench.workload("small"), bench.scaled(COMMITS, least=30)
    expected = {sample[KEY]: sample for sample in workload.samples()}
    with bench.scratch() as scratch:
        folder = Path(shutil.copytree(bench.dataset("small"), scratch / "dataset"))
        versions = {"before": cs.open(folder).version}
        seconds = timed(lambda: _make_commits(folder, workload, commits, expected))
        yield Row(f"{commits:,} small commits", "ms each", [1000 * seconds / commits], "lower")
        versions["changed"] = cs.open(folder).version
        yield Row("`compact` after them", "s", [timed(lambda: cs.compact(folder))], "lower")
        versions["compacted"] = cs.open(folder).version
        for state in ("changed", "compacted"):
            _check_against(cs.open(folder, version=versions[state]), expected)
        reads = {state: _reads(cs.open(folder, version=version)) for state, version in versions.items()}
        measures = unzip(bench.interleave(reads))
    for title, rates in zip(("`ds[i]`", "`ds[id]`", "`take`", "full scan"), measures, strict=True):
        for state, when, must in (
            ("changed", f"{commits:,} commits", 0.5),
            ("compacted", "`compact`", UNCHANGED),
        ):
            figures = ratios(rates[state], rates["before"])
            yield Row(f"{title} after {when}", "of its first speed", figures, "higher", must)


def cost_of_history(bench: Bench) -> Iterator[Row]:
    """In CPU time, since waiting for the disk costs each commit the same, and would hide any growth."""
    many = bench.scaled(COMMITS, least=50)
    counts = {"many": many, "few": many // 10}

    def run(commits: int) -> list[float]:
        with bench.scratch() as folder:
            with cs.create(folder) as writer:
                writer.extend({"label": np.zeros(SEGMENT_SAMPLES, int)})
            positions = Random(0).sample(range(SEGMENT_SAMPLES), commits)

            def update_each() -> None:
                for position in positions:
                    with cs.edit(folder) as writer:
                        writer.update(position, {"label": 1})

            jobs = (
                update_each,
                lambda: check(cs.verify(folder).ok, "the dataset is damaged"),
                lambda: cs.gc(folder, older_than=timedelta(0)),
            )
            seconds = [timed(job, time.process_time) for job in jobs]
            changed = cs.open(folder).field("label")[:].nonzero()[0].tolist()
            check(changed == sorted(positions), "an update was lost")
        return seconds

    measures = unzip(bench.interleave({name: partial(run, commits) for name, commits in counts.items()}))
    titles = (f"{many:,} one-sample updates of one segment", "`verify` after them", "`gc` after them")
    for title, seconds in zip(titles, measures, strict=True):
        figures = ratios(seconds["many"], seconds["few"])
        yield Row(title, f"times the CPU for {counts['few']:,}", figures, "lower", 13)


def _make_commits(folder: Path, workload: Workload, commits: int, expected: dict[str, Sample]) -> None:
    """Update, append and delete in turn, one to five samples at a time, and keep `expected` in step."""
    random, live, appended = Random(0), list(expected), workload.count
    for number in range(commits):
        with cs.edit(folder) as writer:
            chosen = random.sample(range(len(live)), random.randint(1, 5))
            for place in sorted(chosen, reverse=True):
                if number % 3 == 0:
                    change = {random.choice(workload.fields): b"%d" % number}
                    writer.update(live[place], change)
                    expected[live[place]] |= change
                elif number % 3 == 1:
                    sample = make_sample(workload.name, appended)
                    writer.append(sample)
                    expected[sample[KEY]] = sample
                    live.append(sample[KEY])
                    appended += 1
                else:
                    writer.delete(live[place])
                    del expected[live.pop(place)]


def _check_against(dataset: cs.Dataset, expected: dict[str, Sample]) -> None:
    check(
        all(a == b for a, b in zip_longest(dataset, expected.values())), "a scan after the commits is wrong"
    )
    for position, (key, sample) in enumerate(expected.items()):
        check(dataset[position] == dataset[key] == sample, f"sample {key} is wrong after the commits")


def _reads(dataset: cs.Dataset) -> Callable[[], list[float]]:
    """A function that gives the rates of four kinds of read, each past its first pass."""
    order = np.random.default_rng(0).permutation(len(dataset))[: len(dataset) // 2].tolist()
    keys = list(dataset.keys())
    ids = [keys[position] for position in order]
    batches = [order[start : start + BATCH] for start in range(0, len(order), BATCH)]
    passes = [
        (len(order), partial(map, dataset.__getitem__, order)),
        (len(order), partial(map, dataset.__getitem__, ids)),
        (len(order), partial(map, dataset.take, batches)),
        (len(dataset), partial(iter, dataset)),
    ]

    def rates() -> list[float]:
        return [count / timed(partial(drain, start())) for count, start in passes]

    rates()
    return rates


CASES: dict[str, Case] = {
    "update": one_update,
    "new-field": new_field,
    "commits/small": many_commits,
    "history": cost_of_history,
}
