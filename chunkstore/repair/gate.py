"""`Gate`: the one place through which repair writes."""

from __future__ import annotations

from collections.abc import Callable

from chunkstore.commit.transaction import Transaction
from chunkstore.format import names
from chunkstore.format.manifest import Manifest
from chunkstore.read import versions
from chunkstore.storage.base import Storage, read_if_there

Proof = Callable[[bytes], bool]
"""Tells whether these are an object's right bytes, all of them, by the dataset's own checksums."""


class Gate:
    """Writes to a damaged dataset so that nothing is lost, even if the store's reads fail or lie.

    The rest of repair only reads `storage`. Nothing is ever deleted.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def mend(self, name: str, data: bytes, is_sound: Proof) -> bool:
        """Store sound bytes in the place of a missing or damaged object, and return whether it did.

        A missing object is created only if it is still absent. A damaged one is kept until `gc`.
        """
        if not is_sound(data):
            return False
        old = read_if_there(self.storage, name)
        if old is None:
            return self._create(name, data)
        if is_sound(old) or not self._is_stored(name, old):
            return False
        self.storage.put(names.replaced_name(name), old)
        self.storage.put(name, data)
        return True

    def _create(self, name: str, data: bytes) -> bool:
        try:
            self.storage.create(name, data)
        except FileExistsError:
            return False
        return True

    def _is_stored(self, name: str, data: bytes) -> bool:
        """Whether a listing and a second read agree with the first, so that the damage is not the read's."""
        listed = self.storage.list(name.rpartition("/")[0] + "/")
        if not any(info.name == name and info.size == len(data) for info in listed):
            return False
        return read_if_there(self.storage, name) == data

    def transaction(self, base: Manifest) -> Transaction | None:
        """A transaction for a version after `base`; `None` if that could take the place of a lost one.

        A commit takes the next number and replaces the copy of the manifest. So `base` must have its own
        manifest, the copy must be seen to hold no later version, and no damaged manifest may follow.
        """
        copy = versions.read_copy(self.storage)
        if copy is None or copy.version > base.version:
            return None
        own, following = versions.read_headers(self.storage, [base.version, base.version + 1])
        is_taken = read_if_there(self.storage, names.manifest_name(base.version + 1)) is not None
        if own != base or (is_taken and not isinstance(following, Manifest)):
            return None
        return Transaction(self.storage)
