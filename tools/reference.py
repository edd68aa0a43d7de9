"""Writes docs/reference.md from the docstrings: `python -m tools.reference`."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Any

import chunkstore
import chunkstore.torch

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
_HEAD = """# Reference

Made from the docstrings by `python -m tools.reference`. The examples have `import chunkstore as cs` and
`import numpy as np`, the shards `shards/photos-00000{0,1}.tar`, and `photos`, their ten samples.
"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)
_SPECIAL_METHODS = ("__getitem__",)


def _signature(name: str, function: Any) -> str:
    """Without the types, whose names are the package's own."""
    parameters = []
    for own in inspect.signature(function).parameters.values():
        default = ... if isinstance(own.default, Enum) else own.default
        if own.name != "self":
            parameters.append(own.replace(annotation=own.empty, default=default))
    text = f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")
    return "```text\n" + textwrap.fill(text, 110, subsequent_indent="    ") + "\n```"


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```\n\n"
    body = re.sub(r"\n +", " ", body)
    if title in ("Returns", "Raises"):
        return f"{title}: {body}\n\n"
    items = (line.partition(": ") for line in body.splitlines())
    return "".join(f"- `{names.replace(', ', '`, `')}`: {text}\n" for names, _, text in items) + "\n"


def _prose(docstring: str) -> str:
    return _SECTION.sub(_section, docstring + "\n").strip()


def _tree_of(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _attributes(kind: type) -> Iterator[str]:
    """The annotated names that a class's docstring leaves out, each with the string that follows it."""
    listed = re.findall(r"^ +(\w+): ", kind.__doc__ or "", re.MULTILINE)
    for statement, after in pairwise([*_tree_of(kind).body, None]):
        name = ast.unparse(statement.target) if isinstance(statement, ast.AnnAssign) else "_"
        if not name.startswith("_") and name not in listed:
            is_explained = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            text = ": " + " ".join(after.value.value.split()) if is_explained else ""
            yield f"- `{name}`{text}"


def _class(name: str, kind: type) -> Iterator[str]:
    docstring = ast.get_docstring(_tree_of(kind)) or ""
    if "Args:" in docstring and not dataclasses.is_dataclass(kind):
        yield _signature(name, kind.__init__)
    yield _prose(docstring)
    members = vars(kind).items()
    shown = [(own, member) for own, member in members if not own.startswith("_") or own in _SPECIAL_METHODS]
    properties = [
        f"- `{own}`" + (f": {' '.join(member.__doc__.split())}" if member.__doc__ else "")
        for own, member in shown
        if isinstance(member, property)
    ]
    yield "\n".join([*_attributes(kind), *properties])
    for own, member in shown:
        if inspect.isfunction(member) and member.__doc__:
            yield f"#### {name}.{own}".replace("__", r"\_\_")
            yield _signature(own, member)
            yield _prose(inspect.cleandoc(member.__doc__))


def _group_of(thing: Any) -> str:
    if inspect.isfunction(thing):
        return "Functions"
    if issubclass(thing, Exception):
        return "Errors"
    return "Reports and records" if dataclasses.is_dataclass(thing) or issubclass(thing, tuple) else "Classes"


def render() -> str:
    public = {name: getattr(chunkstore, name) for name in chunkstore.__all__}
    public |= {f"torch.{name}": getattr(chunkstore.torch, name) for name in chunkstore.torch.__all__}
    blocks = [_HEAD.strip()]
    for group in ("Functions", "Classes", "Reports and records", "Errors"):
        names = [name for name, thing in public.items() if _group_of(thing) == group]
        blocks += [f"## {group}", ", ".join(f"[{name}](#{name.lower().replace('.', '')})" for name in names)]
        for name in names:
            blocks.append(f"### {name}")
            if inspect.isfunction(public[name]):
                blocks += [_signature(name, public[name]), _prose(inspect.cleandoc(public[name].__doc__))]
            else:
                blocks += _class(name, public[name])
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
