"""Keyed permutations that are computed for each position, never stored.

Saved loader states and shuffled exports depend on these exact numbers, so they must not change between
releases. Only integer arithmetic is used, which makes them the same on every machine and NumPy version.
"""

from __future__ import annotations

import hashlib
import operator

import numpy as np

# A Feistel network over a few bits is far from uniform, so short permutations sort hashes instead.
_MAX_SORTED = 1024
_ROUNDS = 8
_ROUNDS_ANY_LENGTH = 12

_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)
_ONE = np.uint64(1)
_HALF = np.uint64(32)
_POWERS_OF_FOUR = np.array([4**n for n in range(1, 32)], np.uint64)


def derive_key(*parts: int | str) -> int:
    """Hash the parts into a 64-bit key. Unlike a sum, it keeps (1, 2) apart from (2, 1)."""
    text = "".join(map(_spelled, parts))
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _spelled(part: int | str) -> str:
    if isinstance(part, str):
        return f"s{len(part)}:{part}"
    return f"i{operator.index(part)};"


def keyed_hash(values: np.ndarray, key: int) -> np.ndarray:
    """A uint64 for each integer, all different: the SplitMix64 stream that starts at `key`."""
    mixed = (values.astype(np.uint64) + _ONE) * np.uint64(_GOLDEN) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * _FIRST
    mixed = (mixed ^ (mixed >> np.uint64(27))) * _SECOND
    return mixed ^ (mixed >> np.uint64(31))


def permute(positions: np.ndarray, length: int, key: int, *, backward: bool = False) -> np.ndarray:
    """The entries at `positions` (one axis) of the permutation of `range(length)` that `key` picks.

    With `backward`, those of its inverse.
    """
    positions = np.asarray(positions, np.int64)
    _check_inside(positions, length)
    key = derive_key(key, length)
    if length <= _MAX_SORTED:
        table = np.argsort(keyed_hash(np.arange(length), key)).astype(np.int64)
        return (np.argsort(table) if backward else table)[positions]
    return _walk(positions, np.array([length], np.uint64), np.array([key], np.uint64), _ROUNDS, backward)


def permute_each(
    positions: np.ndarray, lengths: np.ndarray, keys: np.ndarray, *, backward: bool = False
) -> np.ndarray:
    """Look up each position in a permutation of its own length and key. Keys come from `keyed_hash`."""
    _check_inside(positions, lengths)
    return _walk(positions, lengths.astype(np.uint64), keys, _ROUNDS_ANY_LENGTH, backward)


def _check_inside(positions: np.ndarray, length: int | np.ndarray) -> None:
    # Cycle walking from outside the range may never end.
    if ((positions < 0) | (positions >= length)).any():
        raise IndexError("a position is outside the permutation")


def _walk(
    positions: np.ndarray, lengths: np.ndarray, keys: np.ndarray, rounds: int, backward: bool
) -> np.ndarray:
    """Cycle walking: encrypt again whatever lands past the end. `lengths` and `keys` may hold one entry."""
    values = _feistel(positions.astype(np.uint64), lengths, keys, rounds, backward)
    outside = np.flatnonzero(values >= lengths)
    while len(outside):
        own = outside if len(lengths) > 1 else slice(None)
        values[outside] = _feistel(values[outside], lengths[own], keys[own], rounds, backward)
        outside = outside[values[outside] >= lengths[own]]
    return values.view(np.int64)


def _feistel(
    values: np.ndarray, lengths: np.ndarray, keys: np.ndarray, rounds: int, backward: bool
) -> np.ndarray:
    """Permute a nearly square grid that just holds the length, so that few values land outside it.

    The width is a power of two and the height is any number. Rounds shift the rows and the columns in turn.
    They add, because a network that only XORs gives no odd permutation.
    """
    bits = np.maximum(np.searchsorted(_POWERS_OF_FOUR, lengths, side="right"), 1).astype(np.uint64)
    mask = (_ONE << bits) - _ONE
    height = (lengths + mask) >> bits
    row = values >> bits
    column = values & mask
    for number in reversed(range(rounds)) if backward else range(rounds):
        round_keys = keys + np.uint64(number * _GOLDEN % 2**64)
        unchanged = row if number % 2 else column
        mixed = unchanged + round_keys
        mixed *= _FIRST
        mixed ^= mixed >> _HALF
        mixed *= _SECOND
        mixed >>= _HALF
        if number % 2:
            column += -mixed if backward else mixed
            column &= mask
        else:
            mixed *= height
            mixed >>= _HALF
            row += height - mixed if backward else mixed
            # Modulo without a division: the difference wraps to a huge number where the row fits already.
            np.minimum(row, row - height, out=row)
    return (row << bits) | column
