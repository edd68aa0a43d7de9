"""Random access, checksums and versions for WebDataset samples, on any storage."""

from chunkstore.api.arrays import read_array, write_array
from chunkstore.api.changing import create, edit, revert
from chunkstore.api.comparing import Diff, diff
from chunkstore.api.dataset import Dataset
from chunkstore.api.fields import FieldInfo, FieldReader, Location
from chunkstore.api.opening import VersionInfo, delete_view, history, open, saved_views, splits
from chunkstore.api.writer import JoinReport, Writer
from chunkstore.codecs.crops import CenterCrop, RandomCrop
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
from chunkstore.ingest.driver import ImportReport
from chunkstore.ingest.folders import import_folder
from chunkstore.ingest.tables import import_tables
from chunkstore.ingest.tars import import_tars
from chunkstore.loader import Loader
from chunkstore.loading.mix_loading import load_mix
from chunkstore.loading.mixes import Mix, mix
from chunkstore.loading.packing import pack
from chunkstore.repair.mending import RepairReport, repair
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.memory import MemoryStorage
from chunkstore.transfer.copying import copy
from chunkstore.transfer.deriving import DeriveReport, derive
from chunkstore.transfer.exporting.export import export_tables, export_tars
from chunkstore.transfer.exporting.feed import ShardWriter
from chunkstore.transfer.exporting.series import ExportReport
from chunkstore.transfer.mapping import MapReport, map
from chunkstore.transfer.restore import RestoreReport, restore_tars
from chunkstore.upkeep.compact import CompactReport, compact
from chunkstore.upkeep.gc import GcReport, gc
from chunkstore.upkeep.verify import VerifyReport, verify

__version__ = "0.2.0"

__all__ = [
    "AmbiguousKeyError",
    "CenterCrop",
    "ChunkstoreError",
    "CompactReport",
    "ConflictError",
    "CorruptionError",
    "Dataset",
    "DatasetExistsError",
    "DatasetNotFoundError",
    "DecodeError",
    "DeriveReport",
    "Diff",
    "ExportReport",
    "FieldInfo",
    "FieldReader",
    "GcReport",
    "ImportReport",
    "JoinReport",
    "Loader",
    "Location",
    "MapReport",
    "MemoryStorage",
    "Mix",
    "ObjectInfo",
    "RandomCrop",
    "RepairReport",
    "RestoreReport",
    "SchemaError",
    "ShardError",
    "ShardWriter",
    "Storage",
    "StorageError",
    "UnknownKeyError",
    "UnsupportedFormatError",
    "UsageError",
    "VerifyReport",
    "VersionInfo",
    "Writer",
    "compact",
    "copy",
    "create",
    "delete_view",
    "derive",
    "diff",
    "edit",
    "export_tables",
    "export_tars",
    "gc",
    "history",
    "import_folder",
    "import_tables",
    "import_tars",
    "load_mix",
    "map",
    "mix",
    "open",
    "pack",
    "read_array",
    "repair",
    "restore_tars",
    "revert",
    "saved_views",
    "splits",
    "verify",
    "write_array",
]
