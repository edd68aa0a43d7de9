"""Closes a writer that its program never closes, so that the last shard is not lost."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Ending:
    """The two ways in which one writer can end. Neither may refer to the writer."""

    close: Callable[[], None]
    discard: Callable[[], None]
    process: int = field(default_factory=os.getpid)


_open: list[_Ending] = []
_has_failed = False


def close_when_abandoned(writer: object, close: Callable[[], None], discard: Callable[[], None]) -> None:
    """Call `close` once nothing refers to the writer, or at exit; after an uncaught error, `discard`.

    A forked child does neither, since the unfinished shard is its parent's.
    """
    ending = _Ending(close, discard)
    _open.append(ending)
    weakref.finalize(writer, _end_unreferenced, ending).atexit = False
    # Registered last, it runs before the handlers that close the stores' connections.
    atexit.unregister(_end_all)
    atexit.register(_end_all)


def _end_unreferenced(ending: _Ending) -> None:
    # The cycle collector may run in a thread that the upload would have to wait for.
    if not threading.current_thread().name.startswith(("chunkstore", "fsspec")):
        _end(ending)


def _end(ending: _Ending, has_crashed: bool = False) -> None:
    global _has_failed
    if ending.process != os.getpid() or ending not in _open:
        return
    _open.remove(ending)
    try:
        if has_crashed:
            ending.discard()
        else:
            ending.close()
    except Exception:
        print("A ShardWriter was never closed, and closing it now failed:", file=sys.stderr)
        traceback.print_exc()
        _has_failed = True


def _end_all() -> None:
    # At a prompt, the last error is only an earlier statement's.
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for ending in list(_open):
        _end(ending, has_crashed)
    if _has_failed:
        # An exception from here would leave the exit status at 0.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
