"""Results as text: Markdown tables for the docs, and a few lines for each row during a run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.results import OURS, RATE, Results, Row

START, END = "<!-- benchmark tables -->", "<!-- end of benchmark tables -->"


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


def tables(results: Results) -> str:
    rows = [row for outcome in results.cases.values() for row in outcome.rows]
    parts = ["\n".join(f"- {name}: {text}" for name, text in results.machine.items())]
    for name, outcome in results.cases.items():
        if outcome.error:
            parts.append(f"**`{name}` failed:** {outcome.error}")
    if scales := sorted({outcome.scale for outcome in results.cases.values()} - {1}):
        parts.append(f"**Not at full size:** some cases ran at scale {', '.join(map(number, scales))}.")
    parts += ["### Targets", _targets([row for row in rows if row.must is not None])]

    compared: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if len(row.measures) > 1 and OURS in row.measures:
            compared[row.measure_unit].append(row)
    shown = {id(row) for group in compared.values() for row in group}
    if others := [row for row in rows if row.must is None and id(row) not in shown]:
        cells = [(row.work, f"{number(row.figure)} {row.unit}", spread(row)) for row in others]
        parts += ["### Other figures", _table(("Work", "Median", "Range"), cells)]
    if compared:
        parts += ["### Beside the peers", "Medians. The best of each row is in bold."]
    for unit, group in compared.items():
        parts.append(_comparison(unit, group))
    return "\n\n".join(parts)


def write_page(results: Results, path: Path) -> None:
    """Replace what lies between the page's two markers. A page without them gains them at its end."""
    page = path.read_text() if path.exists() else ""
    before, _, rest = page.partition(START)
    after = rest.partition(END)[2] if END in rest else rest
    path.write_text(f"{before}{START}\n\n{tables(results)}\n\n{END}{after or chr(10)}")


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
