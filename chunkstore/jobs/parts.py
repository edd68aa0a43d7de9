"""Shares of a job, for processes that know of each other only through the store, as in a job array."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from chunkstore.checks import whole_number
from chunkstore.codecs.values import pack_plain
from chunkstore.commit.change import Change
from chunkstore.errors import UsageError
from chunkstore.format.records import Count, Damage, Record, decode, seal, unseal
from chunkstore.jobs.job import Job
from chunkstore.jobs.receipts import fingerprint_of

_MOST_PARTS = 1_000_000


class Part(NamedTuple):
    """A caller's `part=(i, n)`, checked: share `number` of `total`, from 0."""

    number: int
    total: int

    @classmethod
    def of(cls, given: object) -> Part | None:
        if given is None:
            return None
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise UsageError(f"part must be (i, n), for share i of n, from 0; not {given!r:.60}.")
        number = whole_number("The i of part=(i, n)", given[0])
        total = whole_number("The n of part=(i, n)", given[1], 1)
        if number >= total:
            raise UsageError(f"There is no share {number} of {total}: they count from 0 to {total - 1}.")
        if total > _MOST_PARTS:
            raise UsageError(f"A job has at most {_MOST_PARTS:,} shares, not {total:,}.")
        return cls(number, total)

    def shares(self, weights: Sequence[int]) -> list[range]:
        """The consecutive items of every share, which weigh about the same."""
        weights = [max(weight, 1) for weight in weights]
        ends = list(accumulate(weights))
        twice_middles = [2 * end - weight for end, weight in zip(ends, weights, strict=True)]
        twice_all = 2 * sum(weights)
        cuts = [bisect_left(twice_middles, twice_all * cut // self.total) for cut in range(self.total + 1)]
        return list(map(range, cuts, cuts[1:]))


class _Plan(Record, frozen=True):
    fingerprint: bytes
    total: Count


def _new_attrs(change: Change) -> dict[str, bytes]:
    """Those that the job sets. Other writers may change the rest between its shares."""
    old = {key: pack_plain(value) for key, value in change.old_attrs.items()}
    new = {key: pack_plain(change.attrs[key]) for key in sorted(change.attrs)}
    return {key: value for key, value in new.items() if value != old.get(key)}


class Share:
    """One process's share of a job.

    The first share stores the plan, which the others must agree with. Each leaves a mark when its units have
    their receipts. Whoever then finds all the marks gathers the receipts, and may commit.
    """

    def __init__(self, job: Job, part: Part) -> None:
        self._job = job
        self._part = part
        self._storage = job.destination.storage
        self._shares = part.shares([unit.weight for unit in job.units])
        units = [(unit.name, unit.weight) for unit in job.units]
        options = job.folder.prefix, job.change.duplicates, _new_attrs(job.change)
        self._plan = _Plan(fingerprint_of((options, units)), part.total)
        # A plan that outlives its commit must not stand in the way of the next job.
        base = job.destination.base
        self._plan_name = f"imports/0/{base.jobs[-1].version if base and base.jobs else 0:x}"
        self._marks = f"imports/{fingerprint_of(self._plan).hex()}/"

    def claim(self) -> None:
        """Agree on the plan with the other shares, and narrow the job to this one's units."""
        self._job.own = self._shares[self._part.number]
        if not all(self._job.units[index].fingerprint() for index in self._job.own):
            raise UsageError(
                "part= needs sources that can be told to be unchanged, which a pipe or a server that gives "
                "no ETag or date cannot. Leave it out, or save the sources as files."
            )
        try:
            self._storage.create(self._plan_name, seal(self._plan))
        except FileExistsError:
            with suppress(FileNotFoundError, Damage):
                stored = unseal(self._storage.read(self._plan_name), self._plan_name)
                self._check(decode(stored, _Plan, self._plan_name))

    def _check(self, other: _Plan) -> None:
        if other == self._plan:
            return
        difference = "other sources or options"
        if other.total != self._plan.total:
            difference = f"{other.total:,} shares, not {self._plan.total:,}"
        raise UsageError(
            f"The shares that have begun at {self._storage} have {difference}. Give every share the same "
            f"call. To give that job up, remove {self._storage}/{self._plan_name}."
        )

    def hand_in(self) -> list[int]:
        """Mark this share as done, and return those that have no mark."""
        self._storage.put(self._mark_of(self._part.number), b"done")
        marked = {info.name for info in self._storage.list(self._marks)}
        return [number for number in range(self._part.total) if self._mark_of(number) not in marked]

    def gather(self) -> list[int]:
        """Take the other shares' receipts, and return the shares that have lost some."""
        job = self._job
        own = job.own
        job.own = range(len(job.units))
        job.take_receipts([range(own.start), range(own.stop, len(job.units))])
        job.transaction.borrow([*map(self._mark_of, range(self._part.total)), self._plan_name])
        missing = {index for gap in job.gaps() for index in gap}
        return [number for number, share in enumerate(self._shares) if not missing.isdisjoint(share)]

    def _mark_of(self, number: int) -> str:
        return f"{self._marks}{number:x}"
