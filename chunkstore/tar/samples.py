"""The WebDataset convention: which members belong to samples, their ids and fields, and their rows."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from chunkstore.format.byte_ranges import bytes_of, strings_at
from chunkstore.format.limits import RESERVED_FIELDS
from chunkstore.format.names import decode_text
from chunkstore.storage.paths import is_system_name
from chunkstore.tar.damage import TarDamage, quoted

_METADATA = re.compile(r"(\./)*__[^/]*__(/|$)")
_SYSTEM_ENDINGS = (b"db", b"ini", b"identifier", b"encryptable")
_SYSTEM_FOLDERS = (b"__/", b"__MACOSX/", b"$RECYCLE.BIN/", b"$Recycle.Bin/", b"@eaDir/", b" Information/")

_U64 = np.uint64
_MAX_RUN = 1 << 19
"""Runs of hashes stop merging at this length, which bounds the memory that a merge takes."""


def field_of(spelling: bytes) -> str:
    return decode_text(spelling).lower()


class SplitNames(NamedTuple):
    """The names that belong to samples, each cut into an id and a field."""

    chosen: np.ndarray
    """Their indices among the names that were given."""
    ids: np.ndarray
    """NUL-padded strings, whose width is a multiple of 8."""
    codes: np.ndarray
    """Indices of `spellings`."""
    spellings: list[bytes]
    """What follows the dot, as it was written."""


def split_names(names: np.ndarray, eligible: np.ndarray, key_split: str) -> SplitNames:
    """Split the eligible names at the first or last dot of their base name."""
    letters = bytes_of(names).ravel()
    sizes = np.char.str_len(names)
    has_folders = (letters == ord("/")).any()
    bases = np.char.rfind(names, b"/") + 1 if has_folders else np.zeros_like(sizes)
    first_dots = np.char.find(names, b".", bases)
    dots = first_dots if key_split == "first" else np.char.rfind(names, b".")
    # A base name that starts with a dot has no id: `._a.jpg`, `.DS_Store`.
    eligible = eligible & (first_dots > bases) & (dots + 1 < sizes)
    found = _cut(names, np.flatnonzero(eligible), dots, sizes)

    # Litter is rare, so only the names that may be litter are looked at one by one.
    odd_endings = [spelling.lower().endswith((b"__", *_SYSTEM_ENDINGS)) for spelling in found.spellings]
    suspect = np.zeros(len(names), bool)
    if any(odd_endings):
        suspect[found.chosen] = np.array(odd_endings)[found.codes]
    if has_folders:
        text = letters.tobytes()
        for folder in _SYSTEM_FOLDERS:
            if folder in text:
                suspect |= np.char.find(names, folder) >= 0
    suspects = np.flatnonzero(eligible & suspect).tolist()
    litter = [index for index in suspects if _is_litter(bytes(names[index]), dots[index])]
    if not litter:
        return found
    eligible[litter] = False
    return _cut(names, np.flatnonzero(eligible), dots, sizes)


def _cut(names: np.ndarray, chosen: np.ndarray, dots: np.ndarray, sizes: np.ndarray) -> SplitNames:
    letters = bytes_of(names).ravel()
    starts = chosen * names.itemsize
    id_sizes = dots[chosen].astype(np.int64)
    endings = strings_at(letters, starts + id_sizes + 1, sizes[chosen] - id_sizes - 1, multiple=8)
    # Numbers sort faster than strings.
    sortable = endings.view(_U64) if endings.itemsize == 8 else endings
    distinct = np.unique(sortable)
    ids = strings_at(letters, starts, id_sizes, multiple=8)
    return SplitNames(chosen, ids, distinct.searchsorted(sortable), distinct.view(endings.dtype).tolist())


def _is_litter(name: bytes, dot: int) -> bool:
    path = decode_text(name)
    if _METADATA.match(path) or field_of(name[dot + 1 :]) in RESERVED_FIELDS:
        return True
    return any(map(is_system_name, path.split("/")))


def first_litter(names: list[bytes], key_split: str) -> bytes | None:
    """The first of these members that an import would pass over as a file manager's."""
    text = b"\0".join([*names, b""])
    lower = text.lower()
    has_ending = any(ending + b"\0" in lower for ending in _SYSTEM_ENDINGS)
    if not has_ending and not any(folder in text for folder in _SYSTEM_FOLDERS):
        return None
    is_litter = np.ones(len(names), bool)
    kept = split_names(np.array(names, "S"), np.ones(len(names), bool), key_split)
    is_litter[kept.chosen] = False
    return names[int(is_litter.argmax())] if is_litter.any() else None


def is_explosion(uses: dict[str, int], samples: int) -> bool:
    """Whether fields come from the dots in ids: many of them, each in a sample or two.

    `uses` counts each field's members. The frames of a video (`0.jpg`, `1.jpg`) are many but dense.
    """
    dotted = sum("." in name for name in uses)
    members = sum(uses.values())
    return dotted > 100 and members < 4 * dotted and members < 0.1 * dotted * samples


def parts_of_ids(fields: list[str]) -> list[str]:
    """The fields that look like the end of an id with a dot in it, such as `9.data` of `sp0.9.data`."""
    known = set(fields)
    suspects = []
    for name in fields:
        lead, dot, rest = name.partition(".")
        if not dot:
            continue
        if lead.isascii() and lead.isdigit() and len(lead) < 19:
            neighbours = (int(lead) - 1, int(lead) + 1)
            frames = {f"{number:0{width}}.{rest}" for number in neighbours for width in (1, len(lead))}
            if known.isdisjoint(frames):
                suspects.append(name)
        elif not lead or lead[0].isdigit() or " " in name:
            suspects.append(name)
    return suspects


class Grouper:
    """Gives each member of one shard its row, wherever in the shard the sample's other members are.

    Rows count from 0, in order of first appearance. A member joins the latest sample with its id, unless
    that has its field already. Ids are remembered as 128-bit hashes, so a shard costs about 21 bytes a
    sample until it ends.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []
        """The first half of each hash, sorted, and its row. Later rows come later."""
        self._second_halves = np.zeros(0, _U64)
        self._field_bits = np.zeros((0, 1), np.uint8)
        """A bit for each row and field."""
        self._usual_spellings: dict[str, bytes] = {}
        """How each field was first written."""
        self._other_spellings: dict[tuple[bytes, str], bytes] = {}
        """By id and field, how the latest such member wrote the field, if not in the usual way."""

    def add(self, names: SplitNames, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take the next members, and their field numbers. Return their rows, and which of them open a row.

        Raises `TarDamage` if one sample has two fields that differ only in case.
        """
        count = len(fields)
        groups, leaders, firsts, seconds = _distinct(names.ids)
        earlier_rows = self._latest_rows(firsts, seconds)[groups]
        self._reserve(self.rows + count, int(fields.max()) + 1)

        # A member's owner is the member that opened its sample, or -1 for a sample of an earlier batch.
        owners = np.where(earlier_rows < 0, leaders[groups], -1)
        contested = self._contested(groups, len(leaders), fields, earlier_rows)
        repeats = self._split_repeats(contested, groups, fields, earlier_rows, owners)
        self._check_case(names, repeats)

        opens = owners == np.arange(count)
        new_rows = np.cumsum(opens) + (self.rows - 1)
        rows = np.where(owners < 0, earlier_rows, new_rows[owners])
        for field in np.flatnonzero(np.bincount(fields)).tolist():
            self._field_bits[rows[fields == field], field >> 3] |= 1 << (field & 7)
        openers = np.flatnonzero(opens)
        self._remember(firsts[groups[openers]], seconds[groups[openers]])
        return rows, openers

    def _contested(
        self, groups: np.ndarray, group_count: int, fields: np.ndarray, earlier_rows: np.ndarray
    ) -> np.ndarray:
        """The members whose id has some field twice, in this batch or with an earlier one."""
        field_count = int(fields.max()) + 1
        pairs = np.sort(groups * field_count + fields, kind="stable")
        doubled_pairs = pairs[1:][pairs[1:] == pairs[:-1]]
        bits = (1 << (fields & 7)).astype(np.uint8)
        had_field = (self._field_bits[earlier_rows, fields >> 3] & bits) != 0
        is_contested = np.zeros(group_count, bool)
        is_contested[doubled_pairs // field_count] = True
        is_contested[groups[(earlier_rows >= 0) & had_field]] = True
        return np.flatnonzero(is_contested[groups])

    def _split_repeats(
        self,
        members: np.ndarray,
        groups: np.ndarray,
        fields: np.ndarray,
        earlier_rows: np.ndarray,
        owners: np.ndarray,
    ) -> set[int]:
        """Set the owners of these members. Returns those that open a sample because their field was taken."""
        repeats = set()
        latest: dict[int, tuple[int, int]] = {}
        columns = (column[members].tolist() for column in (groups, fields, earlier_rows))
        for member, group, field, row in zip(members.tolist(), *columns, strict=True):
            if group in latest:
                owner, taken = latest[group]
            elif row >= 0:
                owner = -1
                taken = int.from_bytes(self._field_bits[row].tobytes(), "little")
            else:
                owner = member
                taken = 0
            if taken & (1 << field):
                repeats.add(member)
                owner = member
                taken = 0
            latest[group] = (owner, taken | (1 << field))
            owners[member] = owner
        return repeats

    def _check_case(self, names: SplitNames, repeats: set[int]) -> None:
        fields = list(map(field_of, names.spellings))
        usual = list(map(self._usual_spellings.setdefault, fields, names.spellings))
        if usual == names.spellings and not self._other_spellings:
            return
        for member, (key, code) in enumerate(zip(names.ids.tolist(), names.codes.tolist(), strict=True)):
            spelling = names.spellings[code]
            previous = self._other_spellings.pop((key, fields[code]), usual[code])
            if member in repeats and spelling != previous:
                raise TarDamage(
                    f"has both {quoted(key + b'.' + previous)} and {quoted(key + b'.' + spelling)}, "
                    "which are one field, because fields are lower-cased",
                    "Rename one of them, or pass on_error='skip'.",
                )
            if spelling != usual[code]:
                self._other_spellings[key, fields[code]] = spelling

    def _latest_rows(self, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """The last row that has each hash, or -1."""
        latest = np.full(len(firsts), -1)
        for hashes, rows in self._runs:
            asked = np.arange(len(firsts))
            at = hashes.searchsorted(firsts, "right") - 1
            while True:
                is_candidate = (at >= 0) & (hashes[at] == firsts[asked])
                if not is_candidate.any():
                    break
                asked = asked[is_candidate]
                at = at[is_candidate]
                is_same = self._second_halves[rows[at]] == seconds[asked]
                latest[asked[is_same]] = rows[at[is_same]]
                asked = asked[~is_same]
                at = at[~is_same] - 1
        return latest

    def _reserve(self, rows: int, fields: int) -> None:
        room, width = self._field_bits.shape
        if rows <= room and fields <= 8 * width:
            return
        if rows > room:
            room = max(rows, 2 * room)
        bits = np.zeros((room, max(width, (fields + 7) // 8)), np.uint8)
        bits[: self.rows, :width] = self._field_bits[: self.rows]
        self._field_bits = bits
        halves = np.zeros(room, _U64)
        halves[: self.rows] = self._second_halves[: self.rows]
        self._second_halves = halves

    def _remember(self, hashes: np.ndarray, seconds: np.ndarray) -> None:
        if not len(hashes):
            return
        rows = np.arange(self.rows, self.rows + len(hashes), dtype=np.uint32)
        self._second_halves[rows] = seconds
        self.rows += len(rows)
        while self._runs and len(self._runs[-1][0]) < min(2 * len(hashes), _MAX_RUN):
            older_hashes, older_rows = self._runs.pop()
            hashes = np.concatenate([older_hashes, hashes])
            rows = np.concatenate([older_rows, rows])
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
    firsts = firsts[order]
    seconds = seconds[order]
    is_new = np.concatenate([[True], (firsts[1:] != firsts[:-1]) | (seconds[1:] != seconds[:-1])])
    groups = np.empty(len(starts), np.int64)
    groups[order] = np.cumsum(is_new) - 1
    return groups[np.cumsum(changes) - 1], starts[order[is_new]], firsts[is_new], seconds[is_new]


def hash_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two 64-bit hashes of each id: sums of its mixed words. A zero word adds nothing, nor does padding."""
    words = ids.view(_U64).reshape(len(ids), -1).T
    salts = _mix(np.arange(1, 2 * len(words) + 1, dtype=_U64)).reshape(-1, 2).T | _U64(1)
    first, second = _mix(_mix(words) * salts[:, :, None]).sum(axis=1, dtype=_U64)
    return first, second


def _mix(words: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a bijection that keeps 0."""
    words = (words ^ (words >> _U64(30))) * _U64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> _U64(27))) * _U64(0x94D049BB133111EB)
    return words ^ (words >> _U64(31))
