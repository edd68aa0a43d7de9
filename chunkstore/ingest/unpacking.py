"""Moves one shard's values into a segment."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from chunkstore.errors import SchemaError, ShardError, UsageError
from chunkstore.format.byte_ranges import join_ranges
from chunkstore.format.imported import ShardFacts, Source
from chunkstore.format.limits import MAX_FIELDS, MAX_KEY, MAX_NAME, MAX_SEGMENT_ROWS
from chunkstore.format.names import encode_text
from chunkstore.format.records import Blob, checksum
from chunkstore.format.residue import BLOCK, is_tar_header, pack_frame, pack_raw
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Tar
from chunkstore.ingest.sample_ids import MAX_VALUE, IdSource, SampleIds
from chunkstore.ingest.shard_streams import OpenShard, open_shard
from chunkstore.ingest.shards import Shard
from chunkstore.jobs.receipts import Outcome
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.units import Unit
from chunkstore.progress import counted
from chunkstore.read.tar_locations import location_of
from chunkstore.tar.damage import PACK_AGAIN, TarDamage, quoted
from chunkstore.tar.headers import FILE, HARD_LINK, SYMLINK, Member, expand_sparse
from chunkstore.tar.links import links_in
from chunkstore.tar.samples import Grouper, field_of, is_explosion, split_names
from chunkstore.tar.scanner import MemberBatch, Scanner
from chunkstore.write.in_place import TarColumnWriter
from chunkstore.write.segment_writer import SegmentWriter

_SHARD_COST = 1 << 20
"""What a shard costs beyond its bytes, in bytes."""
_UNKNOWN_SIZE = 256 << 20
_UNCOPIED_FROM = 16 << 10
_RESIDUE_BLOB = 4 << 20

_LARGE_MEAN = 2 << 10
_LARGE_TEXT_MEAN = 16 << 10
"""In place, a field stays in a shard if its first values there are this large, on average."""
_TEXT = ("cls", "json", "txt", "text", "transcript", "caption", "yaml", "xml", "csv", "mp", "msgpack")
_LARGE_VALUE = 64 << 10
"""A value this large stays there whatever its field does."""


@dataclass(frozen=True)
class Rules:
    """What decides the samples that a shard gives."""

    key_split: Literal["first", "last"]
    fields: tuple[str, ...] | None
    prefix: bool
    on_error: Literal["raise", "skip", "salvage"]
    in_place: bool = False
    id_from: IdSource | None = None


def facts_of(shard: Shard, rules: Rules) -> ShardFacts:
    """What a later import compares, to tell whether it has this shard already."""
    assert shard.stat
    fields = None if rules.fields is None else list(rules.fields)
    recorded: list[object] = [rules.key_split, fields, rules.prefix]
    if rules.id_from:
        recorded.append(str(rules.id_from))
    return ShardFacts(origin=shard.origin, size=shard.stat.size, stamp=shard.stat.stamp, rules=recorded)


def cannot_stay(shard: Shard, cause: str) -> UsageError:
    return UsageError(
        f"{shard.label} {cause}, so it cannot be indexed in place. Leave out in_place=True, and the ordinary "
        "import copies its values."
    )


@dataclass(frozen=True)
class ShardUnit(Unit):
    """One shard. The `facts` of its outcome are the digest of the plain tar, if that is whole."""

    shard: Shard
    rules: Rules

    @property
    def identity(self) -> object:
        return self.shard.origin, self.shard.name

    @property
    def amount(self) -> int | None:
        return self.shard.stat.size if self.shard.stat else None

    @property
    def weight(self) -> int:
        return _SHARD_COST + (_UNKNOWN_SIZE if self.amount is None else self.amount)

    def stamp(self) -> object:
        stat = self.shard.stat
        return (stat.size, stat.stamp) if stat and stat.stamp else None

    def write(self, writer: SegmentWriter, report: Report) -> Outcome:
        shard = self.shard
        rules = self.rules
        location = location_of(shard.place, writer.folder.uploader.storage) if rules.in_place else None
        unpacker = _Unpacker(shard, rules, writer, location)
        facts = facts_of(shard, rules)
        try:
            with open_shard(shard, report) as opened:
                residue = unpacker.run(opened)
            _check_unchanged(shard)
        except TarDamage as damage:
            if rules.on_error == "raise":
                raise ShardError(damage.describe(shard.label)) from None
            residue = None
            facts = replace(facts, damaged=rules.on_error)
            outcome = self._salvaged(unpacker, damage)
        else:
            stream = opened.stream
            digest = stream.digest()
            facts = replace(facts, digest=digest, plain_size=stream.size, compression=stream.compression)
            rows = writer.rows - unpacker.first_row
            outcome = Outcome(rows, stream.size, unpacker.skipped, unpacker.lost_links(), digest)
        facts = replace(facts, location=encode_text(location or ""), in_place=unpacker.has_left_values)
        writer.sources.append(Source(shard.name, unpacker.first_row, outcome.samples, 0, residue, facts))
        return outcome

    def _salvaged(self, unpacker: _Unpacker, damage: TarDamage) -> Outcome:
        problem = f"{self.shard.label} {damage.cause}"
        rows = unpacker.sound_rows
        if self.rules.on_error != "salvage" or not damage.prefix_is_sound or not rows:
            return Outcome(0, errors=(encode_text(f"{problem}; it was left out."),))
        error = encode_text(f"{problem}; its first {rows:,} samples were kept.")
        return Outcome(rows, 0, unpacker.skipped, (error, *unpacker.lost_links()))


def _check_unchanged(shard: Shard) -> None:
    """A download sees a change by itself."""
    if shard.is_piped:
        return
    files = shard.place.files()
    if not files.remote and files.stat(shard.url) != shard.stat:
        raise TarDamage(
            "changed while it was being imported", "Wait until it is whole, and run the import again.", False
        )


class _Values(NamedTuple):
    """Members of a batch that are values: their indexes in it, their fields' codes, and their rows."""

    members: Ints
    codes: Ints
    rows: Ints

    def where(self, mask: np.ndarray) -> _Values:
        return _Values(self.members[mask], self.codes[mask], self.rows[mask])


class _Unpacker:
    """Moves one shard's values into a segment's columns, and all else into its residue."""

    def __init__(self, shard: Shard, rules: Rules, writer: SegmentWriter, location: str | None) -> None:
        """With the shard's `location`, its large values stay in it."""
        self.first_row = writer.rows
        self.sound_rows = 0
        """The samples that may be kept if the shard turns out to be damaged."""
        self.skipped = 0
        self._lost_links = 0
        self._shard = shard
        self._rules = rules
        self._writer = writer
        self._grouper = Grouper()
        self._codes: dict[str, int] = {}
        """Numbers the fields in order of first appearance."""
        self._uses: Counter[str] = Counter()
        self._keeps_every_value = True
        self._frames: list[bytes] = []
        self._residue: list[Blob] = []
        self._location = location
        self._tar: Tar | None = None
        self._stays: dict[str, bool] = {}
        """For each field, whether all its values stay in the shard."""
        self._tar_columns: dict[str, TarColumnWriter] = {}
        self._prefix = encode_text(shard.name) + b"/" if rules.prefix else b""
        self._ids = SampleIds(rules.id_from, self._prefix) if rules.id_from else None

    @property
    def has_left_values(self) -> bool:
        return bool(self._tar_columns)

    def lost_links(self) -> tuple[bytes, ...]:
        if not self._lost_links:
            return ()
        links = counted(self._lost_links, "link")
        return (encode_text(f"{self._shard.label} has {links} to what is not in it, left out."),)

    def run(self, opened: OpenShard) -> tuple[Blob, ...] | None:
        """Returns the residue, if the shard can be restored. Raises `TarDamage`."""
        if self._ids is None:
            return self._unpack(opened)
        try:
            residue = self._unpack(opened)
        finally:
            self._writer.add_keys(self._ids.keys())
            lacking = self._ids.first_without_id()
            self.sound_rows = min(self.sound_rows, lacking)
        if lacking < len(self._ids):
            raise self._ids.damage(lacking)
        return residue

    def _unpack(self, opened: OpenShard) -> tuple[Blob, ...] | None:
        scanner = Scanner(opened.stream, widens=self._location is not None)
        for batch in scanner:
            if self._location and not batch.offset:
                self._tar = self._describe_tar(self._location, opened, batch)
            try:
                self._add(batch, opened)
            except TarDamage as damage:
                if batch.streamed:
                    raise scanner.blame(damage) from None
                raise
            self.sound_rows = max(self._grouper.rows - 1, 0)
        if not self._keeps_every_value:
            return None
        self._flush_residue()
        return tuple(self._residue)

    def _describe_tar(self, location: str, opened: OpenShard, first: MemberBatch) -> Tar | None:
        if opened.stream.compression:
            raise cannot_stay(self._shard, f"is compressed with {opened.stream.compression}")
        header = first.data[:BLOCK].tobytes()
        if not is_tar_header(header):
            return None  # It begins with an empty archive, which a reader would not take for a tar.
        assert self._shard.stat and self._shard.stat.size
        return Tar(encode_text(location), self._shard.stat.size, checksum(header))

    def _add(self, batch: MemberBatch, opened: OpenShard) -> None:
        linked = self._resolve_links(batch, opened)
        values = self._start_samples(batch, linked)
        if values is None:
            self._keep_whole(batch)
            return
        fields = list(self._codes)
        if self._ids is not None and self._ids.field in self._codes:
            own = values.where(values.codes == self._codes[self._ids.field])
            batch = self._take_ids(self._ids, batch, own, lambda member: opened.links.read(linked[member]))
        if self._rules.fields is not None:
            is_wanted = np.array([name in self._rules.fields for name in fields])[values.codes]
            self._keeps_every_value &= bool(is_wanted.all())
            values = values.where(is_wanted)
        is_file = batch.members.kinds[values.members] == FILE
        for member, code, row in zip(*(column.tolist() for column in values.where(~is_file)), strict=True):
            self._stream(fields[code], row, opened.links.read(linked[member]))
        values = values.where(is_file)
        if batch.streamed and len(values.rows):
            self._add_streamed(batch, batch.streamed, fields[values.codes[0]], values.rows)
        else:
            self._add_window(batch, values, fields)

    def _take_ids(
        self,
        ids: SampleIds,
        batch: MemberBatch,
        values: _Values,
        read_link: Callable[[int], Iterator[memoryview]],
    ) -> MemberBatch:
        """Returns the batch, with a body that can still be read."""
        for member, row in zip(values.members.tolist(), values.rows.tolist(), strict=True):
            if batch.members.kinds[member] != FILE:
                ids.take(row, b"".join(map(bytes, read_link(member))))
            elif not batch.streamed:
                start = batch.members.headers[member] + BLOCK
                ids.take(row, batch.data[start : start + batch.members.sizes[member]].tobytes())
            elif batch.streamed.sparse or batch.members.sizes[member] > MAX_VALUE:
                ids.refuse(row, f"its {ids.field} is sparse, or over {MAX_VALUE >> 20} MiB")
            else:
                data = b"".join(map(bytes, batch.body))
                ids.take(row, data)
                batch = replace(batch, body=iter([memoryview(data)]))
        return batch

    def _resolve_links(self, batch: MemberBatch, opened: OpenShard) -> dict[int, Member]:
        """For each link that leads to a file of the shard, that file."""
        kinds = batch.members.kinds
        linked = {}
        for index, _, _ in links_in(batch):
            target = opened.links.resolve(batch.offset + int(batch.members.headers[index]))
            if target:
                linked[index] = target
        for index in np.flatnonzero((kinds == HARD_LINK) | (kinds == SYMLINK)).tolist():
            if index not in linked:
                self._pass_over_link(batch.members.names[index : index + 1])
        return linked

    def _pass_over_link(self, name: np.ndarray) -> None:
        """A link that leads out of the shard is a value that is missing, if it is named like one."""
        if not len(split_names(name, np.ones(1, bool), self._rules.key_split).chosen):
            return
        if self._rules.on_error == "raise":
            raise TarDamage(
                f"has a link, {quoted(bytes(name[0]))}, to something that is not in it",
                "Pack it again with tar's --dereference, or pass on_error='skip' to leave such members out.",
            )
        self._lost_links += 1

    def _start_samples(self, batch: MemberBatch, linked: dict[int, Member]) -> _Values | None:
        """Give each new sample of the batch its row, and return the members that are values, if any are."""
        kinds = batch.members.kinds
        has_content = kinds == FILE
        has_content[list(linked)] = True
        self.skipped += len(kinds)
        if not has_content.any():
            return None
        names = split_names(batch.members.names, has_content, self._rules.key_split)
        self.skipped -= len(names.chosen)
        if not len(names.chosen):
            return None
        codes = self._field_codes(names.spellings, names.codes)
        rows, openers = self._grouper.add(names, codes)
        if is_explosion(self._uses, self._grouper.rows):
            raise self._too_many_fields()
        self._add_keys(names.ids[openers].tolist(), batch)
        return _Values(names.chosen, codes, rows)

    def _field_codes(self, spellings: list[bytes], codes: Ints) -> Ints:
        """From the batch's own numbers for its spellings of fields, to the shard's numbers for the fields."""
        fields = list(map(field_of, spellings))
        counts = np.bincount(codes, minlength=len(fields)).tolist()
        known = len(self._codes)
        for name, count in zip(fields, counts, strict=True):
            self._uses[name] += count
        if len(self._uses) > known:
            for code in dict.fromkeys(codes.tolist()):
                self._codes.setdefault(fields[code], len(self._codes))
            self._check_fields(list(self._codes)[known:])
        return np.array([self._codes[name] for name in fields], np.int64)[codes]

    def _check_fields(self, new: list[str]) -> None:
        if len(self._codes) > MAX_FIELDS:
            raise self._too_many_fields()
        for name in new:
            if len(encode_text(name)) > MAX_NAME:
                raise TarDamage(f"has a field name of more than {MAX_NAME:,} bytes, {name!r:.60}", PACK_AGAIN)

    def _too_many_fields(self) -> SchemaError:
        remedy = "Rename its members."
        if self._rules.key_split == "first":
            remedy = "Its ids seem to hold dots: pass key_split='last'."
        return SchemaError(
            f"{self._shard.label} would give {len(self._codes):,} fields or more, such as "
            f"{list(self._codes)[-1]!r:.80}; the limit is {MAX_FIELDS:,}. {remedy}"
        )

    def _add_keys(self, keys: list[bytes], batch: MemberBatch) -> None:
        if self._prefix and self._ids is None:
            keys = [self._prefix + key for key in keys]
        may_be_too_long = batch.members.names.itemsize > MAX_KEY - 8192
        if may_be_too_long and max(map(len, keys), default=0) > MAX_KEY:
            raise TarDamage(
                f"has an id of more than {MAX_KEY:,} bytes, after byte {batch.offset:,}", PACK_AGAIN
            )
        if self.first_row + self._grouper.rows > MAX_SEGMENT_ROWS:
            limit = MAX_SEGMENT_ROWS * 15 // 16
            raise TarDamage(
                f"has too many samples by byte {batch.offset:,}: the limit is {limit:,}", "Split it."
            )
        if self._ids is None:
            self._writer.add_keys(keys)
        else:
            self._ids.start_samples(keys)

    def _add_window(self, batch: MemberBatch, values: _Values, fields: list[str]) -> None:
        starts = batch.members.headers[values.members] + BLOCK
        sizes = batch.members.sizes[values.members]
        for code in np.bincount(values.codes).nonzero()[0].tolist():
            own = values.codes == code
            self._add_values(fields[code], batch, values.rows[own], starts[own], sizes[own])
        if self._keeps_every_value:
            stored_names = list(map(encode_text, fields))
            self._keep(pack_frame(batch.data, starts, sizes, values.rows, values.codes, stored_names))

    def _add_values(self, field: str, batch: MemberBatch, rows: Ints, starts: Ints, sizes: Ints) -> None:
        if self._tar is None:
            self._copy_values(field, batch, rows, starts, sizes)
            return
        stays = self._which_stay(field, sizes)
        if stays.any():
            column = self._tar_column(field)
            column.add(
                self.first_row + rows[stays], batch.data.data, batch.offset, starts[stays], sizes[stays]
            )
        if not stays.all():
            self._copy_values(field, batch, rows[~stays], starts[~stays], sizes[~stays])

    def _which_stay(self, field: str, sizes: Ints) -> np.ndarray:
        if field not in self._stays:
            is_text = field.rpartition(".")[2] in _TEXT
            self._stays[field] = bool(sizes.mean() >= (_LARGE_TEXT_MEAN if is_text else _LARGE_MEAN))
        return (sizes >= _LARGE_VALUE) | self._stays[field]

    def _tar_column(self, field: str) -> TarColumnWriter:
        assert self._tar
        if field not in self._tar_columns:
            self._tar_columns[field] = self._writer.tar_column(field, self._tar)
        return self._tar_columns[field]

    def _copy_values(self, field: str, batch: MemberBatch, rows: Ints, starts: Ints, sizes: Ints) -> None:
        column = self._writer.named_column(field)
        total = int(sizes.sum())
        # A slice keeps its whole window in memory, which is worth it only for much of that window.
        if total >= _UNCOPIED_FROM * len(sizes) and 4 * total >= len(batch.data):
            window = batch.data.data
            spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
            column.add(self.first_row + rows, [window[start:end] for start, end in spans], sizes)
        else:
            column.add(self.first_row + rows, join_ranges(batch.data, starts, sizes).data, sizes)

    def _add_streamed(self, batch: MemberBatch, member: Member, field: str, rows: Ints) -> None:
        """One value that is too large for a window, or sparse."""
        pieces = batch.body
        if self._keeps_every_value and member.sparse:
            self._keep(pack_raw(batch.data))
            pieces = self._kept_too(pieces)
        elif self._keeps_every_value:
            end = np.array([len(batch.data)])
            zero = np.zeros(1, np.int64)
            self._keep(pack_frame(batch.data, end, zero, rows, zero, [encode_text(field)], padded=False))
        place = batch.offset + len(batch.data)
        stays = self._tar is not None and member.sparse is None
        self._stream(field, int(rows[0]), expand_sparse(member, pieces, place), place if stays else None)

    def _stream(self, field: str, row: int, pieces: Iterator[memoryview], place: int | None = None) -> None:
        """With the value's `place` in the shard, it stays there."""
        sound_rows = self.sound_rows
        self.sound_rows = min(sound_rows, row)
        if place is None:
            self._writer.named_column(field).add_stream(self.first_row + row, pieces)
        else:
            self._tar_column(field).add_stream(self.first_row + row, place, pieces)
        self.sound_rows = sound_rows

    def _kept_too(self, pieces: Iterator[memoryview]) -> Iterator[memoryview]:
        for piece in pieces:
            self._keep(pack_raw(piece))
            yield piece

    def _keep_whole(self, batch: MemberBatch) -> None:
        if self._keeps_every_value:
            self._keep(pack_raw(batch.data))
            for piece in batch.body:
                self._keep(pack_raw(piece))

    def _keep(self, frame: bytes) -> None:
        self._frames.append(frame)
        if sum(map(len, self._frames)) >= _RESIDUE_BLOB:
            self._flush_residue()

    def _flush_residue(self) -> None:
        if self._frames:
            self._residue.append(self._writer.folder.add_blob(b"".join(self._frames)))
            self._frames = []
