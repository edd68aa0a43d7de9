"""Mends a damaged dataset: from itself, from a copy of its files, or from the tars that it imported.

`chunkstore.repair` is also the function, so reach these modules with `from chunkstore.repair import`.
"""
