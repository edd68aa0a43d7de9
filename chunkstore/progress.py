"""How jobs tell amounts: as text, and as progress bars with the rate and the time left."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, Task


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_of(errors: Sequence[str]) -> str:
    """The warning for what `on_error` has left out."""
    more = f" The report's errors list {len(errors) - 1:,} more." if len(errors) > 1 else ""
    return errors[0] + more


def size_text(nbytes: float) -> str:
    if nbytes < 1000:
        return f"{nbytes:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):
        nbytes /= 1000
        if nbytes < 999.95:
            return f"{nbytes:.1f} {unit}"
    return f"{nbytes / 1000:,.1f} PB"


@contextmanager
def track(
    label: str, total: int | None, enabled: bool | None, unit: str = "bytes"
) -> Iterator[Callable[[int], None]]:
    """Show a bar, and give the function that advances it. `None` shows it in a terminal or a notebook."""
    if enabled is None:
        enabled = _is_watched()
    if not enabled:
        yield lambda amount: None
        return
    with _display() as display:
        task = display.add_task(label, total=total, unit=unit)
        yield partial(display.advance, task)
        # A total may be an estimate, and a job that has finished should look it.
        display.update(task, total=display.tasks[0].completed)


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # standard error is None, or closed
        return False


def _display() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn
    from rich.text import Text

    class AmountColumn(ProgressColumn):
        def render(self, task: Task) -> Text:
            return Text(_amount_and_rate(task))

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        AmountColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    # Standard output carries results, so it is left alone.
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=5)


def _amount_and_rate(task: Task) -> str:
    unit = task.fields["unit"]

    def show(amount: float) -> str:
        return size_text(amount) if unit == "bytes" else f"{int(amount):,} {unit}"

    text = show(task.completed)
    if task.total is not None:
        text += f" of {show(max(task.total, task.completed))}"
    rate = task.speed
    if not rate and task.elapsed:
        rate = task.completed / task.elapsed
    return f"{text}, {show(rate)}/s" if rate else text
