"""What a benchmark finds, the arithmetic on it, and the JSON file that keeps it."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Literal

OURS = "chunkstore"
RATE = "samples/s"
MIB = 1 << 20

Measures = dict[str, list[float]]
"""Each contender's measurements, one a round."""


class WrongResult(Exception):
    """A contender gave wrong data, so its speed means nothing."""


def check(condition: bool, what: str) -> None:
    if not condition:
        raise WrongResult(what)


@dataclass(frozen=True)
class Row:
    """One figure, measured once a round, and the absolute measurements behind it.

    `must` and `aim` are bounds on the median: lower ones if higher is better, else upper ones.
    """

    work: str
    unit: str
    figures: list[float]
    better: Literal["higher", "lower"] = "higher"
    must: float | None = None
    aim: float | None = None
    measures: Measures = field(default_factory=dict)
    measure_unit: str = RATE

    @property
    def figure(self) -> float:
        return median(self.figures)

    def reaches(self, bound: float) -> bool:
        return self.figure >= bound if self.better == "higher" else self.figure <= bound

    @property
    def verdict(self) -> Literal["aim met", "must met", "MISSED", ""]:
        if self.must is None:
            return ""
        if not self.reaches(self.must):
            return "MISSED"
        return "aim met" if self.aim is not None and self.reaches(self.aim) else "must met"

    @property
    def leader(self) -> str:
        """The contender with the best median. More is better for a rate, less for any other measure."""
        best = max if self.measure_unit.endswith("/s") else min
        return best(self.measures, key=lambda name: median(self.measures[name]))


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Divide round by round, so that a slow spell of the machine cancels out."""
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def rate_row(
    work: str, rates: Measures, against: Collection[str], must: float | None = None, aim: float | None = None
) -> Row:
    """chunkstore's rate over that of the fastest of `against`."""
    rival = max(against, key=lambda name: median(rates[name]))
    figures = ratios(rates[OURS], rates[rival])
    return Row(work, f"times the rate of {rival}", figures, "higher", must, aim, rates)


def cost_row(
    work: str, unit: str, costs: Measures, must: float | None = None, aim: float | None = None
) -> Row:
    """chunkstore's own measurement of something that should be low, beside the others'."""
    return Row(work, unit, costs[OURS], "lower", must, aim, costs, unit)


def unzip(rounds: Mapping[str, Sequence[Sequence[float]]]) -> list[Measures]:
    """Split rounds that each gave several numbers into one `Measures` for each number."""
    width = len(next(iter(rounds.values()))[0])
    return [
        {name: [each[part] for each in results] for name, results in rounds.items()} for part in range(width)
    ]


def memory_row(work: str, peaks: Sequence[float]) -> Row:
    """The peak memory of a job's largest process, given in bytes."""
    return Row(f"peak memory: {work}", "MiB a process", [peak / MIB for peak in peaks], "lower", 512, 256)


@dataclass
class Outcome:
    """One run of one case. A case that failed keeps the rows that it had finished."""

    rows: list[Row] = field(default_factory=list)
    scale: float = 1.0
    seconds: float = 0.0
    error: str | None = None

    @property
    def failed(self) -> bool:
        """The targets do not hold for a shrunken workload, where fixed costs take over."""
        return bool(self.error) or (self.scale >= 1 and any(row.verdict == "MISSED" for row in self.rows))


@dataclass
class Results:
    machine: dict[str, Any] = field(default_factory=dict)
    cases: dict[str, Outcome] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Results:
        saved = json.loads(path.read_text())
        cases = {
            name: Outcome(**{**case, "rows": [Row(**row) for row in case["rows"]]})
            for name, case in saved["cases"].items()
        }
        return cls(saved["machine"], cases)

    def add(self, later: Results) -> None:
        """Take in the cases of another run, in place of any with the same names."""
        self.machine |= later.machine
        self.cases |= later.cases

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)
