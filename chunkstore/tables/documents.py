"""JSON, msgpack, dicts and lists as a column of Arrow.

There are three ways to the same answer, and each leaves to the next what it does not take: Arrow's JSON
reader, msgspec, and the decoder of `Dataset.decode`, which alone reports errors.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from chunkstore.codecs.kinds import format_of
from chunkstore.errors import DecodeError
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints
from chunkstore.read.passes import Positions
from chunkstore.read.snapshot import Snapshot
from chunkstore.tables.arrow_columns import ArrowColumn
from chunkstore.tables.buffers import StoredValues
from chunkstore.tables.json_reader import as_lines, read_objects, readable_type
from chunkstore.tables.references import KeyPath, sql_name
from chunkstore.tables.settling import Settled, json_text

_QuickDecoder = msgspec.json.Decoder | msgspec.msgpack.Decoder

_DECODED_AT_ONCE = 2048
"""So few that their objects stay in the processor's cache."""
_ANY_OBJECT = msgspec.json.Decoder(msgspec.defstruct("AnyObject", [], gc=False))
"""It checks an object, and keeps nothing of it."""
QUICK_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)
_BROKEN = object()


class Fetched(NamedTuple):
    """A batch's documents, or some of them, with what could be done before their turn."""

    stored: StoredValues
    lines: StoredValues | None = None
    """What `as_lines` makes of them."""
    tried_type: pa.StructType | None = None
    objects: pa.StructArray | None = None
    """What `read_objects` made of them under `tried_type`."""

    def pieces(self) -> list[Fetched]:
        """There is at least one."""
        pieces = []
        for first in range(0, max(len(self.stored.values), 1), _DECODED_AT_ONCE):
            turns = slice(first, first + _DECODED_AT_ONCE)
            lines = None if self.lines is None else self.lines.piece(turns)
            pieces.append(Fetched(self.stored.piece(turns), lines))
        return pieces


class DocumentColumn(ArrowColumn):
    """Only the parts at `paths` are decoded, settled and given.

    Any thread may `fetch` a batch. The batches must then be settled or finished one at a time.
    """

    settles = True

    def __init__(
        self, snapshot: Snapshot, field: Field, paths: Collection[KeyPath] = ((),), skips_broken: bool = False
    ) -> None:
        """If it `skips_broken`, a document that cannot be decoded is null."""
        super().__init__(snapshot, field)
        self._skips_broken = skips_broken
        self.parts = {path: Settled() for path in sorted(paths) if not _is_inside_any(path, paths)}
        self._is_whole = () in self.parts
        self._is_json = format_of(field) == "json"
        self._decoder = self._quick_decoder(Any)
        self._number_decoder = None if self._is_whole else self._quick_decoder(int)
        self._readable_type: pa.StructType | None = None

    @property
    def type(self) -> pa.DataType:
        return _nest({path: pa.array([], part.type) for path, part in self.parts.items()}).type

    @property
    def parses_in_fetch(self) -> bool:
        """Only then do threads pay: msgspec holds the GIL."""
        return self._readable_type is not None

    def settle(self, positions: Positions) -> None:
        self.settle_fetched(self.fetch(positions))

    def read(self, positions: Positions) -> pa.Array:
        return self.finish(self.fetch(positions))

    def fetch(self, positions: Positions) -> Fetched:
        """It bets that the type will not have changed when the batch's turn comes."""
        return self.prepare(self._stored(positions))

    def prepare(self, stored: StoredValues) -> Fetched:
        """`fetch`, for documents that have been read."""
        lines = as_lines(stored) if self._is_json else None
        arrow_type = self._readable_type
        if lines is None or arrow_type is None:
            return Fetched(stored, lines)
        return Fetched(stored, lines, arrow_type, read_objects(lines, arrow_type))

    def settle_fetched(self, fetched: Fetched) -> None:
        if self._add_objects(fetched) is not None:
            return
        for piece in fetched.pieces():
            for path, values in self.values_at_paths(piece).items():
                self.parts[path].add(values)
        self._renew_readable_type()

    def finish(self, fetched: Fetched) -> pa.Array:
        objects = self._add_objects(fetched)
        if objects is not None:
            return fetched.stored.spread(objects)
        pieces = fetched.pieces()
        before = self._types()
        arrays = list(map(self._convert_piece, pieces))
        if len(pieces) > 1 and self._types() != before:
            arrays = list(map(self._convert_piece, pieces))
        self._renew_readable_type()
        return fetched.stored.spread(pa.concat_arrays(arrays))

    def _add_objects(self, fetched: Fetched) -> pa.StructArray | None:
        """The documents, if Arrow's reader gives them under today's type."""
        arrow_type = self._readable_type
        if arrow_type is None or fetched.lines is None:
            return None
        objects = fetched.objects
        if fetched.tried_type != arrow_type:
            objects = read_objects(fetched.lines, arrow_type)
        if objects is not None:
            self.parts[()].add_array(objects)
        return objects

    def _renew_readable_type(self) -> None:
        if self._is_json and self._is_whole:
            self._readable_type = readable_type(self.parts[()])

    def _types(self) -> list[object]:
        return [(part.type, part.json_text_paths()) for part in self.parts.values()]

    def _convert_piece(self, fetched: Fetched) -> pa.Array:
        numbers = self._as_whole_numbers(fetched)
        if numbers is not None:
            return _nest(numbers)
        found = self.values_at_paths(fetched)
        return _nest(
            {path: part.add_and_convert(found[path], self.stand_ins) for path, part in self.parts.items()}
        )

    def _as_whole_numbers(self, fetched: Fetched) -> dict[KeyPath, pa.Array] | None:
        if any(part.type != pa.int64() for part in self.parts.values()):
            return None
        numbers = self.whole_numbers(fetched)
        for path, own in (numbers or {}).items():
            self.parts[path].add_array(own)
        return numbers

    def whole_numbers(self, fetched: Fetched) -> dict[KeyPath, pa.Array] | None:
        """The parts, while every document has a whole number in each. The commonest condition is on sizes."""
        if self._number_decoder is None or not len(fetched.stored.values):
            return None
        found: dict[KeyPath, list[Ints]] = {path: [] for path in self.parts}
        try:
            for piece in fetched.pieces():
                records = _decode_all(self._number_decoder, piece)
                for path, own in found.items():
                    own.append(np.fromiter(map(_getter(path), records), np.int64, len(records)))
        except (*QUICK_ERRORS, TypeError, OverflowError):
            self._number_decoder = None
            return None
        return {path: pa.array(np.concatenate(own)) for path, own in found.items()}

    def json_texts(self, fetched: Fetched) -> pa.Array | list[str]:
        """Each document as JSON, or empty if it is broken and skipped. Objects alone come as an array."""
        stored = fetched.stored
        if self._is_json:
            with suppress(*QUICK_ERRORS):
                _decode_all(_ANY_OBJECT, fetched)
                return stored.values.cast(pa.string())
        documents = zip(stored.values.to_pylist(), self._documents(stored), strict=True)
        return [self._as_json(data, document) for data, document in documents]

    def _as_json(self, data: bytes, document: Any) -> str:
        if self._is_json:
            with suppress(*QUICK_ERRORS):
                _ANY_OBJECT.decode(data)
                return data.decode()
        return "" if document is _BROKEN else json_text(document)

    def _documents(self, stored: StoredValues) -> list[Any]:
        """By the general decoder, which also takes NaN, a BOM and gzip."""
        decode = self._general_decoder()
        documents = stored.values.to_pylist()
        for turn, data in enumerate(documents):
            try:
                documents[turn] = decode(data)
            except Exception as error:
                if not self._skips_broken:
                    raise self._broken(self._key(stored, turn), error) from error
                documents[turn] = _BROKEN
        return documents

    def _broken(self, key: str, error: Exception) -> DecodeError:
        test = f"json_valid({sql_name(self.field.name)})"
        return DecodeError(
            f"Cannot decode field {self.field.name!r} of sample {key!r}: {error or repr(error)}. Mend the "
            f"sample, or go on without such samples by the condition `{test}`, alone or as in "
            f"`{test} AND ...`."
        )

    def values_at_paths(self, fetched: Fetched) -> dict[KeyPath, list[Any]]:
        try:
            documents = _decode_all(self._decoder, fetched)
        except QUICK_ERRORS:
            documents = [None if own is _BROKEN else own for own in self._documents(fetched.stored)]
            return {path: [_part_at(document, path) for document in documents] for path in self.parts}
        if self._is_whole:
            return {(): documents}
        return {path: list(map(_getter(path), documents)) for path in self.parts}

    def _quick_decoder(self, leaf: Any) -> _QuickDecoder | None:
        if self._is_whole:
            return msgspec.json.Decoder() if self._is_json else None
        try:
            record = _record_type(list(self.parts), leaf)
        except ValueError:
            return None  # msgspec takes no key with a quote or a backslash in it.
        return (msgspec.json if self._is_json else msgspec.msgpack).Decoder(record)


def _decode_all(decoder: _QuickDecoder | None, fetched: Fetched) -> list[Any]:
    if decoder is None:
        raise ValueError("only the general decoder will do")
    if isinstance(decoder, msgspec.json.Decoder):
        if fetched.lines is not None:
            documents = decoder.decode_lines(fetched.lines.joined())
            if len(documents) == len(fetched.lines.values):
                return documents
        elif not fetched.stored.is_utf8():
            raise ValueError("msgspec does not look at the text that it skips")
    return list(map(decoder.decode, fetched.stored.values.to_numpy(zero_copy_only=False).tolist()))


def _is_inside_any(path: KeyPath, paths: Collection[KeyPath]) -> bool:
    return any(path[:depth] in paths for depth in range(len(path)))


def _attribute(key: str) -> str:
    return f"key_{key.encode().hex()}"


def _getter(path: KeyPath) -> attrgetter:
    return attrgetter(".".join(map(_attribute, path)))


def _record_type(paths: list[KeyPath], leaf: Any) -> Any:
    """The type into which msgspec decodes these parts of an object, skipping all the others."""
    fields = []
    keys = dict.fromkeys(path[0] for path in paths)
    for key in keys:
        rests = [path[1:] for path in paths if path[0] == key]
        if () in rests:
            fields.append((_attribute(key), leaf, None))
        else:
            inner = _record_type(rests, leaf)
            fields.append((_attribute(key), inner, msgspec.field(default_factory=inner)))
    return msgspec.defstruct("Parts", fields, rename={_attribute(key): key for key in keys}, gc=False)


def _part_at(value: Any, path: KeyPath) -> Any:
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def _nest(arrays: dict[KeyPath, pa.Array]) -> pa.Array:
    """The structs that have these arrays at these paths."""
    if () in arrays:
        return arrays[()]
    keys = list(dict.fromkeys(path[0] for path in arrays))
    children = [_nest({path[1:]: array for path, array in arrays.items() if path[0] == key}) for key in keys]
    return pa.StructArray.from_arrays(children, keys)
