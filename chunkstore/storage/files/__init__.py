"""Whole files outside any dataset, such as shards, on any store: found, read and written as streams."""

from __future__ import annotations

from typing import Any

from chunkstore.storage.files.base import Files, Reader, Sink
from chunkstore.storage.files.local import LocalFiles
from chunkstore.storage.names import local_path, scheme_of
from chunkstore.storage.resolve import Options, check_url

__all__ = ["Files", "Reader", "Sink", "files_at"]


def files_at(url: Any, options: Options = None) -> Files:
    """What serves this URL, and the others of its store."""
    text = check_url(url, options)
    if local_path(text) is not None:
        return LocalFiles()
    if scheme_of(text) in ("s3", "s3a", "http", "https"):
        from chunkstore.storage.files.remote import HttpFiles, S3Files

        return (S3Files if scheme_of(text).startswith("s3") else HttpFiles)(dict(options or {}))
    from chunkstore.storage.files.other import FsspecFiles

    return FsspecFiles(dict(options or {}))
