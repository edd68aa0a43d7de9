"""The chunk size and the compression that a writer gives new columns."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.format.limits import MAX_CHUNK_SIZE
from chunkstore.format.manifest import KEY_FIELD, Field, Manifest
from chunkstore.format.segment import Compression

CompressionOption = str | Mapping[str, str | None] | None


class Settings(NamedTuple):
    chunk_size: int
    compression: Compression


@dataclass(frozen=True)
class Layout:
    """What the caller asked for wins; then what the field has; then the dataset's default."""

    chunk_size: int | None = None
    compression: Any = None
    default: Settings = Settings(KEY_FIELD.chunk_size, None)  # noqa: RUF009
    unusual: Mapping[str, Settings] = field(default_factory=dict)
    """The stored fields whose settings are not the default."""

    @classmethod
    def of(cls, chunk_size: int | None, compression: CompressionOption) -> Layout:
        """From a caller's options, which it checks."""
        if chunk_size is not None:
            chunk_size = whole_number("chunk_size", chunk_size, 1)
            if chunk_size > MAX_CHUNK_SIZE:
                raise UsageError(f"chunk_size must be at most {MAX_CHUNK_SIZE:,} bytes, not {chunk_size:,}.")
        methods = [compression]
        if isinstance(compression, Mapping):
            compression = dict(compression)
            methods = list(compression.values())
        if any(method not in ("zstd", None) for method in methods):
            raise UsageError(
                f"compression must be 'zstd' for every field, or a dict such as {{'json': 'zstd'}}; "
                f"not {compression!r}."
            )
        return cls(chunk_size, compression)

    def for_dataset(self, manifest: Manifest | None) -> Layout:
        """The same options, over a dataset's own settings, or for a new one."""
        if manifest is None:
            method: Compression = "zstd" if self.compression == "zstd" else None
            return replace(self, default=Settings(self.chunk_size or KEY_FIELD.chunk_size, method))
        default = Settings(manifest.chunk_size, manifest.compression)
        stored = {one.name: Settings(one.chunk_size, one.compression) for one in manifest.schema}
        unusual = {name: settings for name, settings in stored.items() if settings != default}
        return replace(self, default=default, unusual=unusual)

    def settings(self, name: str, stored: Field | None = None) -> Settings:
        """`stored` is the field, where it may have had another name."""
        chunk_size, compression = self.unusual.get(name, self.default)
        if stored:
            chunk_size = stored.chunk_size
            compression = stored.compression
        if isinstance(self.compression, dict):
            compression = self.compression.get(name, compression)
        elif self.compression:
            compression = self.compression
        return Settings(self.chunk_size or chunk_size, compression)

    def warn_of_unused(self, fields: Collection[str]) -> None:
        if not isinstance(self.compression, dict):
            return
        unused = [name for name in self.compression if name not in fields]
        if unused:
            message = f"compression= names {unused[0]!r}, but the dataset has no such field."
            warnings.warn(message, stacklevel=4)
