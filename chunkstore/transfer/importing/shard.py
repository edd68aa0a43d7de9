"""Moves one shard's samples into a segment."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from chunkstore.errors import SchemaError
from chunkstore.format.byte_ranges import join_ranges
from chunkstore.format.limits import MAX_FIELDS, MAX_KEY, MAX_NAME, MAX_SEGMENT_ROWS
from chunkstore.format.names import encode_text
from chunkstore.format.records import Blob
from chunkstore.format.residue import pack_frame, pack_raw
from chunkstore.format.rows import Ints
from chunkstore.tar.damage import PACK_AGAIN, TarDamage
from chunkstore.tar.headers import BLOCK, FILE, FOLDER, Member, expand_sparse
from chunkstore.tar.links import links_in
from chunkstore.tar.samples import Grouper, field_of, is_explosion, split_names
from chunkstore.tar.scanner import Batch, Scanner
from chunkstore.transfer.importing.opening import OpenShard
from chunkstore.transfer.sources import Shard
from chunkstore.write.segment_writer import SegmentWriter

_UNCOPIED_FROM = 16 << 10
_RESIDUE_BLOB = 4 << 20


@dataclass(frozen=True)
class Rules:
    """What decides the samples that a shard gives."""

    key_split: Literal["first", "last"]
    fields: tuple[str, ...] | None
    prefix: bool
    on_error: Literal["raise", "skip", "salvage"]


class ShardCopy:
    def __init__(self, shard: Shard, rules: Rules, writer: SegmentWriter) -> None:
        self._shard, self._rules, self._writer = shard, rules, writer
        self.start = writer.rows
        self._grouper = Grouper()
        self._codes: dict[str, int] = {}
        self._uses: Counter[str] = Counter()
        self._frames: list[bytes] = []
        self._blobs: list[Blob] = []
        self.skipped = self.strange = 0
        """Members that are not samples; and those of them that are links or devices."""
        self.whole = True
        """Whether every value was kept."""
        self.sound_rows = 0
        """The samples that may be kept if the shard turns out to be damaged."""

    def run(self, opened: OpenShard) -> tuple[Blob, ...] | None:
        """Returns the residue, if the shard can be restored. Raises `TarDamage`."""
        self._opened, self._scanner = opened, Scanner(opened.stream)
        for batch in self._scanner:
            try:
                self._add(batch)
            except TarDamage as damage:
                raise self._scanner.blame(damage) if batch.streamed else damage from None
            self.sound_rows = max(self._grouper.rows - 1, 0)
        if not self.whole:
            return None
        self._flush_residue()
        return tuple(self._blobs)

    def _keep(self, frame: bytes) -> None:
        self._frames.append(frame)
        if sum(map(len, self._frames)) >= _RESIDUE_BLOB:
            self._flush_residue()

    def _flush_residue(self) -> None:
        if self._frames:
            self._blobs.append(self._writer.folder.add_blob(b"".join(self._frames)))
            self._frames = []

    def _add(self, batch: Batch) -> None:
        members = batch.members
        linked = self._resolve_links(batch)
        eligible = members.kinds == FILE
        eligible[list(linked)] = True
        self.strange += int((~eligible & (members.kinds != FOLDER)).sum())
        names = split_names(members.names, eligible, self._rules.key_split) if eligible.any() else None
        self.skipped += len(eligible) - (len(names.chosen) if names else 0)
        if names is None or not len(names.chosen):
            self._keep_raw(batch)
            return
        codes = self._field_codes(names.spellings, names.codes)
        rows, openers = self._grouper.add(names, codes)
        if is_explosion(self._uses, self._grouper.rows):
            raise self._too_many_fields()
        self._add_keys(names.ids[openers].tolist(), batch)
        chosen, fields = names.chosen, list(self._codes)
        if self._rules.fields is not None:
            wanted = np.array([name in self._rules.fields for name in fields])[codes]
            self.whole &= bool(wanted.all())
            chosen, codes, rows = chosen[wanted], codes[wanted], rows[wanted]
        own = members.kinds[chosen] == FILE
        for index, code, row in zip(
            *(column[~own].tolist() for column in (chosen, codes, rows)), strict=True
        ):
            self._stream(fields[code], row, self._opened.links.read(linked[index]))
        chosen, codes, rows = chosen[own], codes[own], rows[own]
        starts, sizes = members.headers[chosen] + BLOCK, members.sizes[chosen]
        if batch.streamed and len(chosen):
            self._add_streamed(batch, batch.streamed, fields[codes[0]], rows)
            return
        for code in np.bincount(codes).nonzero()[0].tolist():
            same = codes == code
            self._add_values(fields[code], batch.data, rows[same], starts[same], sizes[same])
        if self.whole:
            self._keep(pack_frame(batch.data, starts, sizes, rows, codes, list(map(encode_text, fields))))

    def _resolve_links(self, batch: Batch) -> dict[int, Member]:
        targets = (
            (index, self._opened.links.resolve(batch.offset + int(batch.members.headers[index])))
            for index, _, _ in links_in(batch)
        )
        return {index: target for index, target in targets if target}

    def _keep_raw(self, batch: Batch) -> None:
        if self.whole:
            self._keep(pack_raw(batch.data))
            for piece in batch.body:
                self._keep(pack_raw(piece))

    def _field_codes(self, spellings: list[bytes], codes: Ints) -> Ints:
        """Number the fields in order of first appearance."""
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

    def _too_many_fields(self) -> SchemaError:
        dots = "Its ids seem to hold dots: pass key_split='last'."
        return SchemaError(
            f"{self._shard.label} would give {len(self._codes):,} fields or more, such as "
            f"{list(self._codes)[-1]!r:.80}; the limit is {MAX_FIELDS:,}. "
            + (dots if self._rules.key_split == "first" else "Rename its members.")
        )

    def _check_fields(self, new: list[str]) -> None:
        if len(self._codes) > MAX_FIELDS:
            raise self._too_many_fields()
        for name in new:
            if len(encode_text(name)) > MAX_NAME:
                raise TarDamage(f"has a field name of more than {MAX_NAME:,} bytes, {name!r:.60}", PACK_AGAIN)

    def _add_keys(self, keys: list[bytes], batch: Batch) -> None:
        if self._rules.prefix:
            prefix = encode_text(self._shard.name) + b"/"
            keys = [prefix + key for key in keys]
        if batch.members.names.itemsize > MAX_KEY - 8192 and max(map(len, keys), default=0) > MAX_KEY:
            raise TarDamage(
                f"has an id of more than {MAX_KEY:,} bytes, after byte {batch.offset:,}", PACK_AGAIN
            )
        if self._writer.rows + len(keys) > MAX_SEGMENT_ROWS:
            raise TarDamage(
                f"has too many samples by byte {batch.offset:,}: "
                f"the limit is {MAX_SEGMENT_ROWS * 15 // 16:,}",
                "Split it.",
            )
        self._writer.add_keys(keys)

    def _add_values(self, field: str, data: np.ndarray, rows: Ints, starts: Ints, sizes: Ints) -> None:
        total = int(sizes.sum())
        # A view keeps its whole window in memory, which is worth it only for much of that window.
        if total >= _UNCOPIED_FROM * len(sizes) and 4 * total >= len(data):
            view = data.data
            values = [
                view[start : start + size]
                for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
            ]
            self._writer.byte_column(field).add(rows + self.start, values, sizes)
        else:
            self._writer.byte_column(field).add(
                rows + self.start, join_ranges(data, starts, sizes).data, sizes
            )

    def _stream(self, field: str, row: int, pieces: Iterator[memoryview]) -> None:
        sound, self.sound_rows = self.sound_rows, min(self.sound_rows, row)
        self._writer.byte_column(field).add_stream(self.start + row, pieces)
        self.sound_rows = sound

    def _add_streamed(self, batch: Batch, member: Member, field: str, rows: Ints) -> None:
        def kept_too() -> Iterator[memoryview]:
            for piece in batch.body:
                self._keep(pack_raw(piece))
                yield piece

        pieces = batch.body
        if self.whole and member.sparse:
            self._keep(pack_raw(batch.data))
            pieces = kept_too()
        elif self.whole:
            end = np.array([len(batch.data)])
            self._keep(
                pack_frame(batch.data, end, end * 0, rows, end * 0, [encode_text(field)], padded=False)
            )
        self._stream(field, int(rows[0]), expand_sparse(member, pieces, batch.offset + len(batch.data)))
