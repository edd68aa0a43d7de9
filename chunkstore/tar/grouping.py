"""Gives each member of a shard its sample, wherever in the shard the sample's other members are."""

from __future__ import annotations

import numpy as np

_U = np.uint64
_MAX_RUN = 1 << 19
"""Runs stop merging at this length, which bounds the memory that a merge takes."""


class Grouper:
    """Numbers samples from 0 in order of first appearance.

    A member joins the latest sample with its id, unless that has its field already. Ids are remembered as
    128-bit hashes, so a shard costs about 21 bytes a sample until it ends.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []
        """The first half of each hash, sorted, and its row. Later rows come later."""
        self._seconds = np.zeros(0, _U)
        self._fields = np.zeros((0, 1), np.uint8)
        """A bit for each row and field."""

    def add(self, ids: np.ndarray, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take the next members' ids and field numbers. Return their rows, and which of them open a row.

        `ids` are NUL-padded strings, whose width is a multiple of 8.
        """
        count = len(ids)
        groups, leaders, firsts, seconds = _distinct(ids)
        known = self._latest_rows(firsts, seconds)
        field_count = int(fields.max()) + 1
        self._reserve(self.rows + count, field_count)
        columns, bits = fields >> 3, (1 << (fields & 7)).astype(np.uint8)

        # A member's owner is the member that opened its sample, or -1 for a sample of an earlier batch.
        earlier = known[groups]
        owners = np.where(earlier < 0, leaders[groups], -1)
        pairs = np.sort(groups * field_count + fields, kind="stable")
        repeated = np.zeros(len(leaders), bool)
        repeated[pairs[1:][pairs[1:] == pairs[:-1]] // field_count] = True
        repeated[groups[(earlier >= 0) & (self._fields[earlier, columns] & bits != 0)]] = True
        if repeated.any():
            self._split_repeats(np.flatnonzero(repeated[groups]), groups, fields, earlier, owners)

        opens = owners == np.arange(count)
        rows = np.where(owners < 0, earlier, (np.cumsum(opens) + (self.rows - 1))[owners])
        for field in np.flatnonzero(np.bincount(fields)).tolist():
            self._fields[rows[fields == field], field >> 3] |= 1 << (field & 7)
        openers = np.flatnonzero(opens)
        self._remember(firsts[groups[openers]], seconds[groups[openers]])
        return rows, openers

    def _split_repeats(
        self,
        members: np.ndarray,
        groups: np.ndarray,
        fields: np.ndarray,
        earlier: np.ndarray,
        owners: np.ndarray,
    ) -> None:
        """Set the owners of the members whose id has some field twice."""
        current: dict[int, tuple[int, int]] = {}
        columns = (column[members].tolist() for column in (groups, fields, earlier))
        for member, group, field, row in zip(members.tolist(), *columns, strict=True):
            if group in current:
                owner, has = current[group]
            elif row >= 0:
                owner, has = -1, int.from_bytes(self._fields[row].tobytes(), "little")
            else:
                owner, has = member, 0
            if has >> field & 1:
                owner, has = member, 0
            current[group] = owner, has | 1 << field
            owners[member] = owner

    def _latest_rows(self, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        latest = np.full(len(firsts), -1)
        for hashes, rows in self._runs:
            asked, at = np.arange(len(firsts)), hashes.searchsorted(firsts, "right") - 1
            while (equal := (at >= 0) & (hashes[at] == firsts[asked])).any():
                asked, at = asked[equal], at[equal]
                same = self._seconds[rows[at]] == seconds[asked]
                latest[asked[same]] = rows[at[same]]
                asked, at = asked[~same], at[~same] - 1
        return latest

    def _reserve(self, rows: int, fields: int) -> None:
        held, width = self._fields.shape
        if rows > held or fields > 8 * width:
            held = max(rows, 2 * held) if rows > held else held
            bits, seconds = np.zeros((held, max(width, -(-fields // 8))), np.uint8), np.zeros(held, _U)
            bits[: self.rows, :width] = self._fields[: self.rows]
            seconds[: self.rows] = self._seconds[: self.rows]
            self._fields, self._seconds = bits, seconds

    def _remember(self, hashes: np.ndarray, seconds: np.ndarray) -> None:
        if not len(hashes):
            return
        rows = np.arange(self.rows, self.rows + len(hashes), dtype=np.uint32)
        self._seconds[rows] = seconds
        self.rows += len(rows)
        while self._runs and len(self._runs[-1][0]) < min(2 * len(hashes), _MAX_RUN):
            older, older_rows = self._runs.pop()
            hashes, rows = np.concatenate([older, hashes]), np.concatenate([older_rows, rows])
        order = hashes.argsort(kind="stable")
        self._runs.append((hashes[order], rows[order]))


def _distinct(ids: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each member's group, and each group's first member and the two halves of its hash."""
    changes = np.concatenate([[True], ids[1:] != ids[:-1]])
    starts = np.flatnonzero(changes)
    firsts, seconds = hash_ids(ids[starts])
    order = firsts.argsort()
    if (firsts[order[1:]] == firsts[order[:-1]]).any():
        order = np.lexsort((seconds, firsts))
    firsts, seconds = firsts[order], seconds[order]
    new = np.concatenate([[True], (firsts[1:] != firsts[:-1]) | (seconds[1:] != seconds[:-1])])
    groups = np.empty(len(starts), np.int64)
    groups[order] = np.cumsum(new) - 1
    return groups[np.cumsum(changes) - 1], starts[order[new]], firsts[new], seconds[new]


def hash_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two 64-bit hashes of each id: sums of its mixed words. A zero word adds nothing, nor does padding."""
    words = ids.view(_U).reshape(len(ids), -1).T
    salts = _mix(np.arange(1, 2 * len(words) + 1, dtype=_U)).reshape(-1, 2).T | _U(1)
    first, second = _mix(_mix(words) * salts[:, :, None]).sum(axis=1, dtype=_U)
    return first, second


def _mix(words: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a bijection that keeps 0."""
    words = (words ^ words >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    words = (words ^ words >> _U(27)) * _U(0x94D049BB133111EB)
    return words ^ words >> _U(31)
