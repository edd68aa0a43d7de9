"""Checks of the plain arguments that callers, mix files and saved states give."""

from __future__ import annotations

import math
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real

from chunkstore.errors import UsageError


def whole_number(name: str, value: object, least: int | None = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise UsageError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def weight(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise UsageError(f"{name} must be a number, 0 or more, not {value!r}.")
    return float(value)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}; not {value!r}.")


def suggest(typed: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that a mistyped one is closest to, whatever its case, if any is close."""
    spellings = {name.lower(): name for name in known}
    near = get_close_matches(str(typed).lower(), spellings, 1, cutoff)
    return spellings[near[0]] if near else None


def check_seed(seed: object) -> int | None:
    return None if seed is None else whole_number("shuffle_seed", seed, None)
