"""The export of a dataset: its shards are planned first, and written in parallel or in shares."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import pairwise

import xxhash

from chunkstore.api.dataset import Dataset, identity_of, selection_of
from chunkstore.errors import (
    ChunkstoreError,
    DatasetExistsError,
    DecodeError,
    SchemaError,
    StorageError,
    UsageError,
)
from chunkstore.jobs.parts import Part
from chunkstore.jobs.workers import Workers
from chunkstore.transfer.exporting.journal import Journal
from chunkstore.transfer.exporting.series import ExportReport, ShardSeries
from chunkstore.transfer.exporting.shares import Ledger, Plan
from chunkstore.transfer.exporting.sinks import Written, taken
from chunkstore.transfer.exporting.tasks import ExportOrder, ExportTask, Form, sample_sizes, write_shard

_PROCESSES_FROM = 1_000_000
"""Values, from which the time that processes take to start is repaid."""
_HELD_BY_THREADS = 128 << 20
"""So few bytes fit in one process, even if all its threads hold their shards whole."""
_SHUFFLE_MEMORY = 256 << 20
_LASTING = (SchemaError, UsageError, DecodeError)
"""The errors that the same call would meet again."""


def export_dataset(
    series: ShardSeries, form: Form, ds: Dataset, shuffle_key: int | None, workers: Workers, part: Part | None
) -> ExportReport:
    workers.check_reach(selection_of(ds).snapshot.storage)
    if workers.executor and series.targets.is_standard_output:
        raise UsageError("Standard output belongs to this process. Leave out executor=.")
    if part and series.targets.is_piped:
        raise UsageError("Shares meet in the shards' folder, which a pipe has not. Leave out part=.")
    export = _Export(series, form, ds, shuffle_key, workers)
    return _Share(export, part).run() if part else export.run()


class _Export:
    """The shards that an export is to have, and the steps that one call and a share both take."""

    def __init__(
        self, series: ShardSeries, form: Form, ds: Dataset, shuffle_key: int | None, workers: Workers
    ) -> None:
        self.series = series
        self.targets = series.targets
        self._form = form
        self._workers = workers
        self._selection = selection = selection_of(ds)
        self._sample_bytes = ds.nbytes / max(len(ds), 1)
        if shuffle_key is None:
            # One pass in order would only push everything else out of the cache.
            self._snapshot = selection.snapshot.for_one_pass(cached=False)
        else:
            self._snapshot = selection.snapshot.for_one_pass(memory=_SHUFFLE_MEMORY)
        self._order = ExportOrder(selection.rows, shuffle_key)
        cuts = self._cuts()
        self.spans = {number: range(*ends) for number, ends in enumerate(pairwise(cuts), series.first)}
        """By a shard's number, the running numbers of its samples."""
        if not self.spans and not self.targets.is_numbered:
            self.spans = {series.first: range(0)}
        self.numbers = range(series.first, series.first + len(self.spans))
        self.urls = [*map(self.targets.url, self.numbers), *series.sidecars.values()]
        self.identity = _digest(identity_of(ds), shuffle_key, form, cuts)
        self.journal = Journal(self.targets, self.targets.journal_url(series.first), self.identity)
        self.settled = ""

    def _cuts(self) -> list[int]:
        selection = self._selection
        cutter = self.series.cutter
        # A list of rows may repeat them, and so hold more than the fields do.
        stored_size = sum(field.nbytes for field in selection.fields)
        may_fill = not isinstance(selection.rows, range) or stored_size >= cutter.max_size
        windows = self._order.windows(range(len(selection)))
        sizes = (sample_sizes(self._snapshot, window, selection.fields, self._form) for window in windows)
        cuts = cutter.cuts(len(selection), sizes if may_fill else None)
        if (
            "composer" in self.series.sidecars
            and len({end - start for start, end in pairwise(cuts[:-1])}) > 1
        ):
            raise UsageError(
                "The composer sidecar is for shards of equal count. Pass shards=, or a larger max_size."
            )
        return cuts

    @property
    def shared_identity(self) -> str:
        return _digest(self.identity, sorted(self.series.sidecars))

    def run(self) -> ExportReport:
        journal = self.journal
        journal.load()
        ledger = None
        plan = None
        if self.targets.exists(f"{journal.url}.plan"):
            ledger = Ledger(self.targets, self.series.first)
            plan = ledger.plan()
        self.check(is_resumed=journal.is_resumed or bool(plan and plan.export == self.shared_identity))
        self.settle()
        self.recognise(journal, self.numbers)
        if not self.targets.overwrite and len(journal.done) < len(self.numbers):
            self.targets.check_free(self.series.sidecars.values())
        resumed = len(journal.done)
        self.targets.remove_leftovers([journal.url, *self.urls])
        self.write(journal, self.numbers)
        done = {number: journal.done[number] for number in self.numbers}
        self.series.write_sidecars(done)
        if ledger and plan:
            ledger.clear(plan)
        journal.remove()
        return self.series.report(done, resumed=resumed)

    def check(self, is_resumed: bool) -> None:
        if not self.targets.is_piped and (self.targets.overwrite or self._snapshot.fetcher.tars):
            self.series.spare(self._snapshot, self.numbers)
        self.series.check_free(self.numbers, is_resumed)
        self.series.check_nothing_follows(len(self.numbers))

    def settle(self) -> None:
        # In stored order, which is the quickest to read.
        tasks = self._tasks(self.numbers, self._order._replace(key=None))
        self.settled = self._form.settle(tasks, self._workers, self._takes_processes(tasks))

    def recognise(self, journal: Journal, numbers: Iterable[int]) -> None:
        """A shard that the journal lacks may be ours, whole just before a kill, or another export's."""
        if self.targets.overwrite:
            return
        unnoted = [number for number in numbers if number not in journal.done]
        there = [number for number in unnoted if self.targets.exists(self.targets.url(number))]
        for number, written in self.compare(there).items():
            self.series.after_shard(number)
            journal.note(number, written)

    def compare(self, numbers: Collection[int]) -> dict[int, Written]:
        """Raises `DatasetExistsError` unless each of these shards is as it would be written."""
        tasks = [replace(task, is_there=True) for task in self._tasks(numbers, self._order)]
        results = self._workers.run("compare", write_shard, tasks, None) if tasks else ()
        return {tasks[index].shard: written for index, written in sorted(results)}

    def write(self, journal: Journal, numbers: Iterable[int]) -> None:
        """Write those of these shards that the journal lacks."""
        tasks = self._tasks([number for number in numbers if number not in journal.done], self._order)
        nbytes = int(self._sample_bytes * sum(len(task.numbers) for task in tasks))
        journal.save()
        results = self._workers.run(
            "export", write_shard, tasks, nbytes, processes=self._takes_processes(tasks)
        )
        try:
            with closing(results):
                for index, written in results:
                    self.series.after_shard(tasks[index].shard)
                    journal.note(tasks[index].shard, written)
        except BaseException as error:
            # A shard may be whole before it is noted, so the journal stays unless no rerun could succeed.
            with suppress(ChunkstoreError):
                if isinstance(error, _LASTING) and not journal.done:
                    journal.remove()
                else:
                    journal.save()
            raise

    def _tasks(self, numbers: Iterable[int], order: ExportOrder) -> list[ExportTask]:
        tasks = []
        for number in numbers:
            span = self.spans[number]
            own_order, own_numbers = order.part(span)
            task = ExportTask(
                snapshot=self._snapshot,
                fields=self._selection.fields,
                order=own_order,
                numbers=own_numbers,
                first=span.start,
                form=self._form,
                targets=self.targets,
                shard=number,
                settled=self.settled,
            )
            tasks.append(task)
        return tasks

    def _takes_processes(self, tasks: list[ExportTask]) -> bool:
        if self._snapshot.storage.in_process or self.targets.in_process:
            return False
        samples = sum(len(task.numbers) for task in tasks)
        values = samples * sum(map(self._form.is_bound_by_python, self._selection.fields))
        is_crowded = min(self._workers.count, len(tasks)) > self._form.most_threads
        return values >= _PROCESSES_FROM or (is_crowded and samples * self._sample_bytes > _HELD_BY_THREADS)


def _digest(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


class _Share:
    """One process's share of an export. Any other share, or a second run of this one, may be at work."""

    def __init__(self, export: _Export, part: Part) -> None:
        self._export = export
        self._targets = export.targets
        self._part = part
        shares = part.shares(list(map(len, export.spans.values())))
        self._shares = [export.numbers[share.start : share.stop] for share in shares]
        self._own = self._shares[part.number]
        self._ledger = Ledger(export.targets, export.series.first)

    def run(self) -> ExportReport:
        self._export.check(is_resumed=True)
        plan = None
        try:
            plan = self._join()
            if plan:
                return self._work(plan)
        except StorageError:
            # Whoever finishes the export removes all temporary files, a slower run's too.
            if not (self._ledger.is_closed(plan) if plan else self._is_all_there()):
                raise
            if plan:
                self._ledger.clear(plan)
        return self._confirm(plan)

    def _is_all_there(self) -> bool:
        self._targets.look_again()
        return not self._targets.overwrite and all(map(self._targets.exists, self._export.urls))

    def _join(self) -> Plan | None:
        """The plan that this share agrees with, or `None` if the export seems to be finished."""
        export = self._export
        ledger = self._ledger
        # Looked at before the plan: a file that a share has written always comes after that.
        there = [] if self._targets.overwrite else list(filter(self._targets.exists, export.urls))
        stale = ledger.names()
        plan = ledger.plan()
        if plan and ledger.is_closed(plan):
            ledger.clear(plan)
            plan = None
        if plan is None:
            ledger.remove(stale)
            export.journal.load()
            if export.urls and not export.journal.is_resumed and self._is_all_there():
                return None
            if there and not export.journal.is_resumed:
                raise taken(there[0])
            export.settle()
            offered = Plan(export.shared_identity, self._part.total, export.settled)
            plan = ledger.offer(offered)
            if plan == offered and export.urls and not export.journal.is_resumed and self._is_all_there():
                # Other runs have done the whole export since the first look.
                ledger.clear(plan)
                return None
        if plan:
            ledger.check(plan, export.shared_identity, self._part)
            export.settled = plan.settled
        return plan

    def _confirm(self, plan: Plan | None) -> ExportReport:
        """The report of a share that finds the export finished, once it has seen that it is the same one."""
        export = self._export
        if plan is None:
            export.settle()
        compared = export.compare(self._own or export.numbers[:1])
        done = {number: compared[number] for number in self._own}
        if self._ledger.plan() is None:
            # The run that finished it may have been killed before this step.
            self._remove_leftovers()
        return export.series.report(done, resumed=len(done), committed=False)

    def _work(self, plan: Plan) -> ExportReport:
        export = self._export
        ledger = self._ledger
        journal = Journal(self._targets, ledger.journal_url(plan, self._part.number), export.identity)
        self._targets.look_again()
        journal.load()
        export.recognise(journal, self._own)
        resumed = len(journal.done)
        try:
            export.write(journal, self._own)
        except _LASTING:
            # The call must change, so a plan that nothing has come of would only be in its way.
            self._targets.look_again()
            if not ledger.names() and not any(map(self._targets.exists, export.urls)):
                ledger.clear(plan)
            raise
        journal.save(ledger.mark_url(plan, self._part.number))
        done = {number: journal.done[number] for number in self._own}
        missing = ledger.unmarked(plan)
        if not missing:
            whole, missing = self._gather(plan)
            if not missing and self._finish(plan, whole):
                return export.series.report(whole, resumed=resumed)
        if ledger.plan() != plan:
            ledger.clear(plan)
            missing = [] if self._is_finished() else list(range(plan.parts))
        return export.series.report(done, resumed=resumed, committed=False, parts_to_come=missing)

    def _is_finished(self) -> bool:
        """Whether a plan that is gone was finished, and not given up."""
        self._targets.look_again()
        return all(map(self._targets.exists, self._export.urls))

    def _gather(self, plan: Plan) -> tuple[dict[int, Written], list[int]]:
        """The shards of all the marks, and the shares whose shards have been lost or changed since."""
        done: dict[int, Written] = {}
        lost = []
        self._targets.look_again()
        for number, share in enumerate(self._shares):
            mark = Journal(self._targets, self._ledger.mark_url(plan, number), self._export.identity)
            mark.load(trusts_unstamped=True)
            if not mark.is_resumed:
                lost.append(number)
                continue
            try:
                # A second run of the share may have written the same bytes again.
                own = mark.done | self._export.compare([shard for shard in share if shard not in mark.done])
                done |= sorted(own.items())
            except DatasetExistsError:
                lost.append(number)
        return done, lost

    def _finish(self, plan: Plan, done: dict[int, Written]) -> bool:
        self._export.series.write_sidecars(done)
        self._export.journal.remove()
        if not self._ledger.close(plan):
            return False
        self._remove_leftovers()
        return True

    def _remove_leftovers(self) -> None:
        self._targets.look_again()
        self._targets.remove_leftovers([self._ledger.plan_url, self._export.journal.url, *self._export.urls])
