"""Views that are stored by name: a version and a list of positions."""

from __future__ import annotations

from collections.abc import Iterator

from chunkstore.errors import ConflictError, DatasetExistsError, DatasetNotFoundError
from chunkstore.format import names
from chunkstore.format.manifest import Manifest
from chunkstore.format.views import SavedView, decode_view, encode_view
from chunkstore.read.fetching import as_corruption
from chunkstore.read.passes import Positions
from chunkstore.read.versions import check_label, newest, read_header
from chunkstore.storage.base import Storage, read_if_there


def save(storage: Storage, manifest: Manifest, positions: Positions, name: str, overwrite: bool) -> None:
    """If it is refused, a view that had the name stays."""
    target = names.view_name(check_label(name, "view"))
    data = encode_view(name, manifest, positions)
    _check_kept(storage, manifest)
    earlier = read_if_there(storage, target) if overwrite else None
    try:
        if overwrite:
            storage.put(target, data)
        else:
            storage.create(target, data)
    except FileExistsError:
        # A lost reply makes the retry collide with our own view.
        earlier = read_if_there(storage, target)
        if earlier != data:
            raise DatasetExistsError(
                f"{storage} has a saved view {name!r} already. Pass overwrite=True, or use another name."
            ) from None
    try:
        # gc reads the views after it has committed its fence, so one of the two sees the other.
        _check_kept(storage, manifest)
    except ConflictError:
        if earlier is None:
            storage.delete(target)
        else:
            storage.put(target, earlier)
        raise


def _check_kept(storage: Storage, manifest: Manifest) -> None:
    last = newest(storage)
    stored = last if last and last.version == manifest.version else read_header(storage, manifest.version)
    if last is None or stored is None or stored.commit != manifest.commit:
        raise ConflictError(
            f"The dataset at {storage} was removed, or made anew, after it was opened. Open it again."
        )
    if stored.expired or not last.fence.keeps(manifest.version):
        raise ConflictError(
            f"gc has expired version {manifest.version} of {storage}. Make the view on the newest."
        )


def _parse(storage: Storage, target: str, data: bytes) -> SavedView:
    with as_corruption(storage):
        return decode_view(data, target)


def load(storage: Storage, name: str) -> SavedView:
    target = names.view_name(check_label(name, "view"))
    data = read_if_there(storage, target)
    if data is None:
        raise _unknown(storage, name)
    return _parse(storage, target, data)


def delete(storage: Storage, name: str) -> None:
    target = names.view_name(check_label(name, "view"))
    if read_if_there(storage, target) is None:
        raise _unknown(storage, name)
    storage.delete(target)


def _unknown(storage: Storage, name: str) -> DatasetNotFoundError:
    return DatasetNotFoundError(
        f"{storage} has no saved view {name!r}. `saved_views` lists those that it has."
    )


def stored_views(storage: Storage) -> Iterator[tuple[str, bytes]]:
    """Each view's object. A store that cannot list shows none, though they open by name."""
    if not storage.listable:
        return
    for target in sorted(info.name for info in storage.list(names.VIEWS) if names.is_view(info.name)):
        data = read_if_there(storage, target)
        if data is not None:
            yield target, data


def load_all(storage: Storage) -> Iterator[SavedView]:
    return (_parse(storage, target, data) for target, data in stored_views(storage))
