"""What the shares of one export know of each other, through hidden files beside the shards."""

from __future__ import annotations

import secrets
from collections.abc import Iterable

import msgspec

from chunkstore.errors import UsageError
from chunkstore.jobs.parts import Part
from chunkstore.transfer.exporting.targets import Targets


class Plan(msgspec.Struct, frozen=True):
    """What the first share has stored for the others.

    Attributes:
        export: A digest of the samples and the options.
        parts: The number of shares.
        settled: What the form of file has settled.
        nonce: In the names of the shares' files, so that those of an earlier plan do not count.
    """

    export: str
    parts: int
    settled: str
    nonce: str = msgspec.field(default_factory=lambda: secrets.token_hex(4))


class Ledger:
    """The plan, and each share's journal and mark. They last from the first share's start to the last's end.

    A share leaves its mark when its shards are whole. Whoever then finds all the marks finishes the export,
    and `close` tells one of them that it was the one.
    """

    def __init__(self, targets: Targets, first: int) -> None:
        self._targets = targets
        self._stem = targets.hidden_name(first)
        self._plan_name = f"{self._stem}.plan"
        self.plan_url = targets.beside(self._plan_name)
        self._storage = targets.folder_storage()

    def plan(self) -> Plan | None:
        try:
            return msgspec.json.decode(self._storage.read(self._plan_name), type=Plan)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            raise UsageError(f"{self._storage}/{self._plan_name} is damaged. Remove it.") from None

    def offer(self, plan: Plan) -> Plan | None:
        """The plan that holds: this one, unless another came first."""
        try:
            self._storage.create(self._plan_name, msgspec.json.encode(plan))
        except FileExistsError:
            return self.plan()
        return plan

    def check(self, plan: Plan, export: str, part: Part) -> None:
        if plan.parts != part.total:
            difference = f"are {plan.parts:,} in all, not {part.total:,}"
        elif plan.export != export:
            difference = "have other samples or options, or another version of the dataset"
        else:
            return
        raise UsageError(
            f"The shares that have begun this export {difference}. Give every share the same call. To give "
            f"that export up, remove {self._storage}/{self._plan_name}."
        )

    def journal_url(self, plan: Plan, number: int) -> str:
        return f"{self.mark_url(plan, number)}.journal"

    def mark_url(self, plan: Plan, number: int) -> str:
        return self._targets.beside(self._name(plan, number))

    def _name(self, plan: Plan, ending: object) -> str:
        return f"{self._stem}-{plan.nonce}-{ending}"

    def names(self) -> set[str]:
        """The shares' files that are there now, of any plan."""
        listing = self._targets.files.children(self._targets.beside(""))
        return {name for name in listing if name.startswith(f"{self._stem}-")}

    def unmarked(self, plan: Plan) -> list[int]:
        names = self.names()
        return [number for number in range(plan.parts) if self._name(plan, number) not in names]

    def is_closed(self, plan: Plan) -> bool:
        """Whether its export is finished, though the process that finished it may not have tidied up."""
        try:
            self._storage.read(self._name(plan, "end"))
        except FileNotFoundError:
            return self.plan() != plan
        return True

    def close(self, plan: Plan) -> bool:
        """Whether this call is the first to end the plan."""
        try:
            self._storage.create(self._name(plan, "end"), b"")
        except FileExistsError:
            return False
        # An earlier "end" is removed only after the plan.
        is_first = self.plan() == plan
        self.clear(plan)
        return is_first

    def clear(self, plan: Plan) -> None:
        if self.plan() == plan:
            self._storage.delete(self._plan_name)
        self.remove(name for name in self.names() if name.startswith(self._name(plan, "")))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._targets.files.remove(self._targets.beside(name))
