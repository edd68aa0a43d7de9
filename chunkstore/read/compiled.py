"""Chooses between the local reader's two forms: `local.py`, and `_local`, which Cython makes of it."""

from __future__ import annotations

import os
import zlib
from importlib import import_module
from pathlib import Path
from types import ModuleType

from chunkstore.read import local

COMPILED = "compiled"


def _choose() -> tuple[ModuleType, str]:
    if os.environ.get("CHUNKSTORE_PURE_PYTHON") == "1":
        return local, "not compiled, since CHUNKSTORE_PURE_PYTHON is set"
    try:
        module = import_module("chunkstore.read._local")
    except ImportError:
        return local, "not compiled; install chunkstore again where there is a C compiler"
    for name, digest in module.SOURCES.items():
        source = Path(__file__).with_name(name)
        if source.exists() and zlib.crc32(source.read_bytes()) != digest:
            return local, f"not compiled, since {name} has changed; run tools/compile"
    return module, COMPILED


_module, FORM = _choose()
LocalReader: type[local.LocalReader] = _module.LocalReader
