"""`TextOptions`: what a caller may say of delimited text, where the file does not tell."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from chunkstore.errors import UsageError


class TextOptions(NamedTuple):
    names: tuple[str, ...] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quoted: bool | None = None

    @property
    def says_text(self) -> bool:
        """Whether a file of any name is meant to be delimited text."""
        return self.names is not None or self.delimiter is not None

    @classmethod
    def of(
        cls, names: Iterable[str] | None, delimiter: str | None, decimal: str | None, quoted: bool | None
    ) -> TextOptions:
        """Check what a caller gave."""
        if delimiter in ("\\t", "tab"):  # A tab is hard to type in a shell.
            delimiter = "\t"
        if delimiter is not None and (
            not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'
        ):
            raise UsageError(f"delimiter must be one character, such as ';' or '\\t'; not {delimiter!r:.60}.")
        if decimal not in (None, ".", ","):
            raise UsageError(f"decimal must be '.' or ',', not {decimal!r:.60}.")
        if quoted not in (None, True, False):
            raise UsageError(f"quoted must be True or False, not {quoted!r:.60}.")
        return cls(check_names("names", names), delimiter, decimal, quoted)


def check_names(option: str, given: Iterable[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"{option} must be a list of names such as ['url', 'caption'], not {given!r:.60}.")
    return names
