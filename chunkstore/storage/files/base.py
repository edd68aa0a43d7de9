"""Other names for what is in `storage.base`."""

from chunkstore.storage.base import Files, Reader, Sink, publishing

__all__ = ["Files", "Reader", "Sink", "publishing"]
