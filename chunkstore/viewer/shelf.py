"""The splits, versions and saved views at one URL, and the ones that pages have open."""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlencode

import chunkstore as cs
from chunkstore.api.dataset import identity_of, selection_of
from chunkstore.display.text import field_rows, printable, shortened
from chunkstore.progress import size_text
from chunkstore.read.selection import Selection
from chunkstore.storage.resolve import Url, resolve
from chunkstore.viewer.columns import PageColumn, columns_of
from chunkstore.viewer.id_lists import commands

_MAX_OPEN = 48
_MAX_ATTRS = 50_000


class Choice(NamedTuple):
    split: str | None = None
    version: int | None = None
    view: str | None = None

    def fragment(self) -> str:
        """The end of the page's address for this choice."""
        chosen = urlencode({name: value for name, value in self._asdict().items() if value is not None})
        return f"#{chosen}" if chosen else ""


class Shelf:
    """A page holds a token for the view that it shows, so a commit never shifts positions under it."""

    def __init__(
        self, url: Url, *, storage_options: Mapping[str, Any] | None = None, **open_options: Any
    ) -> None:
        self._root = resolve(url, storage_options)
        self._open_options = open_options
        self._opened: dict[str, cs.Dataset] = {}
        self._columns: dict[bytes, dict[str, PageColumn]] = {}
        self._lock = threading.Lock()

    def describe(self, choice: Choice) -> dict[str, Any]:
        """Open a dataset, and say all that the page shows around its samples."""
        splits = cs.splits(self._root)
        if choice.split is None and splits:
            choice = choice._replace(split="train" if "train" in splits else splits[0])
        ds = cs.open(self._root, **choice._asdict(), **self._open_options)
        selection = selection_of(ds)
        can_list = self._root.listable
        attrs = json.dumps(ds.attrs, indent=2, ensure_ascii=False, default=repr) if ds.attrs else ""
        return self.keep(ds) | {
            "url": printable(str(self._root)),
            "version": ds.version,
            "lineage": selection.snapshot.manifest.lineage.hex(),
            "newest": _newest_version(ds),
            "commands": commands(str(self._root), choice.split, ds.version),
            "version_samples": len(selection.snapshot),
            "split": choice.split,
            "splits": splits,
            "view": choice.view,
            "views": list(cs.saved_views(self._root, split=choice.split)) if can_list else [],
            "fields": [
                row._asdict() | {"bytes": field.nbytes}
                for field, row in zip(selection.fields, field_rows(selection), strict=True)
            ],
            "attrs": printable(shortened(attrs, _MAX_ATTRS), keep="\n"),
        }

    def columns(self, ds: cs.Dataset) -> dict[str, PageColumn]:
        """Those of the whole version, so that a name means the same under any filter."""
        snapshot = selection_of(ds).snapshot
        if snapshot.manifest.commit not in self._columns:
            self._columns[snapshot.manifest.commit] = columns_of(Selection.whole(snapshot))
        return self._columns[snapshot.manifest.commit]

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
            for info in reversed(cs.history(self._root, split=split, skip_damaged=True))
        ]

    def keep(self, ds: cs.Dataset) -> dict[str, Any]:
        """The token by which a page may ask for this view, and the view's size."""
        token = hashlib.sha256(json.dumps([identity_of(ds), ds.field_names]).encode()).hexdigest()[:24]
        with self._lock:
            self._opened[token] = self._opened.pop(token, ds)
            if len(self._opened) > _MAX_OPEN:
                least_recent = next(iter(self._opened))
                del self._opened[least_recent]
        return {"token": token, "samples": len(ds), "size": size_text(ds.nbytes)}

    def opened(self, token: str) -> cs.Dataset:
        with self._lock:
            if token not in self._opened:
                raise cs.DatasetNotFoundError("This page is out of date. Reload it.")
            ds = self._opened.pop(token)
            self._opened[token] = ds
        return ds


def _newest_version(ds: cs.Dataset) -> int:
    """A cached version opens with no network, and an older one while the newest is damaged."""
    try:
        return ds.latest().version
    except cs.ChunkstoreError:
        return ds.version
