"""Chooses between the local reader's two forms: `local.py`, and `_local`, which Cython makes of it."""

from __future__ import annotations

from chunkstore.compiled import COMPILED, load
from chunkstore.read import local

__all__ = ["COMPILED", "FORM", "LocalReader"]

_module, FORM = load("chunkstore.read._local")
LocalReader: type[local.LocalReader] = (_module or local).LocalReader
