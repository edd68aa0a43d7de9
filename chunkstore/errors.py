"""The errors that chunkstore raises. Each takes one message, so all of them pickle."""


class ChunkstoreError(Exception):
    """The base of every chunkstore error. They all pickle.

    Example:
        >>> issubclass(cs.ConflictError, cs.ChunkstoreError)
        True
    """

    def __str__(self) -> str:
        # KeyError would show the message in quotes.
        return Exception.__str__(self)


class DatasetNotFoundError(ChunkstoreError, FileNotFoundError):
    """There is no such dataset, version, split or saved view.

    Example:
        >>> cs.open("photos", version=7)
        Traceback (most recent call last):
        chunkstore.errors.DatasetNotFoundError: ...
    """


class DatasetExistsError(ChunkstoreError, FileExistsError):
    """The destination already holds something that the call would replace.

    Example:
        >>> cs.create("photos")
        Traceback (most recent call last):
        chunkstore.errors.DatasetExistsError: ...
    """


class UnknownKeyError(ChunkstoreError, KeyError):
    """No sample has this id, or no field has this name.

    Example:
        >>> cs.open("photos")["photo77"]
        Traceback (most recent call last):
        chunkstore.errors.UnknownKeyError: ...
    """


class AmbiguousKeyError(ChunkstoreError, KeyError):
    """Several samples have this id.

    Example:
        >>> cs.open("photos").subset([0, 0]).index_of("photo0")
        Traceback (most recent call last):
        chunkstore.errors.AmbiguousKeyError: ...
    """


class SchemaError(ChunkstoreError, ValueError):
    """A value or an id does not fit.

    Example:
        >>> cs.write_array(np.zeros(3), "__key__", "photos")
        Traceback (most recent call last):
        chunkstore.errors.SchemaError: ...
    """


class DecodeError(ChunkstoreError, ValueError):
    """A value was read whole, but is not what its field's extension says.

    Example:
        >>> cs.open("photos").decode(decoders={"txt": int})[0]
        Traceback (most recent call last):
        chunkstore.errors.DecodeError: ...
    """


class UsageError(ChunkstoreError, ValueError):
    """An argument, a mix file or a loader state is wrong.

    Example:
        >>> cs.open("photos").shard(2, 2)
        Traceback (most recent call last):
        chunkstore.errors.UsageError: ...
    """


class ShardError(ChunkstoreError):
    """A tar is missing, damaged or cut short.

    Example:
        >>> cs.import_tars("shards/photos-000007.tar", "more")
        Traceback (most recent call last):
        chunkstore.errors.ShardError: ...
    """


class CorruptionError(ChunkstoreError):
    """Stored bytes are missing or fail their checksum.

    Example:
        >>> import shutil
        >>> shutil.rmtree("photos/segments")
        >>> cs.open("photos")[0]
        Traceback (most recent call last):
        chunkstore.errors.CorruptionError: ...
    """


class UnsupportedFormatError(ChunkstoreError):
    """The dataset uses a format version or a feature that this release does not know.

    Example:
        >>> try:
        ...     ds = cs.open("photos")
        ... except cs.UnsupportedFormatError:
        ...     print("Upgrade chunkstore to read this dataset.")
    """


class ConflictError(ChunkstoreError):
    """Another writer changed the same thing, or what this change was computed from.

    Example:
        >>> with cs.edit("photos") as first, cs.edit("photos") as second:
        ...     first.update("photo0", {"txt": "mine"})
        ...     second.update("photo0", {"txt": "no, mine"})
        Traceback (most recent call last):
        chunkstore.errors.ConflictError: ...
    """


class StorageError(ChunkstoreError):
    """The store refused, or still failed after the retries.

    Example:
        >>> cs.create("shards/photos-000000.tar/inside").close()
        Traceback (most recent call last):
        chunkstore.errors.StorageError: ...
    """
