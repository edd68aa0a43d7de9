"""`Runner`: plans, resumes, runs and commits every job that makes segments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack

from chunkstore.commit.transaction import check_writable
from chunkstore.errors import DatasetExistsError
from chunkstore.jobs.job import Job
from chunkstore.jobs.parts import Part, Share
from chunkstore.jobs.units import Unit, UnitTask, write_units
from chunkstore.jobs.workers import Workers
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.write import thresholds

_FINEST_TAPER = 32


class Runner(Workers):
    """The workers of a call that writes a dataset, and the one loop that they go through."""

    def __init__(
        self,
        workers: int | None,
        executor: Executor | None,
        progress: bool | None,
        single_writer: bool,
        part: object = None,
    ) -> None:
        super().__init__(workers, executor, progress)
        self._single_writer = single_writer
        self._part = Part.of(part)

    def root_at(self, url: Url, options: Options) -> Storage:
        """The store that they are to write to."""
        root = resolve(url, options)
        self.check_reach(root)
        return root

    def unfinished(self, jobs: Sequence[Job]) -> list[Job]:
        """Those that an earlier call has not committed. One that is to create a dataset must find none."""
        left = [job for job in jobs if not job.is_finished()]
        for job in left:
            if job.destination.base and job.change.mode == "create":
                remedy = "Write to another place."
                if job.change.operation != "import":
                    remedy = "Pass append=True to add to it, or write to another place."
                raise DatasetExistsError(f"There is a dataset at {job.destination.storage} already. {remedy}")
        return left

    def finish(
        self,
        jobs: Sequence[Job],
        *,
        unit: str = "bytes",
        processes: bool = False,
        is_uneven: bool = False,
        check: Callable[[], None] | None = None,
    ) -> None:
        """Do what is left of the jobs, and commit each. Of shares, only the last one commits.

        Leaving early removes the segments that have no stored receipt, and keeps the others for the next run.

        Args:
            jobs: One for each split.
            unit: What the units' reports count, for the progress bar.
            processes: Whether local workers may be processes, and not threads.
            is_uneven: Whether weights say little about time. Then tasks get smaller towards the end, so that
                the workers finish together.
            check: Called when all have their outcomes. It may refuse, and then none is committed.
        """
        if not jobs:
            return
        root = jobs[0].destination.root
        check_writable(root, self._single_writer)
        shares = [Share(job, self._part) for job in jobs] if self._part else []
        for share in shares:
            share.claim()
        with ExitStack() as stack:
            for job in jobs:
                stack.enter_context(job.transaction)
                job.resume()
            self._fill_gaps(jobs, unit, processes and not root.in_process, is_uneven)
            if shares and not _are_all_in(jobs, shares):
                return
            if check:
                check()
            for job in jobs:
                job.commit(self)

    def redo(self, jobs: Sequence[Job], processes: bool) -> None:
        """For a `check`: do again the units whose receipts it has had the jobs forget."""
        if any(job.gaps() for job in jobs):
            self._fill_gaps(jobs, "bytes", processes and not jobs[0].destination.root.in_process, False)

    def _fill_gaps(self, jobs: Sequence[Job], unit: str, processes: bool, is_uneven: bool) -> None:
        gaps = [(job, gap) for job in jobs for gap in job.gaps()]
        left = [job.units[index] for job, gap in gaps for index in gap]
        target = _task_weight(left, self.least_tasks)
        tasks = []
        starts = []
        for job, gap in gaps:
            first = gap.start
            own = job.units[gap.start : gap.stop]
            is_tapered = is_uneven and self.count > 1 and not self.executor
            for units in _tapered(own, target, self.count) if is_tapered else in_groups(own, target):
                tasks.append(UnitTask(units, job.change.layout, job.folder, is_of_share=bool(self._part)))
                starts.append((job, first))
                first += len(units)
        amounts = [one.amount for one in left]
        total = None if None in amounts else sum(filter(None, amounts))
        for index, receipts in self.run(jobs[0].change.operation, write_units, tasks, total, unit, processes):
            job, first = starts[index]
            job.add(first, receipts)


def _are_all_in(jobs: Sequence[Job], shares: Sequence[Share]) -> bool:
    """Hand this share in. The last one gathers the others' receipts; the rest note which are to come."""
    missing = [share.hand_in() for share in shares]
    if not any(missing):
        missing = [share.gather() for share in shares]
    # A commit removes the marks and the receipts, which a share that runs twice may then miss.
    waiting = [own for job, own in zip(jobs, missing, strict=True) if own and not job.look_for_winner()]
    for job in jobs:
        job.parts_to_come = sorted(set().union(*waiting))
    return not any(missing)


def _task_weight(units: Sequence[Unit], workers: int) -> float:
    """A share of the work that is about a segment at most, and gives each worker equally many."""
    total = sum(unit.weight for unit in units)
    tasks_each = max(-(-total // (thresholds.SEGMENT_BYTES * workers)), 1)
    return max(total / (tasks_each * workers), 1)


def in_groups(units: Sequence[Unit], target: float) -> Iterable[list[Unit]]:
    """Consecutive units, in groups of about the target's weight."""
    groups = defaultdict(list)
    before = 0
    for unit in units:
        middle = before + unit.weight / 2
        groups[middle // target].append(unit)
        before += unit.weight
    return groups.values()


def _tapered(units: Sequence[Unit], target: float, workers: int) -> Iterable[list[Unit]]:
    """As `in_groups`, but each group is at most half of a worker's share of what is left."""
    left = sum(unit.weight for unit in units)
    group: list[Unit] = []
    weight = 0
    for unit in units:
        group.append(unit)
        weight += unit.weight
        if weight >= max(min(target, left / (2 * workers)), target / _FINEST_TAPER):
            yield group
            left -= weight
            group = []
            weight = 0
    if group:
        yield group
