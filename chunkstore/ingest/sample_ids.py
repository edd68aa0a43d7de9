"""An import's `id_from`: takes each sample's id from one of its values."""

from __future__ import annotations

from typing import NamedTuple

from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.extensions import DOCUMENTS, FORMATS, format_of_name
from chunkstore.errors import UsageError
from chunkstore.format.limits import MAX_KEY
from chunkstore.tar.damage import TarDamage, quoted

MAX_VALUE = 64 << 20
"""A value that is larger than this is not searched for an id."""

_REMEDY = "Check id_from=, or pass on_error='skip'."


class IdSource(NamedTuple):
    """A field, and the keys that lead to the id if the field holds JSON."""

    field: str
    keys: tuple[str, ...]

    @classmethod
    def parse(cls, text: object) -> IdSource:
        """A field's own name may have dots, so it ends at the first extension that has keys."""
        if not isinstance(text, str) or not all(text.split(".")):
            raise UsageError(f"id_from must be a field or a JSON key, such as 'json.uid'; not {text!r:.60}.")
        parts = text.split(".")
        for count, part in enumerate(parts, 1):
            if FORMATS.get(part.lower()) in DOCUMENTS:
                count += parts[count : count + 1] == ["gz"]
                return cls(".".join(parts[:count]).lower(), tuple(parts[count:]))
        return cls(text.lower(), ())

    def __str__(self) -> str:
        return ".".join((self.field, *self.keys))


class SampleIds:
    """The ids of one shard's samples, by row. A sample's members may be anywhere in it, so they come last."""

    def __init__(self, source: IdSource, prefix: bytes) -> None:
        self.field = source.field
        self._source = source
        self._prefix = prefix
        self._is_document = format_of_name(source.field) in DOCUMENTS
        # A label such as `007` is an id as it is written, and not as the number that it decodes to.
        self._decode = Decoder().for_field(source.field if self._is_document else _as_text(source.field))
        self._names: list[bytes] = []
        self._ids: dict[int, bytes] = {}
        self._refused: tuple[int, str] | None = None

    def __len__(self) -> int:
        return len(self._names)

    def start_samples(self, names: list[bytes]) -> None:
        self._names += names

    def take(self, row: int, data: bytes) -> None:
        """Find a sample's id in its value of the field."""
        try:
            self._ids[row] = self._prefix + self._id_in(data)
        except ValueError as error:
            self.refuse(row, str(error))

    def refuse(self, row: int, cause: str) -> None:
        if self._refused is None or row < self._refused[0]:
            self._refused = row, cause

    def _id_in(self, data: bytes) -> bytes:
        assert self._decode
        try:
            value = self._decode(data)
        except ValueError as error:
            raise ValueError(f"its {self.field} cannot be read ({error})") from None
        if not self._is_document:
            value = value.strip()
        for name in self._source.keys:
            value = value.get(name) if isinstance(value, dict) else None
        if value is None:
            raise ValueError("it is not there")
        if type(value) not in (str, int):
            raise ValueError(f"{value!r:.60} is neither text nor a whole number")
        key = str(value).encode()
        if not 0 < len(key) <= MAX_KEY - len(self._prefix):
            raise ValueError(f"an id must have 1 to {MAX_KEY:,} bytes, not {len(key):,}")
        return key

    def first_without_id(self) -> int:
        """Or the number of rows, if all have one."""
        return next((row for row in range(len(self)) if row not in self._ids), len(self))

    def damage(self, row: int) -> TarDamage:
        """Why the first row without an id has none."""
        cause = f"it has no {self.field}"
        if self._refused and self._refused[0] == row:
            cause = self._refused[1]
        return TarDamage(
            f"gives sample {quoted(self._names[row])} no id from {self._source}: {cause}", _REMEDY
        )

    def keys(self) -> list[bytes]:
        """A row that has no id will not be kept, and has its name until then."""
        return [self._ids.get(row, name) for row, name in enumerate(self._names)]


def _as_text(field: str) -> str:
    return "txt.gz" if field.endswith(".gz") else "txt"
