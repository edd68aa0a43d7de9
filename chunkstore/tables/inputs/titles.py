"""Tells the titles of delimited text from a first row of data, and names the columns."""

from __future__ import annotations

import re

from chunkstore.codecs.media import medium_of_name
from chunkstore.errors import SchemaError
from chunkstore.format.manifest import KEY

ROW_NUMBER = "\0"
"""Stands for the name of a column that only numbers the rows."""

_VALUE = re.compile(
    r"[+-]?[0-9][0-9.,:/T -]*|\w+://.*|.*/.*\.\w{2,4}|(\S+ ){3,}\S+[.!]|.{120,}", re.IGNORECASE | re.DOTALL
)
"""A number, a date, a URL, a path or a sentence."""
_DIGITS = re.compile("[0-9]+")


def check_are_titles(titles: list[str], rows: list[list[str]], where: str) -> None:
    """Refuse a first row that looks like data, which would be lost if it were taken for titles."""
    if KEY in map(str.lower, titles):
        return
    if titles and re.match("#.", titles[0]) and rows and not any(map(_VALUE.fullmatch, rows[0])):
        raise SchemaError(
            f"{where} may be a comment or the columns' titles. If it is a comment, remove it. If these are "
            f"its titles, pass names={titles!r:.200}."
        )
    # pandas numbers the columns that have no names.
    numbers = [title for title in titles if title.isdecimal()]
    are_counted = numbers == list(map(str, range(len(numbers)))) and (len(numbers) > 2 or not titles[0])
    for place, title in enumerate(titles):
        below = [row[place].strip() for row in rows if place < len(row) and row != titles]
        if title and not (are_counted and title.isdecimal()) and _is_data(title, below):
            raise SchemaError(
                f"{where} should have the columns' titles, but {title!r:.60} looks like data. If the file "
                "has no header, name its columns with names=. If these are its titles, give them as names=."
            )


def _is_data(title: str, below: list[str]) -> bool:
    if _VALUE.fullmatch(title) or below.count(title) > 1:
        return True
    if medium_of_name(title) and "." in title and below and all(map(medium_of_name, below)):
        return True
    # Such as clip-001 above clip-002.
    shapes = {_DIGITS.sub("0", cell) for cell in (title, *below)}
    return bool(below) and len(shapes) == 1 and bool(_DIGITS.search(title))


def names_of_columns(titles: list[str], rows: list[list[str]]) -> list[str]:
    """A first column with no title is the index of pandas or R: the rows' numbers, or else their ids."""
    first_cells = [row[0].strip() for row in rows]
    if titles[0] or not any(first_cells):
        return titles
    if all(re.fullmatch("0|[1-9][0-9]*", cell) for cell in first_cells):
        return [ROW_NUMBER, *titles[1:]]
    return titles if KEY in map(str.lower, titles) else [KEY, *titles[1:]]
