"""The names of stored objects. No text of a user's is ever part of one."""

import os
import re

import xxhash

from chunkstore.format.limits import MAX_VERSION

ID_SIZE = 12
NO_ID = bytes(ID_SIZE)
"""Stands for a commit that is not known, or that there has not been."""
SPLITS = "splits/"
VERSIONS = "versions/"
LATEST = "versions/latest.msgpack"
VIEWS = "views/"

_ID = f"[0-9a-f]{{{2 * ID_SIZE}}}"
BLOB_PATTERN = rf"\A(segments/{_ID}/(index|blobs/[0-9]+)|pages/{_ID})\Z"

_MANIFEST = re.compile(r"versions/([0-9]{10})\.msgpack")
_VIEW = re.compile(r"views/[0-9a-f]{32}")
_SPLIT_FOLDER = re.compile(r"splits/[0-9a-f]{16}/")
_DATA = rf"segments/{_ID}/(index|(blobs|[0-9]+)/[0-9]+)|(pages|keys)/{_ID}"
_SCRATCH = r"imports/[0-9a-f]+/[0-9a-f]+|probes/[0-9a-f]+"
_ANY = rf"{_DATA}|{_SCRATCH}|{_MANIFEST.pattern}|{_VIEW.pattern}|{re.escape(LATEST)}"
_REPLACED = rf"replaced/{_ID}/({_ANY})"
_COLLECTABLE = re.compile(rf"{_DATA}|{_SCRATCH}|{_REPLACED}|({_ANY}|{_REPLACED})\.[0-9a-f]+\.tmp")

COLLECTABLE_FOLDERS = ("imports/", "keys/", "pages/", "probes/", "replaced/", "segments/", VERSIONS, VIEWS)


def new_id() -> bytes:
    return os.urandom(ID_SIZE)


def manifest_name(version: int) -> str:
    """Counts down, so that the newest version lists first."""
    return f"{VERSIONS}{MAX_VERSION - version:010d}.msgpack"


def version_of(name: str) -> int | None:
    """The version whose manifest has this name, if it is a manifest's name."""
    match = _MANIFEST.fullmatch(name)
    return MAX_VERSION - int(match[1]) if match else None


def segment_folder(folder: bytes) -> str:
    return f"segments/{folder.hex()}/"


def index_name(folder: bytes) -> str:
    return f"{segment_folder(folder)}index"


def blob_name(folder: bytes, number: int) -> str:
    return f"{segment_folder(folder)}blobs/{number}"


def chunk_name(folder: bytes, slot: int, number: int) -> str:
    return f"{segment_folder(folder)}{slot}/{number}"


def keys_name(part: bytes) -> str:
    return f"keys/{part.hex()}"


def page_name(page: bytes) -> str:
    return f"pages/{page.hex()}"


def probe_name() -> str:
    return f"probes/{new_id().hex()}"


def replaced_name(name: str) -> str:
    """A new place for what `repair` has found under this name."""
    return f"replaced/{new_id().hex()}/{name}"


def is_data(name: str) -> bool:
    """Whether this is a chunk, an index, a blob, a page or a part of the key index."""
    return re.fullmatch(_DATA, name) is not None


def view_name(view: str) -> str:
    return VIEWS + xxhash.xxh3_128_hexdigest(encode_text(view))


def is_view(name: str) -> bool:
    return _VIEW.fullmatch(name) is not None


def split_folder(split: str) -> str:
    return f"{SPLITS}{xxhash.xxh3_64_hexdigest(encode_text(split))}/"


def split_folder_of(name: str) -> str | None:
    """The folder of the split that an object is in, if it is in one."""
    match = _SPLIT_FOLDER.match(name)
    return match[0] if match else None


def is_collectable(name: str) -> bool:
    """Whether this is an object of chunkstore's own making that may go once no version names it."""
    return _COLLECTABLE.fullmatch(name) is not None


def encode_text(text: str) -> bytes:
    """An id or a name as stored. Bytes of a tar member's name that are not UTF-8 come back unchanged."""
    return text.encode("utf-8", "surrogateescape")


def decode_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
