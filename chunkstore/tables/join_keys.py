"""The keys of a join: made comparable, spread over heaps that each fit in memory, and matched."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.errors import SchemaError
from chunkstore.format.key_runs import hash_keys
from chunkstore.format.rows import Ints
from chunkstore.tables.spills import Spill, by_heap

KEYS_AT_ONCE = 1 << 18

_PADDED = r"^0[0-9]+$"
_SPACES = "^ +| +$"
_ENDING = r"(?i)\.(jpe?g|png|webp|gif|bmp|tiff?|wav|flac|ogg|opus|mp3|m4a|mp4|mov|webm|mkv|avi)$"


class KeySide:
    """What has been seen of the samples' keys, or of the table's. All are compared as the bytes of text.

    Attributes:
        what: Names them in messages.
        first: One of them.
        padded: One such as `007`, if there is any.
    """

    def __init__(self, what: str) -> None:
        self.what = what
        self.first: Any = None
        self.padded: bytes | None = None
        self.has_numbers = False
        self.has_spaces = False
        self.has_endings = False

    def comparable(self, given: pa.Array | list[Any]) -> pa.Array:
        keys = self._of_values(given) if isinstance(given, list) else self._of_array(given)
        if self.first is None and keys.null_count < len(keys):
            self.first = keys.drop_null()[0]
        odd = keys.filter(pc.match_substring_regex(keys, f"{_PADDED}|{_SPACES}|{_ENDING}"))
        if len(odd):
            if self.padded is None and len(padded := odd.filter(pc.match_substring_regex(odd, _PADDED))):
                self.padded = padded[0].as_py()
            self.has_spaces = self.has_spaces or _has_any(odd, _SPACES)
            self.has_endings = self.has_endings or _has_any(odd, _ENDING)
        return keys

    def _of_array(self, keys: pa.Array) -> pa.Array:
        kind = keys.type
        try:
            # pandas makes floats of whole numbers that have gaps.
            if pa.types.is_floating(kind):
                keys = keys.cast(pa.int64())
            if pa.types.is_integer(keys.type):
                self.has_numbers = True
                keys = keys.cast(pa.large_string())
            return keys.cast(pa.large_binary())
        except pa.ArrowException:
            raise self._unfit(kind) from None

    def _of_values(self, values: list[Any]) -> pa.Array:
        keys: list[bytes | None] = []
        for value in values:
            if type(value) is int or (type(value) is float and value.is_integer()):
                self.has_numbers = True
                value = str(int(value))
            if value is not None and type(value) is not str:
                raise self._unfit(f"{value!r:.60}")
            keys.append(value and value.encode(errors="surrogatepass"))  # type: ignore[arg-type]
        return pa.array(keys, pa.large_binary())

    def _unfit(self, what: object) -> SchemaError:
        return SchemaError(f"{self.what} holds {what}, but a key must be text or a whole number.")

    def like(self, samples: KeySide, keys: pa.Array) -> pa.Array:
        """A file's keys without spaces around them, or endings such as `.jpg`, if no sample's has those."""
        if self.has_spaces and not samples.has_spaces:
            keys = pc.replace_substring_regex(keys, _SPACES, "")
        if self.has_endings and not samples.has_endings:
            keys = pc.replace_substring_regex(keys, _ENDING, "")
        return keys

    def check_beside(self, other: KeySide) -> None:
        """A number matches its own digits. Whether 7 is meant to match `007`, nobody can tell."""
        for numbers, texts in ((self, other), (other, self)):
            if numbers.has_numbers and texts.padded and not (numbers.padded and texts.has_numbers):
                raise SchemaError(
                    f"One of {self.what} and {other.what} holds numbers, and the other text such as "
                    f"{texts.padded.decode()!r}. Make both text, with the same zeros."
                )


def _has_any(keys: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(keys, pattern)).as_py())


def shown(key: pa.Scalar) -> str:
    return f"{key.as_py().decode(errors='replace')!r:.80}"


class KeyHeaps:
    """Keys, each with the number of its row or sample. Those that may be equal are in the same heap."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._spill = Spill()

    def add(self, keys: pa.Array, numbers: Ints) -> None:
        if keys.null_count:
            numbers = numbers[np.flatnonzero(keys.is_valid())]
            keys = keys.drop_null()
        for heap, places in by_heap(self._heaps_of(keys)):
            self._spill.add(heap, (keys.take(places), numbers[places]))

    def _heaps_of(self, keys: pa.Array) -> Ints:
        if self.count == 1:
            return np.zeros(len(keys), np.int64)
        plain = keys.to_numpy(zero_copy_only=False)
        for place in np.flatnonzero(_are_accented(keys)).tolist():
            plain[place] = _with_accents_apart(plain[place]).encode(errors="surrogateescape")
        return (hash_keys(plain, len(plain)) % np.uint64(self.count)).astype(np.int64)

    def parts(self, heap: int, most: float = np.inf) -> Iterator[tuple[pa.Array, Ints]]:
        """A heap's keys and numbers, in one part or more of about `most`."""
        keys = [pa.array([], pa.large_binary())]
        numbers = [np.zeros(0, np.int64)]
        count = 0
        for own_keys, own_numbers in self._spill.items(heap):
            if count >= most:
                yield pa.concat_arrays(keys), np.concatenate(numbers)
                del keys[1:], numbers[1:]
                count = 0
            keys.append(own_keys)
            numbers.append(own_numbers)
            count += len(own_keys)
        yield pa.concat_arrays(keys), np.concatenate(numbers)


def match(sample_keys: pa.Array, table_keys: pa.Array, rows: Ints, column: str) -> Ints:
    """The place among the table's keys of each sample's key, or -1."""
    # Codes count up in order of first appearance, so one pass finds both the repeats and the matches.
    codes = pa.concat_arrays([table_keys, sample_keys]).dictionary_encode().indices.to_numpy()
    is_repeat = codes[: len(rows)] != np.arange(len(rows))
    if is_repeat.any():
        second = int(is_repeat.argmax())
        raise SchemaError(
            f"The table has the {column} {shown(table_keys[second])} twice, in rows "
            f"{rows[codes[second]] + 1:,} and {rows[second] + 1:,}. Keep one row for each key."
        )
    return np.where(codes[len(rows) :] < len(rows), codes[len(rows) :], -1)


def _are_accented(keys: pa.Array) -> pa.Array:
    return pc.invert(pc.string_is_ascii(keys.view(pa.large_string())))


def _with_accents_apart(key: bytes) -> str:
    return unicodedata.normalize("NFD", key.decode(errors="surrogateescape"))


def accented(keys: pa.Array) -> set[str]:
    """Those of the keys that are not ASCII, in NFD. `é` may be one character or two, which look the same."""
    return set(map(_with_accents_apart, keys.filter(_are_accented(keys)).to_pylist()))
