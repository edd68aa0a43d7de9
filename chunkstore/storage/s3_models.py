"""Loads botocore's descriptions of its services, which otherwise takes most of the time to make a client."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Any

import msgspec
from aiobotocore.session import AioSession
from botocore.loaders import JSONFileLoader, Loader


def quick_session(**options: Any) -> AioSession:
    """A session like any other, but for the way that it loads the same files."""
    session = AioSession(**options)
    session.register_component("data_loader", _Loader(session.get_component("data_loader").search_paths))
    return session


class _Loader(Loader):
    """A loader that knows only the services that it is asked for.

    botocore's own lists the folders of all four hundred, twice, to see that a name is among them.
    """

    def __init__(self, search_paths: list[str]) -> None:
        super().__init__(search_paths, _FileLoader(), include_default_search_paths=False)
        self._asked: set[str] = set()

    def load_service_model(self, service_name: str, *arguments: Any, **options: Any) -> Any:
        self._asked.add(service_name)
        return super().load_service_model(service_name, *arguments, **options)

    def list_available_services(self, type_name: str) -> list[str]:
        return sorted(self._asked)


class _FileLoader(JSONFileLoader):
    """Parses botocore's own files with msgspec. A user's files are left to botocore, and to its errors."""

    def load_file(self, file_path: str) -> Any:
        if file_path.startswith(Loader.BUILTIN_DATA_PATH):
            plain = Path(file_path + ".json")
            packed = Path(file_path + ".json.gz")
            if plain.is_file():
                return msgspec.json.decode(plain.read_bytes())
            if packed.is_file():
                return msgspec.json.decode(gzip.decompress(packed.read_bytes()))
        return super().load_file(file_path)
