"""Rules for object names and URLs."""

from __future__ import annotations

import os
import re
import secrets

from chunkstore.errors import UsageError
from chunkstore.storage import platform

_SCHEME = re.compile(r"(?:[a-zA-Z][a-zA-Z0-9+.-]+::)*([a-zA-Z][a-zA-Z0-9+.-]+)://")
_FILE_URL = re.compile(r"(?:file|local)://(?:localhost(?=/))?|file:(?=/)", re.IGNORECASE)
# In these schemes the text before an @ is a container, a bucket or a repository, and no user.
_NO_USER = "".join(f"(?<!{scheme}://)" for scheme in ("abfs", "abfss", "az", "wasb", "wasbs", "oci", "hf"))
_USER = re.compile(rf"(?<=://){_NO_USER}[^/?#\s]*@")
# A secret key typed into a URL often holds a slash, which a URL parser takes for the end of the host.
_USER_WITH_SLASH = re.compile(r"(?<=://)[^/:@\[\s]*:(?!\d*(?:[/?#]|$))[^@\s]*@")
_QUERY = re.compile(r"(https?://[^?#\s]*)[?#]\S*|(://[^?\s]*)\?\S*=\S*", re.IGNORECASE)
_UNSAFE_PARTS = frozenset(("", ".", ".."))
_TEMPORARY = re.compile(r"(.*)\.[0-9a-f]{16}\.tmp", re.DOTALL)
_MAX_STEM = 230
"""With its suffix, a temporary name must fit in the 255 bytes that a file's name may have."""


def check_name(name: str) -> str:
    """Return `name`, or refuse it if it could reach outside a store's root."""
    has_unsafe_part = not _UNSAFE_PARTS.isdisjoint(name.split("/"))
    if has_unsafe_part or "\0" in name or platform.has_path_syntax(name):
        raise UsageError(f"{name!r} is not an object name. Use a relative path with no '.' or '..' part.")
    return name


def check_prefix(prefix: str) -> str:
    """Return `prefix`, or refuse it unless it is empty or names a folder inside the root."""
    if prefix:
        if not prefix.endswith("/"):
            raise UsageError(f"The prefix {prefix!r} must be empty or end in '/'.")
        check_name(prefix[:-1])
    return prefix


def scheme_of(url: str) -> str:
    """The lower-case scheme of a URL, with any fsspec chain in front of it. A path has none."""
    match = _SCHEME.match(url)
    if match is None:
        return ""
    return match[0].removesuffix("://").lower()


def local_path(url: str | os.PathLike[str]) -> str | None:
    """The absolute path that `url` names, or `None` if it is not on this machine."""
    text = os.fsdecode(url)
    if match := _FILE_URL.match(text):
        text = platform.path_of_file_url(text[match.end() :])
    elif scheme_of(text):
        return None
    if "\0" in text:
        raise UsageError(f"The path {text!r} holds a NUL character. Check how it was made.")
    if text.startswith("~") and not os.path.lexists(text.split(os.sep)[0]):
        text = os.path.expanduser(text)
    if ".." in text.split(os.sep):
        # After a symbolic link, ".." is the parent of the link's target.
        folder, name = os.path.split(text)
        text = os.path.join(os.path.realpath(folder), name)
    return os.path.abspath(text)


def redact(url: str | os.PathLike[str]) -> str:
    """`url`, or any text with URLs in it, without user names, passwords and query strings."""
    text = os.fsdecode(url)
    if "://" not in text or scheme_of(text) in ("file", "local"):
        return text
    text = _USER_WITH_SLASH.sub("", _USER.sub("", text))
    return _QUERY.sub(lambda match: match[1] or match[2], text)


def temporary_name(name: str) -> str:
    """A new name for a file that will take the name `name`, in the same folder, once it is whole."""
    return f"{temporary_stem(name)}.{secrets.token_hex(8)}.tmp"


def temporary_stem(name: str) -> str:
    """What all the temporary names for `name` begin with."""
    while len(os.fsencode(name)) > _MAX_STEM:
        name = name[:-1]
    return name


def stem_if_temporary(name: str) -> str | None:
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else None
