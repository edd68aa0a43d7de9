"""Views that are stored by name: a version and a list of positions."""

from __future__ import annotations

from collections.abc import Iterator

from chunkstore.errors import ConflictError, DatasetExistsError, DatasetNotFoundError
from chunkstore.format import names
from chunkstore.format.records import Damage
from chunkstore.format.views import SavedView, decode_view, encode_view
from chunkstore.read.fetching import corruption
from chunkstore.read.selection import Selection
from chunkstore.read.versions import check_label, newest
from chunkstore.storage.base import Storage


def save(view: Selection, name: str, overwrite: bool) -> None:
    storage, manifest = view.snapshot.storage, view.snapshot.manifest
    target, data = names.view_name(check_label(name, "view")), encode_view(name, manifest, view.rows)

    def is_kept() -> bool:
        last = newest(storage)
        return last is not None and last.fence.keeps(manifest.version)

    if is_kept():
        try:
            (storage.put if overwrite else storage.create)(target, data)
        except FileExistsError:
            if storage.read(target) != data:
                raise DatasetExistsError(
                    f"{storage} has a saved view {name!r} already. Pass overwrite=True, or use another name."
                ) from None
        # gc reads the views after it has committed its fence, so one of the two sees the other.
        if is_kept():
            return
        storage.delete(target)
    raise ConflictError(
        f"gc has expired version {manifest.version} of {storage}. Make the view on the newest."
    )


def parse(storage: Storage, target: str, data: bytes) -> SavedView:
    try:
        return decode_view(data, target)
    except Damage as error:
        raise corruption(storage, error) from None


def load(storage: Storage, name: str) -> SavedView:
    target = names.view_name(check_label(name, "view"))
    try:
        return parse(storage, target, storage.read(target))
    except FileNotFoundError:
        raise missing(storage, name) from None


def missing(storage: Storage, name: str) -> DatasetNotFoundError:
    return DatasetNotFoundError(
        f"{storage} has no saved view {name!r}. `saved_views` lists those that it has."
    )


def load_all(storage: Storage) -> Iterator[SavedView]:
    """A store that cannot list shows none, though they open by name."""
    for info in storage.list(names.VIEWS) if storage.listable else ():
        if names.is_view(info.name):
            try:
                yield parse(storage, info.name, storage.read(info.name))
            except FileNotFoundError:
                continue
