"""Other names for what is in `storage.base` and `storage.resolve`."""

from chunkstore.storage.base import Files, Reader, Sink
from chunkstore.storage.resolve import files_at

__all__ = ["Files", "Reader", "Sink", "files_at"]
