"""One chart: the rate of every contender in the main local rows."""

from __future__ import annotations

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import number
from benchmarks.results import OURS, Results, Row

WORKLOADS = ("small", "images")
PANELS = {
    "cold-take": "Cold take of 256",
    "position": "ds[i]",
    "id": "ds[id]",
}
OUR_COLOUR, PEER_COLOUR = "#1f6feb", "#aab2bd"


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    figure.suptitle("Thousands of samples a second (median and range; warm reads are a first pass)")
    panels = [(row, workload) for workload in WORKLOADS for row in PANELS]
    for axes, (row, workload) in zip(figure.subplots(2, 3).flat, panels, strict=True):
        outcome = results.cases.get(f"local/{row}/{workload}")
        rates = [row for row in outcome.rows if row.measure_unit.endswith("/s")] if outcome else []
        if rates:
            _bars(axes, f"{PANELS[row]}, {workload}", rates[0])
        else:
            axes.set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chunkstore"}):
        figure.savefig(path, dpi=110, metadata={"Date": None})


def _bars(axes: Axes, title: str, row: Row) -> None:
    rates = {name: [rate / 1000 for rate in rounds] for name, rounds in row.measures.items()}
    names = sorted(rates, key=lambda name: median(rates[name]))
    for place, name in enumerate(names):
        low, middle, high = min(rates[name]), median(rates[name]), max(rates[name])
        axes.barh(place, middle, color=OUR_COLOUR if name == OURS else PEER_COLOUR)
        axes.plot([low, high], [place, place], color="black", linewidth=0.8)
        axes.annotate(number(middle), (high, place), (3, 0), textcoords="offset points", va="center", size=9)
    axes.set_title(title, loc="left", size=11, weight="bold")
    axes.set_yticks(range(len(names)), names, size=9)
    axes.set_xticks([])
    axes.set_xlim(0, 1.25 * max(map(max, rates.values())))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
