"""Results as text: a few lines for each row during a run, the scorecard, and the manual's tables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.results import OURS, RATE, Results, Row

END = "<!-- end of benchmark tables -->"
RIVALS = (*(name for name in peers.MODULES if name != OURS), "np.memmap", "duckdb")
"""How the names of contenders begin that a user could choose, as a floor is not."""
CLEAR_LEAD = 1.05

SECTIONS = {
    "cold": r"local/cold-",
    "first pass": r"local/.*: .*first pass",
    "later passes": r"local/.*: (.*second pass|open for)",
    "segments": r"scale/(small-segments|descriptors)",
    "transfers": r"local/(import|export|memory)/",
}
"""A row goes in the first section that matches `case: work`, or else in one that is named for its suite."""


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
    """Every row that has a target, with its verdict."""
    rows = [row for outcome in results.cases.values() for row in outcome.rows if row.must is not None]
    return f"{_conditions(results)}\n\n{_targets(rows)}"


def write_page(results: Results, path: Path) -> None:
    """Replace the tables of each section that has results. One that the page lacks is added at its end."""
    page = path.read_text() if path.exists() else ""
    for section, text in _sections(results).items():
        start = start_marker(section)
        if start not in page:
            page += f"\n## {section.capitalize()}\n\n{start}\n{END}\n"
        before, _, rest = page.partition(start)
        page = f"{before}{start}\n\n{text}\n\n{END}{rest.partition(END)[2]}"
    path.write_text(page)


def _sections(results: Results) -> dict[str, str]:
    grouped: dict[str, list[Row]] = defaultdict(list)
    for name, outcome in results.cases.items():
        for row in outcome.rows:
            grouped[_section_of(name, row)].append(row)
    sections = {section: _tables(rows) for section, rows in grouped.items()}
    sections["peers win"] = _losses([row for rows in grouped.values() for row in rows])
    sections["conditions"] = _conditions(results)
    return sections


def _section_of(case: str, row: Row) -> str:
    for section, pattern in SECTIONS.items():
        if re.match(pattern, f"{case}: {row.work}"):
            return section
    return case.partition("/")[0]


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


def _tables(rows: list[Row]) -> str:
    """The figures, and then every contender's own measurements."""
    figures = []
    compared: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        if _has_rivals(row):
            compared[row.measure_unit].setdefault(row.work, row)
        if not _has_rivals(row) or row.unit != row.measure_unit:
            figures.append((row.work, f"{number(row.figure)} {row.unit}", spread(row)))
    parts = [_table(("Work", "Median", "Range"), figures)] if figures else []
    parts += [_comparison(unit, list(by_work.values())) for unit, by_work in compared.items()]
    return "\n\n".join(parts)


def _has_rivals(row: Row) -> bool:
    return len(row.measures) > 1 and OURS in row.measures


def _losses(rows: list[Row]) -> str:
    """The rows in which a peer is clearly ahead."""
    cells = []
    for row in filter(_has_rivals, rows):
        medians = {name: median(values) for name, values in row.measures.items()}
        rivals = [name for name in medians if name.startswith(RIVALS)]
        if not rivals:
            continue
        if row.measure_unit.endswith("/s"):
            best = max(rivals, key=medians.__getitem__)
            is_ahead = medians[best] > CLEAR_LEAD * medians[OURS]
        else:
            best = min(rivals, key=medians.__getitem__)
            is_ahead = CLEAR_LEAD * medians[best] < medians[OURS]
        if is_ahead:
            cells.append(
                (row.work, row.measure_unit, number(medians[OURS]), f"{best}: {number(medians[best])}")
            )
    if not cells:
        return "No peer was clearly ahead in any row."
    return _table(("Work", "Unit", OURS, "The best peer"), dict.fromkeys(cells))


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
