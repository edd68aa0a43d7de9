"""Finds the modules that Cython has built. Each has a plain twin, which is used where it is missing."""

from __future__ import annotations

import os
import zlib
from importlib import import_module
from pathlib import Path
from types import ModuleType

COMPILED = "compiled"


def load(name: str) -> tuple[ModuleType | None, str]:
    """The module and `COMPILED`; or `None`, and why it is not used."""
    if os.environ.get("CHUNKSTORE_PURE_PYTHON") == "1":
        return None, "not compiled, since CHUNKSTORE_PURE_PYTHON is set"
    try:
        module = import_module(name)
    except ImportError:
        return None, "not compiled; install chunkstore again where there is a C compiler"
    # A frozen program has no sources, and so none that could change.
    for path, digest in module.SOURCES.items() if os.path.exists(__file__) else ():
        source = Path(__file__).parent / path
        if not source.exists() or zlib.crc32(source.read_bytes()) != digest:
            return None, f"not compiled, since {path} has changed; run tools/compile"
    return module, COMPILED
