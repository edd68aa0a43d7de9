"""How a command ends: errors, warnings and signals become short messages and an exit status."""

import functools
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import typer

from chunkstore.cli.output import OutputClosed, flush, tell
from chunkstore.cli.wording import reword
from chunkstore.errors import ChunkstoreError, UsageError

FAILED = 1
WRONG_USAGE = 2
# What a shell reports for a program that SIGPIPE ended.
OUTPUT_CLOSED = 141
_rewording: ContextVar[Callable[[str], str]] = ContextVar("rewording")

RUN_AGAIN = "Run the same command again to finish."


class _Signalled(KeyboardInterrupt):
    """SIGINT or SIGTERM. Either unwinds the work, so that it cleans up as it does for Ctrl-C."""


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    def stop(number: int, frame: FrameType | None) -> None:
        # A second signal does not wait for the clean-up.
        signal.signal(number, signal.SIG_DFL)
        raise _Signalled(number)

    # A signal that the shell has turned off, as it does for a background job, stays off.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is stop:
                signal.signal(number, handler)


@contextmanager
def _showing_warnings(show: Callable[..., None]) -> Iterator[None]:
    """Only how a warning is printed changes, and only in the command's own process. The filters stay."""
    usual = warnings.showwarning
    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


def _explain(error: Exception) -> str:
    if isinstance(error, ChunkstoreError | ImportError):
        return str(error)
    if isinstance(error, OSError):
        if error.filename and error.strerror:
            return f"{error.filename}: {error.strerror}"
        return str(error)
    return (
        f"{type(error).__name__}: {error}\nThis is unexpected. "
        "Set CHUNKSTORE_TRACEBACK=1 to see where it happened."
    )


def tell_notes(notes: Iterable[str]) -> None:
    """A report's notes, in the words of the command that is running."""
    for note in notes:
        tell(f"note: {_rewording.get()(note)}")


def guarded(command: Callable[..., None], commands: Mapping[str, Callable[..., None]]) -> Callable[..., None]:
    """The command, with no way out that shows a traceback. Its messages may name any of `commands`."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
            tell(f"warning: {reword(str(message), commands, options)}")

        _rewording.set(lambda message: reword(message, commands, options))

        try:
            with _stopping_on_signals(), _showing_warnings(show_warning):
                try:
                    command(**options)
                finally:
                    flush()
        except typer.Exit:
            raise
        except OutputClosed:
            raise typer.Exit(OUTPUT_CLOSED) from None
        except KeyboardInterrupt as interrupt:
            raise typer.Exit(_report_stop(interrupt)) from None
        except Exception as error:
            if os.environ.get("CHUNKSTORE_TRACEBACK"):
                raise
            tell(f"error: {reword(_explain(error), commands, options)}")
            raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED) from None

    return run


def _report_stop(interrupt: KeyboardInterrupt) -> int:
    """Returns the status that a shell gives for the signal."""
    # A terminal has just echoed ^C on this line.
    start = "\n" if sys.stderr.isatty() else ""
    tell(start + " ".join(["Stopped.", *getattr(interrupt, "__notes__", ())]))
    number = interrupt.args[0] if isinstance(interrupt, _Signalled) else signal.SIGINT
    return 128 + number


@contextmanager
def when_stopped(advice: str) -> Iterator[None]:
    """Add advice to the message that follows Ctrl-C."""
    try:
        yield
    except KeyboardInterrupt as signalled:
        signalled.add_note(advice)
        raise
