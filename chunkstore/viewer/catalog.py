"""The splits, versions and saved views at one URL, and the ones that a page has open."""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlencode

import chunkstore as cs
from chunkstore.api.dataset import identity_of
from chunkstore.display.text import field_rows, printable, shortened, size_text
from chunkstore.storage.resolve import Url

_MAX_OPEN = 32


class Choice(NamedTuple):
    split: str | None = None
    version: int | None = None
    view: str | None = None

    def fragment(self) -> str:
        """The end of the page's address for this choice."""
        chosen = urlencode({name: value for name, value in self._asdict().items() if value is not None})
        return f"#{chosen}" if chosen else ""


class Catalog:
    """A page holds a token for the snapshot that it shows, so a commit never shifts positions under it."""

    def __init__(
        self, url: Url, *, storage_options: Mapping[str, Any] | None = None, **open_options: Any
    ) -> None:
        self._url = url
        self._where: dict[str, Any] = {"storage_options": storage_options}
        self._open_options = open_options
        self._opened: dict[str, cs.Dataset] = {}
        self._lock = threading.Lock()

    def describe(self, choice: Choice) -> dict[str, Any]:
        """Open a dataset, and say all that the page shows around its samples."""
        splits = list(cs.splits(self._url, **self._where))
        if choice.split is None and splits:
            choice = choice._replace(split="train" if "train" in splits else splits[0])
        ds = cs.open(self._url, **choice._asdict(), **self._where, **self._open_options)
        attrs = json.dumps(dict(ds.attrs), indent=2, ensure_ascii=False, default=repr) if ds.attrs else ""
        fields = ds.fields
        return {
            "token": self._keep(ds),
            "url": printable(ds.url),
            "samples": len(ds),
            "size": size_text(ds.nbytes),
            "version": ds.version,
            "split": choice.split,
            "splits": splits,
            "view": choice.view,
            "views": list(cs.saved_views(self._url, split=choice.split, **self._where)),
            "fields": [
                row._asdict() | {"bytes": fields[name].nbytes}
                for name, row in zip(ds.field_names, field_rows(ds), strict=True)
            ],
            "attrs": printable(shortened(attrs, 50_000), keep="\n"),
        }

    def versions(self, split: str | None) -> list[dict[str, Any]]:
        """The versions that can be opened, newest first."""
        return [
            {
                "version": info.version,
                "time": info.time.isoformat(),
                "operation": printable(info.operation),
                "message": printable(info.message or ""),
                "samples": info.samples,
            }
            for info in reversed(cs.history(self._url, split=split, **self._where))
        ]

    def opened(self, token: str) -> cs.Dataset:
        with self._lock:
            if token not in self._opened:
                raise cs.DatasetNotFoundError("This page is out of date. Reload it.")
            self._opened[token] = ds = self._opened.pop(token)
        return ds

    def _keep(self, ds: cs.Dataset) -> str:
        token = hashlib.sha256(json.dumps([identity_of(ds), ds.field_names]).encode()).hexdigest()[:24]
        with self._lock:
            self._opened[token] = self._opened.pop(token, ds)
            if len(self._opened) > _MAX_OPEN:
                del self._opened[next(iter(self._opened))]
        return token
