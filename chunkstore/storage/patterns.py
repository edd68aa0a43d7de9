"""What a pattern stands for: its variables, braces, ranges and wildcards."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import islice

from braceexpand import braceexpand

from chunkstore.errors import UsageError
from chunkstore.storage import paths
from chunkstore.storage.urls import scheme_of

MAX_SHARDS = 2_000_000

ListFolder = Callable[[str], dict[str, bool]]
"""Gives the names in a folder, and whether each is a folder."""

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_WILDCARD = re.compile(r"[*?[]")
# [0-9] is a set of characters. [0..9] and [0-12] would be senseless ones.
_BRACKET_RANGE = re.compile(r"\[(?![0-9]-[0-9]\])([0-9]+)(?:\.\.|-)([0-9]+)\]")
# A range or a list of numbers in another notation, which a glob would take for a set of single digits.
_NUMBERS_IN_BRACKETS = re.compile(r"\[\s*[0-9]+(?:[\s.,:;~\u2026\u2013\u2014-]+[0-9]+)+\s*\]")
_SET_OF_DIGITS = re.compile(r"\[(?:[0-9-]+|\s*[0-9](?:-[0-9])?(?:[,\s]+[0-9](?:-[0-9])?)+\s*)\]")
_NUMBER_RANGE = re.compile(r"\{(-?[0-9]+)\.\.(-?[0-9]+)(?:\.\.-?([0-9]+))?\}")
_ENDING = re.compile(r"(\.tar)?\.[a-z][a-z0-9]*$", re.IGNORECASE)
# Control characters, which no pattern has, carry marks through the expansion.
_MARKED_SIZE = re.compile("\2([0-9]+)\3")
_UNMARK = str.maketrans({"\0": "{", "\1": "}"})


def with_variables(text: str) -> str:
    """Replace each `${NAME}` with the value of `WDS_NAME`, if that is set."""
    return _VARIABLE.sub(lambda match: os.environ.get(f"WDS_{match[1]}", match[0]), text)


def first_variable(text: str) -> str | None:
    match = _VARIABLE.search(text)
    return match[1] if match else None


def with_brace_ranges(text: str) -> str:
    return _BRACKET_RANGE.sub(r"{\1..\2}", text)


def with_literal_ranges(text: str) -> str:
    """The pattern for names that themselves hold what looks like a range, as `photos[2019-2020]` does."""
    if not has_wildcard(text):
        return text
    return _BRACKET_RANGE.sub(lambda match: "[[]" + match[0][1:], text)


def expand_braces(pattern: str) -> list[str]:
    # In a command, ${NAME} is the shell's.
    marked = re.sub(r"\$\{([^{}]*)\}", "$\0\\1\1", pattern)
    try:
        count = _count_expansions(marked)
    except ValueError:  # The braces do not balance.
        return [pattern]
    if count > MAX_SHARDS:
        raise UsageError(f"The pattern stands for more than {MAX_SHARDS:,} shards. Check its braces.")
    return [text.translate(_UNMARK) for text in braceexpand(marked, escape=False)]


def _count_expansions(pattern: str) -> int:
    """Counts without expanding the ranges, each of which `braceexpand` would hold whole in memory."""

    def marked_size(match: re.Match[str]) -> str:
        step = int(match[3] or 1) or 1
        return f"\2{abs(int(match[2]) - int(match[1])) // step + 1}\3"

    alternatives = braceexpand(_NUMBER_RANGE.sub(marked_size, pattern), escape=False)
    count = 0
    for text in islice(alternatives, MAX_SHARDS + 1):
        count += math.prod(map(int, _MARKED_SIZE.findall(text)))
    return count


def without_ending(text: str) -> str:
    """The same for `a.tar`, `a.tgz` and `a.tar.gz`."""
    return _ENDING.sub("", text)


def has_wildcard(text: str) -> bool:
    """A web server cannot be listed, and its `?` starts a query."""
    return bool(_WILDCARD.search(text)) and not scheme_of(text).startswith("http")


def glob(pattern: str, list_folder: ListFolder) -> list[str]:
    """The files that match, in natural order."""
    parts = paths.with_slashes(pattern).split("/")
    first = next(at for at, part in enumerate(parts) if _WILDCARD.search(part))
    root = "/".join(parts[:first]) + "/" if first else "."
    return sorted(set(_matches(root, parts[first:], list_folder)), key=paths.natural)


def _fits(name: str, part: str) -> bool:
    if name == part:
        return True
    if not fnmatchcase(name, part):
        return False
    for numbers in _NUMBERS_IN_BRACKETS.findall(part):
        if not _SET_OF_DIGITS.fullmatch(numbers):
            raise UsageError(
                f"In {part!r}, {numbers} would match just one character, and so miss shards. Write a range "
                "as {0..12}, or a list as {1,2,10}."
            )
    return True


def _matches(folder: str, parts: list[str], list_folder: ListFolder) -> Iterator[str]:
    head, *rest = parts
    if head in ("", ".", "..") and rest:
        yield from _matches(paths.join(folder, head), rest, list_folder)
        return
    if head == "**":
        yield from _matches(folder, rest or ["*"], list_folder)
    for name, is_folder in list_folder(folder).items():
        if name.startswith(".") and not head.startswith("."):
            continue
        child = paths.join(folder, name)
        if head == "**":
            if is_folder and not os.path.islink(child):
                yield from _matches(child, parts, list_folder)
        elif _fits(name, head):
            if is_folder and rest:
                yield from _matches(child, rest, list_folder)
            elif not is_folder and not rest:
                yield child
