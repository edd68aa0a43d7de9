"""How every long job runs its tasks, and how one that makes segments goes on after an interruption."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import groupby
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

import xxhash

from chunkstore.commit.change import Change
from chunkstore.commit.fences import out_of_reach
from chunkstore.commit.transaction import Transaction
from chunkstore.errors import UsageError
from chunkstore.format import names
from chunkstore.format.manifest import Fence, Manifest
from chunkstore.format.records import Damage, Record, decode, seal, unseal
from chunkstore.parallel import Report, ordered_map, run_tasks, worker_count
from chunkstore.progress import track
from chunkstore.read.versions import last_commit
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.write.segment_writer import Draft

Task = TypeVar("Task")
Result = TypeVar("Result")

_CLUSTER_TASKS = 32
"""An executor does not tell its size, so its work is cut into at least this many tasks."""


class Workers:
    """A caller's `workers=`, `executor=` and `progress=`, checked."""

    def __init__(self, workers: int | None, executor: Executor | None, progress: bool | None) -> None:
        self.count = worker_count(workers, executor)
        self.executor = executor
        self.progress = progress

    @property
    def least_tasks(self) -> int:
        """How many tasks it takes to keep them busy."""
        return max(self.count, _CLUSTER_TASKS) if self.executor else self.count

    def check_reach(self, storage: Storage) -> None:
        is_elsewhere = self.executor is not None and not isinstance(self.executor, ThreadPoolExecutor)
        if storage.in_process and is_elsewhere:
            raise UsageError(
                f"{storage} is in this process's memory, where the executor's workers cannot reach it. "
                "Leave out executor=."
            )

    def destination(self, url: Url, options: Options) -> Storage:
        """The store that they are to write to."""
        root = resolve(url, options)
        self.check_reach(root)
        return root

    def run(
        self,
        label: str,
        function: Callable[[Task, Report], Result],
        tasks: Sequence[Task],
        total: int | None,
        unit: str = "bytes",
        processes: bool = False,
    ) -> Generator[tuple[int, Result], None, None]:
        """Each task's index and result, as they finish, under a bar that the tasks' reports advance."""
        with track(label, total, self.progress, unit) as bar:
            results = run_tasks(
                function,
                tasks,
                workers=self.count,
                executor=self.executor,
                processes=processes,
                advance=bar.advance,
            )
            with closing(results):
                yield from results

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
        return ordered_map(self.count, self.executor)(function, tasks)


class Receipt(Record, frozen=True):
    """Durable segments that a task has made of some consecutive *inputs* of its job, such as shards."""

    fingerprints: tuple[bytes, ...]
    """One for each input, which changes when the input does. It is empty where no change could be seen."""
    drafts: tuple[Draft, ...]
    objects: tuple[str, ...]
    notes: bytes
    """The job's own facts about the inputs."""

    @property
    def is_filed(self) -> bool:
        """Whether it is stored, so that a later run can use it."""
        return all(self.fingerprints)


def fingerprint_of(facts: object) -> bytes:
    return xxhash.xxh3_128_digest(ascii(facts).encode())


class ReceiptFolder(NamedTuple):
    """Where the runs of one job, with one set of options, keep their receipts. It travels with the tasks."""

    storage: Storage
    prefix: str

    def name_of(self, first_fingerprint: bytes) -> str:
        return self.prefix + first_fingerprint.hex()

    def file(
        self,
        transaction: Transaction,
        fingerprints: Sequence[bytes],
        drafts: Sequence[Draft],
        notes: bytes = b"",
    ) -> Receipt:
        """End a task's transaction, with a receipt for what it has made."""
        objects = transaction.hand_over()
        receipt = Receipt(tuple(fingerprints), tuple(drafts), tuple(objects), notes)
        if receipt.is_filed:
            self.storage.put(self.name_of(fingerprints[0]), seal(receipt))
        return receipt

    def read(self, name: str) -> Receipt | None:
        with suppress(FileNotFoundError, Damage):
            receipt = decode(unseal(self.storage.read(name), name), Receipt, name)
            if receipt.fingerprints and all(map(names.is_collectable, receipt.objects)):
                return receipt
        return None


class Assembly:
    """Gathers a receipt for each input of a job, from an earlier run or from tasks, and commits them.

    Leaving its block without a commit removes the segments that have no stored receipt, and keeps the others.
    """

    def __init__(self, root: Storage, split: str | None, inputs: int, options: object) -> None:
        """`options` are all that decides, beside the inputs, what the segments hold."""
        self.transaction = Transaction(root, split)
        self.folder = ReceiptFolder(self.transaction.storage, f"imports/{fingerprint_of(options).hex()}/")
        self._inputs = inputs
        self._receipts: dict[int, Receipt] = {}
        """By the index of its first input."""

    def __enter__(self) -> Assembly:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.transaction.abort()

    @property
    def receipts(self) -> list[Receipt]:
        return [self._receipts[first] for first in sorted(self._receipts)]

    @property
    def drafts(self) -> list[Draft]:
        return [draft for receipt in self.receipts for draft in receipt.drafts]

    def resume(self, fingerprint: Callable[[int], bytes]) -> int:
        """Take the receipts whose inputs are unchanged and whose objects are safe, and count those inputs."""
        storage = self.folder.storage
        found = self._find_receipts(fingerprint)
        if not found:
            return 0
        last = last_commit(storage)
        objects = (name for receipt in found.values() for name in receipt.objects)
        fence = last.fence if last else Fence()
        lost = out_of_reach(storage, fence, objects)
        for first, receipt in found.items():
            if lost.isdisjoint(receipt.objects):
                self.add(first, [receipt])
        return sum(len(receipt.fingerprints) for receipt in self.receipts)

    def _find_receipts(self, fingerprint: Callable[[int], bytes]) -> dict[int, Receipt]:
        if not self._inputs:
            return {}
        listed = {info.name for info in self.folder.storage.list(self.folder.prefix)}
        if not listed:
            return {}
        fingerprints = tuple(map(fingerprint, range(self._inputs)))
        found = {}
        first = 0
        while first < len(fingerprints):
            name = self.folder.name_of(fingerprints[first])
            receipt = self.folder.read(name) if name in listed else None
            if receipt and receipt.fingerprints == fingerprints[first : first + len(receipt.fingerprints)]:
                found[first] = receipt
                first += len(receipt.fingerprints)
            else:
                first += 1
        return found

    def unfinished(self) -> list[range]:
        """The stretches of consecutive inputs that have no receipt."""
        done: set[int] = set()
        for first, receipt in self._receipts.items():
            done.update(range(first, first + len(receipt.fingerprints)))
        stretches = (
            list(own) for is_done, own in groupby(range(self._inputs), done.__contains__) if not is_done
        )
        return [range(stretch[0], stretch[-1] + 1) for stretch in stretches]

    def unfinished_inputs(self) -> list[int]:
        return [index for stretch in self.unfinished() for index in stretch]

    def add(self, first: int, receipts: Sequence[Receipt]) -> None:
        """Take the receipts for the inputs from this one on."""
        for receipt in receipts:
            if receipt.is_filed:
                self.transaction.borrow([*receipt.objects, self.folder.name_of(receipt.fingerprints[0])])
            else:
                self.transaction.adopt(receipt.objects)
            self._receipts[first] = receipt
            first += len(receipt.fingerprints)

    def commit(self, change: Change, workers: Workers) -> Manifest:
        """Commit the change, with the segments of all the inputs."""
        assert not self.unfinished()
        change.drafts = self.drafts
        manifest = self.transaction.commit(change, workers.map)
        change.layout.warn_of_unused(manifest.fields)
        return manifest
