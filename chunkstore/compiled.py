"""Finds the modules that Cython has built. Each has a plain twin, which is used where it is missing."""

from __future__ import annotations

import os
import zlib
from functools import cache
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
    for path, digest in module.SOURCES.items():
        if _has_changed(Path(__file__).parent / path, digest):
            return None, f"not compiled, since {path} has changed; run tools/compile"
    return module, COMPILED


@cache
def _has_changed(source: Path, digest: int) -> bool:
    """Every module of a build lists the same sources, which need be read only once."""
    if source.exists():
        return zlib.crc32(source.read_bytes()) != digest
    # A frozen program has no sources at all, and a slimmed install has only Python's.
    return source.suffix == ".py" and Path(__file__).with_suffix(".py").exists()
