"""Takes apart and puts together the locations of files: URLs at `/`, and local paths as the system does."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from chunkstore.storage.urls import scheme_of

_system_paths: Any = os.path
_SYSTEM_NAMES = {
    "__macosx", "thumbs.db", "ehthumbs.db", "ehthumbs_vista.db", "desktop.ini", "$recycle.bin",
    "system volume information", "@eadir",
}  # fmt: skip
_SYSTEM_STREAMS = (":zone.identifier", ":encryptable")
"""Windows keeps these inside a file. A copy to another file system makes files of them."""


def join(folder: str, *names: str) -> str:
    """`names` may hold `/` on any system."""
    separator = "/" if scheme_of(folder) else _system_paths.sep
    rest = "/".join(names).replace("/", separator)
    if folder.endswith(("/", separator)):
        return folder + rest
    return folder + separator + rest


def split(location: str) -> tuple[str, str]:
    """The folder, and the name in it."""
    if scheme_of(location):
        folder, _, name = location.rpartition("/")
        return folder, name
    return _system_paths.split(location)


def folder_of(location: str) -> str:
    return split(location)[0]


def name_of(location: str) -> str:
    return split(location)[1]


def with_slashes(location: str) -> str:
    """The same place, with `/` between its parts."""
    if scheme_of(location):
        return location
    return location.replace(_system_paths.sep, "/")


def shared_length(sequences: Sequence[Sequence[str]]) -> int:
    """How many characters, or parts, all of these have in common at their start."""
    length = 0
    for items in zip(*sequences, strict=False):
        if len(set(items)) > 1:
            break
        length += 1
    return length


def shared_folder(addresses: Sequence[str]) -> str:
    """The deepest folder that holds them all, with its final slash. Their separator is `/`."""
    shared = addresses[0][: shared_length(addresses)]
    return shared.rpartition("/")[0] + "/"


def is_relative(location: str) -> bool:
    if scheme_of(location) or location.startswith(("~", "file:/")):
        return False
    return not (posixpath.isabs(location) or _system_paths.isabs(location))


def is_system_name(name: str) -> bool:
    """Whether a file manager, and not the user, makes the file or folder of this name."""
    lower = name.lower()
    return lower in _SYSTEM_NAMES or lower.endswith(_SYSTEM_STREAMS)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or is_system_name(name)


def natural(name: str) -> list[Any]:
    """A key that sorts 2 before 10."""
    parts: list[Any] = re.split("([0-9]+)", name)
    for at in range(1, len(parts), 2):
        # Digits are compared as text, since `int` refuses very long numbers.
        digits = parts[at].lstrip("0")
        parts[at] = (len(digits), digits)
    return [parts, name]
