"""What every case is given: the run's settings, its folders, its data and its rounds."""

from __future__ import annotations

import gc
import tempfile
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import jobs, peers
from benchmarks.files import build_once
from benchmarks.results import OURS, Row
from benchmarks.workloads import SAMPLES, SHARDS, Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Bench:
    kept: Path
    """Workloads and peers' stores, which later runs reuse."""
    temporary: Path
    """Removed when the run ends."""
    scale: float = 1.0
    rounds: int = 5
    peers: Collection[str] = tuple(peers.MODULES)
    _shared: dict[object, Any] = field(default_factory=dict)
    _closing: ExitStack = field(default_factory=ExitStack)

    def scaled(self, count: int, least: int = 1) -> int:
        return max(least, round(count * self.scale))

    def workload(self, name: str) -> Workload:
        count = SHARDS * self.scaled(SAMPLES[name] // SHARDS, least=30)
        return Workload.generate(name, count, self.kept / name / "shards")

    def dataset(self, name: str) -> Path:
        """The workload as a dataset. Each run imports it anew, since the code under test may have changed."""
        shards = self.workload(name).shards
        return build_once(self.temporary / name, lambda folder: jobs.import_shards(shards, folder))

    def store(self, peer: str, name: str) -> Path:
        """The workload in a contender's own format."""
        if peer == OURS:
            return self.dataset(name)
        workload, adapter = self.workload(name), peers.load(peer)
        if not hasattr(adapter, "write"):
            return workload.folder
        return build_once(
            self.kept / name / peer, lambda path: adapter.write(workload.samples(), workload.fields, path)
        )

    def contenders(self, ability: str, needed: Collection[str] = ()) -> list[str]:
        """chunkstore, the `needed` peers, and the chosen peers whose adapter has the function `ability`."""
        wanted = [name for name in peers.MODULES if name in (OURS, *needed, *self.peers)]
        return [name for name in wanted if name == OURS or hasattr(peers.load(name), ability)]

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.temporary) as folder:
            yield Path(folder)

    def shared(self, start: Callable[[Bench], AbstractContextManager[T]]) -> T:
        """Something costly, such as a filled server, that is started once and lasts until `end_suite`."""
        if start not in self._shared:
            self._shared[start] = self._closing.enter_context(start(self))
        return self._shared[start]

    def end_suite(self) -> None:
        self._shared.clear()
        self._closing.close()

    def interleave(self, contenders: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Call each contender once a round. The order rotates, so that none always follows the same one."""
        names = list(contenders)
        results: dict[str, list[T]] = {name: [] for name in names}
        for number in range(self.rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                results[name].append(contenders[name]())
        return results


Case = Callable[[Bench], Iterable[Row]]
"""A suite is a module whose `CASES` maps names to these. A workload's name is one part of the name."""


def timed(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """The seconds that `work` takes. Collections during it do not walk the harness's own objects."""
    gc.freeze()
    try:
        start = clock()
        work()
        return clock() - start
    finally:
        gc.unfreeze()


def drain(samples: Iterable[object]) -> None:
    deque(samples, maxlen=0)
