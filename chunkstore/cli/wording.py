"""Puts the library's messages in the words of the command line: commands for functions, flags for arguments.

Messages are written once, for Python. Any public function, method or argument that one mentions is found
by its form, so a new message needs nothing here. Only a command that is not named after its function does.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping

import chunkstore as cs

_OTHER_FLAGS = {
    "storage_options": "storage_option",
    "source_options": "source_option",
    "executor": "scheduler",
    "attrs": "attr",
}
_OTHER_COMMANDS = {
    "import_tars": "import",
    "import_folder": "import",
    "import_tables": "import",
    "export_tars": "export",
    "export_tables": "export",
    "restore_tars": "restore",
    "history": "log",
    "saved_views": "info",
    "splits": "info",
    "field_names": "info",
    "keys": "ls",
}
_METHOD_FLAGS = {"select": "fields"}
_PUBLIC = {
    name for name in (*cs.__all__, *dir(cs.Dataset), *dir(cs.FieldReader), *dir(cs.Writer)) if name[0] != "_"
}

# Only a whole word counts, so that a path such as data/split=train is left alone. So is a quoted id.
_MENTION = re.compile(
    r"""(?<![^\s(])
    (?: (?P<quoted> '[^'\n]*' | "[^"\n]*" | `chunkstore\ [^`]*` )
      | (?P<tick>`)? (?P<owner>(?:chunkstore|cs|ds)?\.)? (?P<name>[a-z][a-z_]*)
        (?: (?P<call> (?: \( (?:[^()]|\([^()]*\))* \) (?:\.\w+(?=\())? )+ )
          | =(?P<value>"[^"]*"|'[^']*'|\{[^{}]*\}|\.\.\.|\w*)(?![\w/=])
          | (?=[\s,;:)`]|\.?$|\.\s) )
        (?(tick)`)
    )""",
    re.VERBOSE,
)


def reword(message: str, commands: Mapping[str, Callable[..., None]], own_options: Collection[str]) -> str:
    """`append=True` becomes `--append`, and `history` becomes `chunkstore log`."""
    all_options = {name for command in commands.values() for name in inspect.signature(command).parameters}

    def replace(match: re.Match[str]) -> str:
        name = match["name"]
        if match["quoted"]:
            return match[0]
        option = _OTHER_FLAGS.get(name, name)
        if match["value"] is not None:
            return _flag(option, match["value"]) if option in all_options else match[0]
        if "_" in option and option in own_options and not match["call"]:
            return _flag(option, "")
        # A bare word such as "open" is just English.
        is_code = match["tick"] or match["call"] or "_" in name or match["owner"] not in (None, ".")
        if not is_code or name not in _PUBLIC:
            return match[0]
        if _METHOD_FLAGS.get(name) in own_options:
            return _flag(_METHOD_FLAGS[name], "")
        command = _OTHER_COMMANDS.get(name, name.replace("_", "-"))
        if command in commands:
            return f"`chunkstore {command}`"
        return f"{match[0]} (in Python)"

    return _MENTION.sub(replace, message)


def _flag(option: str, value: str) -> str:
    name = option.replace("_", "-")
    if value in ("False", "None"):
        return f"--no-{name.removesuffix('-dir')}"
    if value in ("", "True"):
        return f"--{name}"
    pair = re.fullmatch(r"""\{["'](\w+)["']: ([^,]*)\}""", value)
    if pair:
        return f"--{name} {pair[1]}={pair[2]}"
    return f"--{name} " + re.sub(r"""^["']([\w./-]+)["']$""", r"\1", value)
