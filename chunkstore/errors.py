"""The errors that chunkstore raises. Each takes one message, so all of them pickle."""


class ChunkstoreError(Exception):
    """The base of every chunkstore error."""

    def __str__(self) -> str:
        # KeyError would show the message in quotes.
        return Exception.__str__(self)


class DatasetNotFoundError(ChunkstoreError, FileNotFoundError):
    """There is no such dataset, version, split or saved view."""


class DatasetExistsError(ChunkstoreError, FileExistsError):
    """The destination already holds something that the call would replace."""


class UnknownKeyError(ChunkstoreError, KeyError):
    """No sample has this id, or no field has this name."""


class AmbiguousKeyError(ChunkstoreError, KeyError):
    """Several samples have this id."""


class SchemaError(ChunkstoreError, ValueError):
    """A value or an id does not fit."""


class DecodeError(ChunkstoreError, ValueError):
    """A value was read whole, but is not what its field's extension says."""


class UsageError(ChunkstoreError, ValueError):
    """An argument, a mix file or a loader state is wrong."""


class ShardError(ChunkstoreError):
    """A tar is missing, damaged or cut short."""


class CorruptionError(ChunkstoreError):
    """Stored bytes are missing or fail their checksum."""


class UnsupportedFormatError(ChunkstoreError):
    """The dataset uses a format version or a feature that this release does not know."""


class ConflictError(ChunkstoreError):
    """Another writer changed the same thing."""


class StorageError(ChunkstoreError):
    """The store refused, or still failed after the retries."""
