"""The chunk size and the compression that a writer gives new columns."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from chunkstore.errors import UsageError
from chunkstore.format.limits import MAX_CHUNK_SIZE
from chunkstore.format.manifest import KEY_FIELD, Manifest
from chunkstore.format.segment import Compression

CompressionOption = str | Mapping[str, str | None] | None


@dataclass(frozen=True)
class Layout:
    """What the caller asked for wins; then what the field has; then the dataset's default."""

    chunk_size: int | None = None
    compression: Any = None
    default_chunk_size: int = KEY_FIELD.chunk_size
    default_compression: Compression = None
    existing: tuple[tuple[str, int, Compression], ...] = ()

    @classmethod
    def of(cls, chunk_size: int | None, compression: CompressionOption) -> Layout:
        if chunk_size is not None and (
            isinstance(chunk_size, bool)
            or not isinstance(chunk_size, Integral)
            or not 0 < chunk_size <= MAX_CHUNK_SIZE
        ):
            raise UsageError(
                f"chunk_size must be a number of bytes from 1 to {MAX_CHUNK_SIZE:,}, not {chunk_size!r}."
            )
        methods = compression.values() if isinstance(compression, Mapping) else [compression]
        if any(method not in ("zstd", None) for method in methods):
            raise UsageError(
                f"compression must be 'zstd' for every field, or a dict such as {{'json': 'zstd'}}; "
                f"not {compression!r}."
            )
        return cls(
            chunk_size and int(chunk_size),
            dict(compression) if isinstance(compression, Mapping) else compression,
        )

    def for_dataset(self, manifest: Manifest | None) -> Layout:
        if manifest is None:
            method: Compression = "zstd" if self.compression == "zstd" else None
            return replace(
                self, default_chunk_size=self.chunk_size or KEY_FIELD.chunk_size, default_compression=method
            )
        usual = manifest.chunk_size, manifest.compression
        existing = tuple(
            (f.name, f.chunk_size, f.compression)
            for f in manifest.schema
            if (f.chunk_size, f.compression) != usual
        )
        return replace(
            self,
            default_chunk_size=manifest.chunk_size,
            default_compression=manifest.compression,
            existing=existing,
        )

    def settings(self, name: str) -> tuple[int, Compression]:
        default = name, self.default_chunk_size, self.default_compression
        _, chunk_size, compression = next((entry for entry in self.existing if entry[0] == name), default)
        if isinstance(self.compression, dict):
            return self.chunk_size or chunk_size, self.compression.get(name, compression)
        return self.chunk_size or chunk_size, self.compression or compression

    def warn_of_unused(self, fields: Collection[str]) -> None:
        if isinstance(self.compression, dict) and (
            unused := [name for name in self.compression if name not in fields]
        ):
            warnings.warn(
                f"compression= names {unused[0]!r}, but the dataset has no such field.", stacklevel=4
            )
