"""The library's messages, in words for the page."""

import re

from chunkstore.display.text import printable

_FLAGS = {
    "source_root=": "--source-root",
    "source_options=": "--source-option",
    "storage_options": "--storage-option",
    "`history`": "`chunkstore log`",
    "`repair`": "`chunkstore repair`",
}
_SENTENCE_END = re.compile(r"(?<=\.) +(?=[A-Z`])")
_PYTHON = re.compile(r"\b[a-z_]+=[^\s=]|\w\(\)|\b(cs|ds)\.\w|`[a-z_]+`")


def for_page(message: str) -> str:
    """Flags of `chunkstore view` stand for arguments, and advice that needs Python is left out."""
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    cause, *advice = _SENTENCE_END.split(message)
    return printable(" ".join([cause, *(own for own in advice if not _PYTHON.search(own))]), keep="\n")
