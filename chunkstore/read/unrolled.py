"""Functions that build samples, written out for a given number of fields.

A dict display takes half the time of a loop over the fields. The source is made of the templates here and
of running numbers: names, buffers and converters come in as arguments, so no stored text is ever compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

Form = Literal["bytes", "typed", "general"]

_ROW_READER = """
def make(unpack, table, width, start, slow, names, buffers, functions):
    ({names}), ({buffers}), ({functions}) = names, buffers, functions
    def read(position):
        {bounds} = unpack(table, (position - start) * width)
        if not end0:
            return slow(position)
        try:
            sample = {{name0: buffer0[start0:end0].decode(), {items}}}
        except ValueError:
            return slow(position)
        {removals}
        return sample
    return read
"""
_VALUES = {
    "bytes": "buffer{0}[start{0}:end{0}]",
    "typed": "function{0}(buffer{0}[start{0}:end{0}])",
    "general": "function{0}(position)",
}
_ZIPPER = """
def make(names, columns):
    ({names}) = names
    return ({{{items}}} for ({values}) in zip(*columns))
"""


def _each(template: str, numbers: range | list[int]) -> str:
    return "".join(template.format(number) for number in numbers)


def _compile(source: str) -> Callable[..., Any]:
    scope: dict[str, Any] = {}
    exec(source, scope)
    return scope["make"]


@lru_cache(maxsize=256)
def row_reader(forms: tuple[Form, ...]) -> Callable[..., Callable[[int], dict[str, Any]]]:
    """Makes readers of an id and of fields in these forms.

    A row of `table` has the start and the end of each value that is not general. It is zeros until `slow`
    has filled it.
    """
    numbered, everyone = list(enumerate(forms, 1)), range(len(forms) + 1)
    general = [number for number, form in numbered if form == "general"]
    return _compile(
        _ROW_READER.format(
            names=_each("name{0},", everyone),
            buffers=_each("buffer{0},", everyone),
            functions=_each("function{0},", everyone),
            bounds=_each("start{0},end{0},", [number for number in everyone if number not in general]),
            items="".join(f"name{number}: {_VALUES[form].format(number)}," for number, form in numbered),
            removals=_each("if sample[name{0}] is None: del sample[name{0}]\n        ", general),
        )
    )


@lru_cache(maxsize=256)
def zipper(count: int) -> Callable[..., Any]:
    """A function of names and as many columns, that yields `dict(zip(names, row))` for each row."""
    numbers = range(count)
    parts = {"names": "name{0},", "items": "name{0}: value{0},", "values": "value{0},"}
    return _compile(_ZIPPER.format(**{part: _each(template, numbers) for part, template in parts.items()}))
