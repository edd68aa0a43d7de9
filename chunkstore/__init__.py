"""Random access, checksums and versions for WebDataset samples, on any storage."""

from chunkstore.dataset.collection import GcReport, gc
from chunkstore.dataset.compaction import CompactReport, compact
from chunkstore.dataset.dataset import Dataset
from chunkstore.dataset.fields import FieldInfo, FieldReader, Location
from chunkstore.dataset.opening import VersionInfo, delete_view, history, open, saved_views, splits
from chunkstore.dataset.verification import VerifyReport, verify
from chunkstore.dataset.writer import Writer
from chunkstore.dataset.writing import create, edit, read_array, revert, write_array
from chunkstore.errors import (
    AmbiguousKeyError,
    ChunkstoreError,
    ConflictError,
    CorruptionError,
    DatasetExistsError,
    DatasetNotFoundError,
    DecodeError,
    SchemaError,
    ShardError,
    StorageError,
    UnknownKeyError,
    UnsupportedFormatError,
    UsageError,
)
from chunkstore.loading.loader import Loader
from chunkstore.loading.mixes import Mix, mix
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.memory import MemoryStorage

__version__ = "0.1.0"
