"""Results as text: a few lines for each row during a run, the scorecard, and the manual's tables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.results import OURS, RATE, Results, Row

END = "<!-- end of benchmark tables -->"

HEADLINES = {
    "training": (
        r"`Loader`, 500-pixel .*webdataset",
        r"`RandomCrop` of",
        r"shuffled packed rows",
        r"first packed batch.*: s$",
        r"`whole=True`",
        r"`Loader`, small",
    ),
    "cold": (
        r"cold (`take`|shuffled|`ds\[i\]`).*, (small|images): times the rate of (?!one pread)",
        r"cold shuffled.*, tensors: times the rate of (?!hinted)",
    ),
    "warm": (r"(`ds|`take`|full scan).*, (small|images), first pass:", r"gather .*typed arrays, first pass"),
    "tables": (r"import .* GB of", r"export .* to Parquet", r"`where` on", r"map that"),
    "page": (r"the page.*(a rare|a sort by a JSON|an overview)",),
    "tars": (
        r"import small",
        r"(import|export) images, durable",
        r"index images in place",
        r"S3: (cold open, then .*: (requests|round trips)|client CPU)",
        r"S3 at .*lance",
        r"open and .*, 100,000,000 samples:",
    ),
}
"""The rows in each of the manual's tables, as patterns for the start of `work: unit`."""


def start_marker(section: str) -> str:
    return f"<!-- benchmark tables: {section} -->"


def number(value: float) -> str:
    """Three significant digits, or all the whole ones, and never an exponent."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{float(f'{value:.3g}'):.9f}".rstrip("0").rstrip(".")


def spread(row: Row) -> str:
    low, high = number(min(row.figures)), number(max(row.figures))
    return "" if low == high else f"{low} to {high}"


def bound(row: Row, value: float | None) -> str:
    return "" if value is None else f"{'≥' if row.better == 'higher' else '≤'} {number(value)}"


def progress_lines(row: Row) -> str:
    notes = [spread(row), row.must is not None and f"must {bound(row, row.must)}", row.verdict]
    text = "; ".join([f"  {row.work}: {number(row.figure)} {row.unit}", *filter(None, notes)])
    if row.measures:
        measures = ", ".join(f"{name} {number(median(values))}" for name, values in row.measures.items())
        text += f"\n      {row.measure_unit}: {measures}"
    return text


def scorecard(results: Results) -> str:
    """Every row with its target and verdict, and then every contender's own measurements."""
    rows = _rows(results)
    compared: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in filter(_has_rivals, rows):
        compared[row.measure_unit].setdefault(row.work, row)
    comparisons = [_comparison(unit, list(by_work.values())) for unit, by_work in compared.items()]
    return "\n\n".join([_conditions(results), _targets(rows), *comparisons])


def write_page(results: Results, path: Path) -> None:
    """Replace each of the page's tables that has results."""
    sections = {"conditions": _conditions(results)}
    for section, patterns in HEADLINES.items():
        chosen = [
            row
            for pattern in patterns
            for row in _rows(results)
            if re.match(pattern, f"{row.work}: {row.unit}")
        ]
        if chosen:
            sections[section] = _headlines(chosen)
    page = path.read_text()
    for section, text in sections.items():
        before, start, rest = page.partition(start_marker(section))
        if start:
            page = f"{before}{start}\n{text}\n{END}{rest.partition(END)[2]}"
    path.write_text(page)


def _rows(results: Results) -> list[Row]:
    return [row for outcome in results.cases.values() for row in outcome.rows]


def _conditions(results: Results) -> str:
    parts = ["\n".join(f"- {name}: {text}" for name, text in results.machine.items())]
    for name, outcome in results.cases.items():
        if outcome.error:
            parts.append(f"**`{name}` failed:** {outcome.error}")
    rounds = {len(row.figures) for outcome in results.cases.values() for row in outcome.rows} - {1}
    if rounds:
        counts = " or ".join(map(str, sorted(rounds)))
        parts[0] += f"\n- Rounds: {counts}. A figure with no range was measured once, or never varied"
    scales = sorted({outcome.scale for outcome in results.cases.values()} - {1})
    if scales:
        parts.append(f"**Not at full size:** some cases ran at scale {', '.join(map(number, scales))}.")
    return "\n\n".join(parts)


def _has_rivals(row: Row) -> bool:
    return len(row.measures) > 1 and OURS in row.measures


def _headlines(rows: list[Row]) -> str:
    cells = [(row.work, f"{number(row.figure)} {row.unit}", spread(row)) for row in rows]
    return _table(("Work", "Median", "Range"), cells)


def _targets(rows: list[Row]) -> str:
    cells = [
        (
            row.work,
            f"{number(row.figure)} {row.unit}",
            spread(row),
            bound(row, row.must),
            bound(row, row.aim),
            "**missed**" if row.verdict == "MISSED" else row.verdict,
        )
        for row in rows
    ]
    return _table(("Work", "Median", "Range", "Must", "Aim", "Result"), cells)


def _comparison(unit: str, rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row.measures))
    heading, divisor = ("Thousands of samples a second", 1000) if unit == RATE else (unit, 1)

    def cell(row: Row, name: str) -> str:
        if name not in row.measures:
            return ""
        value = median(row.measures[name])
        text = number(value / divisor)
        return f"**{text}**" if value == median(row.measures[row.leader]) else text

    return _table((heading, *names), [(row.work, *(cell(row, name) for name in names)) for row in rows])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
