"""Calls a function in a fresh process, as a user's script would, and watches its memory."""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
SAMPLE_SECONDS = 0.005
SAMPLES_A_CENSUS = 20


class Probe(NamedTuple):
    value: Any
    seconds: float
    """Of the call alone. Starting Python is left out; starting the call's own workers is not."""
    peak: int
    """The most memory that any one process held, workers included, mapped files aside."""


def own_memory(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def probe(function: Callable[..., Any], *args: Any, watch: bool = True, **kwargs: Any) -> Probe:
    """Call a module-level function. Watching takes some CPU: without it, `peak` is only the final memory."""
    with tempfile.TemporaryDirectory() as folder:
        mailbox = Path(folder, "call")
        mailbox.write_bytes(pickle.dumps((function, args, kwargs)))
        with subprocess.Popen([sys.executable, "-m", "benchmarks.probe", mailbox], cwd=ROOT) as child:
            peak = _watch(child) if watch else 0
        if child.returncode:
            raise RuntimeError(f"{function.__name__} ended with status {child.returncode} in its own process")
        value, seconds, final = pickle.loads(mailbox.read_bytes())
    return Probe(value, seconds, max(peak, final))


def _watch(child: subprocess.Popen[bytes]) -> int:
    # The kernel's own high-water mark counts mapped files, so the rest has to be sampled.
    parent, peak = psutil.Process(child.pid), 0
    while child.poll() is None:
        family = [parent, *parent.children(recursive=True)]
        for _ in range(SAMPLES_A_CENSUS):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, own_memory(process))
            time.sleep(SAMPLE_SECONDS)
    return peak


def _serve(mailbox: Path) -> None:
    function, args, kwargs = pickle.loads(mailbox.read_bytes())
    start = time.perf_counter()
    value = function(*args, **kwargs)
    seconds = time.perf_counter() - start
    mailbox.write_bytes(pickle.dumps((value, seconds, own_memory(psutil.Process()))))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
