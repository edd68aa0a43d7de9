"""Results go to standard output, remarks to standard error, and control characters to neither."""

import dataclasses
import json
import os
import sys
import time
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from chunkstore.display.text import plain, printable
from chunkstore.progress import size_text


class OutputClosed(Exception):
    """Whoever was reading standard output has seen enough."""


@contextmanager
def writing() -> Iterator[None]:
    """Names standard output as the cause of an `OSError` in the block."""
    try:
        yield
    except OSError as error:
        # Python flushes once more at exit, which would fail again, aloud.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise OutputClosed from None
        raise OSError(error.errno, error.strerror, "standard output") from None


def write(data: bytes) -> None:
    with writing():
        rest = memoryview(data)
        # Unbuffered output (python -u) may take only a part.
        while rest:
            rest = rest[sys.stdout.buffer.write(rest) :]
        if sys.stdout.isatty():
            sys.stdout.buffer.flush()


def flush() -> None:
    with writing():
        sys.stdout.buffer.flush()


def _write_text(text: str) -> None:
    write(text.encode(sys.stdout.encoding, "backslashreplace"))


def say(*lines: str) -> None:
    _write_text("".join([printable(line) + "\n" for line in lines]))


def say_heading(line: str) -> None:
    text = printable(line)
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        text = typer.style(text, bold=True)
    _write_text(text + "\n")


def tell(message: str) -> None:
    print(printable(message, keep="\n"), file=sys.stderr, flush=True)


def say_json(result: Any) -> None:
    """A report or a plain value, as one JSON document in ASCII."""
    _write_text(json.dumps(plain(_without_dataclasses(result)), indent=2) + "\n")


def _without_dataclasses(result: Any) -> Any:
    if dataclasses.is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, dict):
        return {name: _without_dataclasses(value) for name, value in result.items()}
    if isinstance(result, list | tuple):
        return [_without_dataclasses(item) for item in result]
    return result


def say_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    *,
    numeric: Collection[str] = (),
    heading: bool = True,
) -> None:
    """Aligned columns, never cut or wrapped, so that `grep` and `awk` see what a person sees."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        padded = []
        for name, cell, width in zip(header, row, widths, strict=True):
            gap = " " * (width - _width(cell))
            padded.append(gap + cell if name in numeric else cell + gap)
        return "  ".join(padded).rstrip()

    if heading:
        say_heading(line(cells[0]))
    say(*map(line, cells[1:]))


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def pace(nbytes: int, started: float) -> str:
    return f"{size_text(nbytes)} in {time.monotonic() - started:,.1f} s"
