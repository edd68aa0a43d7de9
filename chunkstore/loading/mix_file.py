"""The syntax of mix files (`*.ds.yml`): bytes in, checked entries out."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import yaml

from chunkstore.checks import suggest
from chunkstore.errors import UsageError
from chunkstore.loading.sources import Sampling

MAX_BYTES = 16 << 20

_SPLITS = ("split_by_node", "split_by_worker")
_OF_TUNING = ("nworkers", "chunksize", "cachename", "cacheverbose")
"""Keys of webdataset's that change no sample."""
_ONLY_WITH = {"version": "url", "split": "url", "view": "url", "buckets": "shards"}
_SYNONYMS = {
    "weight": "probability",
    "prob": "probability",
    "path": "url",
    "urls": "shards",
    "epoch_size": "epoch",
    "sources": "datasets",
}
_OF_WHOLE_SHARDS = {
    "choose": "To take a part of the samples each epoch, write 'subsample: 0.25' or 'epoch: 20000'.",
    "resample": "To draw samples with replacement, write 'resampled: true', and 'epoch: 20000' for how many.",
}
# A space that only looks like one, where YAML needs a real one: in an indent, or about a key's colon.
_FALSE_SPACE = re.compile(
    r"(?:^[ \t-]*|(?:^[ \t-]*|[{,] *)\w+(?:: *)?)([\xa0\u2007\u202f\u3000])", re.MULTILINE
)
_NUMBER = re.compile(r"\+?(\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?")
_SIZE = re.compile(r"(.+?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Entry:
    """One item of `datasets`. `where` names it in messages."""

    where: str
    sampling: Sampling
    name: str | None = None
    url: str | None = None
    version: int | None = None
    split: str | None = None
    view: str | None = None
    fields: tuple[str, ...] | None = None
    shards: tuple[str, ...] = ()
    buckets: tuple[str, ...] = ("",)
    cachedir: str | None = None
    cachesize: int | None = None
    pack: Mapping[str, Any] | None = None
    """The arguments of `pack`."""


@dataclass(frozen=True)
class MixFile:
    entries: tuple[Entry, ...]
    prefix: str
    epoch: int | None


class _TextLoader(yaml.SafeLoader):
    """Leaves every value but null as text, for its key to interpret.

    YAML's own guesses misread what people write here: `1e6` is text, `010` is 8, and the name `no` is false.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return node


def parse_mix_file(data: bytes, name: str) -> MixFile:
    document = _load_yaml(data, name)
    if not isinstance(document, Mapping):
        raise UsageError(f"{name} is not a mix file: it needs the key 'datasets', with a list of entries.")
    top = _read_keys(document, _TOP_KEYS, name)
    if "datasets" not in top:
        raise UsageError(f"{name} needs the key 'datasets', with a list of entries.")
    buckets = top.get("buckets", ("",))
    numbered = enumerate(top["datasets"], 1)
    entries = tuple(_entry(item, f"{name}, entry {number}", buckets) for number, item in numbered)
    is_weighted = any(entry.sampling.weight is not None for entry in entries)
    for entry in entries:
        if is_weighted and entry.sampling.weight is None and entry.sampling.count is None:
            raise UsageError(
                f"{entry.where} has no 'probability', though others do. Give it one, or an 'epoch'."
            )
        if entry.sampling.weight is not None and entry.sampling.count is not None:
            raise UsageError(
                f"{entry.where}: 'epoch' fixes its count, so remove either that or 'probability'."
            )
    return MixFile(entries, top.get("prefix", ""), top.get("epoch"))


def _check_spaces(text: str, name: str) -> None:
    for number, line in enumerate(text.splitlines(), 1):
        match = _FALSE_SPACE.search(line.partition("#")[0])
        if match:
            kind = unicodedata.name(match[1]).lower()
            raise UsageError(
                f"{name}, line {number} has a {kind} (U+{ord(match[1]):04X}), as text that is copied from a "
                "web page often does. YAML does not take it for a space: type a plain one there."
            )


def _load_yaml(data: bytes, name: str) -> Any:
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is over {MAX_BYTES >> 20} MiB, so it is not a mix file.")
    _check_spaces(data.decode(json.detect_encoding(data), "replace"), name)
    try:
        return yaml.load(data, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(
            f"{name}{line} is not valid YAML: {error.problem}. Indent with spaces, give each key once, and "
            "put quotes around a value that starts with a brace or a star."
        ) from None
    except yaml.YAMLError as error:
        raise UsageError(f"{name} is not text in UTF-8: {str(error).splitlines()[0]}. Save it so.") from None
    except (RecursionError, ValueError, KeyError, AttributeError) as error:
        # PyYAML lets these out for deep nesting, and for a value that does not fit its explicit tag.
        raise UsageError(f"{name} is not a mix file: its YAML cannot be read ({error!r}).") from None


def _entry(item: object, where: str, buckets: tuple[str, ...]) -> Entry:
    if not isinstance(item, Mapping):
        raise UsageError(
            f"{where} must be keys with values, such as '- url: data/train', not {_shown(item)}."
        )
    if isinstance(item.get("name"), str):
        where += f" ({item['name']!r})"
    values = _read_keys(item, _ENTRY_KEYS, where)
    if ("url" in values) == ("shards" in values):
        raise UsageError(f"{where} needs either 'url', for a chunkstore dataset, or 'shards', for tars.")
    for key, needed in _ONLY_WITH.items():
        if key in values and needed not in values:
            raise UsageError(f"{where}: {key!r} goes only with {needed!r}. Remove it.")
    if "pack" in values:
        values["pack"] = _read_keys(values["pack"], _PACK_KEYS, f"{where}, 'pack'")
        if not {"tokens", "length"} <= values["pack"].keys():
            raise UsageError(
                f"{where}: 'pack' needs 'tokens' and 'length', as in {{tokens: ids, length: 2048}}."
            )
    values.setdefault("buckets", buckets)
    for key in _SPLITS:
        if not values.pop(key, True):
            raise UsageError(
                f"{where}: '{key}: false' asks for a copy of the samples in each process, but the loader "
                "gives each sample once. Remove it. For all of them on every rank, give the loader rank=0 "
                "and world_size=1."
            )
    for key in _OF_TUNING:
        values.pop(key, None)
    options = {key: values.pop(key) for key in vars(Sampling()) if key in values}
    sampling = Sampling(values.pop("probability", None), values.pop("epoch", None), **options)
    return Entry(where, sampling, **values)


def _read_keys(item: Mapping[Any, Any], readers: Mapping[str, Callable[[Any], Any]], where: str) -> Any:
    """Each key's value as its reader gives it. A key with no value counts as absent."""
    values = {}
    for key, value in item.items():
        if key not in readers:
            raise UsageError(f"{where} has an unknown key, {key!r}. {_suggestion(str(key), readers)}")
        if value is not None:
            try:
                values[key] = readers[key](value)
            except ValueError as wanted:
                raise UsageError(f"{where}: {key!r} must be {wanted}, not {_shown(value)}.") from None
    return values


def _suggestion(key: str, known: Mapping[str, Any]) -> str:
    if key in _OF_WHOLE_SHARDS:
        return f"In webdataset it counts whole shards, and a mix counts samples. {_OF_WHOLE_SHARDS[key]}"
    if key in _PACK_KEYS:
        return "It belongs in an entry's 'pack'."
    if key in _ENTRY_KEYS:
        return "It belongs in an entry of 'datasets'."
    if key in ("prefix", "datasets"):
        return "It belongs at the top level, not indented."
    nearest = suggest(key, [*known, *(synonym for synonym, name in _SYNONYMS.items() if name in known)], 0)
    return f"The nearest right one is {_SYNONYMS.get(str(nearest), nearest)!r}."


def _shown(value: object) -> str:
    # Aliases can make a list that is far larger in print than in the file.
    if isinstance(value, Mapping):
        return "a mapping (put quotes around a value in braces)"
    if isinstance(value, list):
        return "this list" if value else "an empty list"
    return repr(value)[:80]


# Each reader raises ValueError with what it wants.


def _as_text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("text")
    return value


def _as_texts(value: object) -> tuple[str, ...]:
    items: list[Any] = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, str) and "\0" not in item for item in items):
        raise ValueError("text or a list of texts")
    return tuple(items)


def _as_location(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a path or a URL")
    return _as_text(value)


def _as_shards(value: object) -> tuple[str, ...]:
    return tuple(map(_as_location, _as_texts(value)))


def _as_list(value: object) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise ValueError("a list of entries, each starting with '- '")
    return value


def _as_number(value: object, wanted: str) -> Fraction:
    if not isinstance(value, str) or not _NUMBER.fullmatch(value.strip()):
        raise ValueError(wanted)
    return Fraction(value.replace("_", ""))


def _as_weight(value: object) -> float:
    return float(_as_number(value, "a number, 0 or more, such as 0.25"))


def _as_fraction(value: object) -> float:
    wanted = "a fraction above 0 and at most 1, such as 0.25"
    number = _as_number(value, wanted)
    if not 0 < number <= 1:
        raise ValueError(wanted)
    return float(number)


def _as_count(value: object) -> int:
    wanted = "a whole number above 0, such as 20000 or 2e4"
    number = _as_number(value, wanted)
    # 20.000 is twenty thousand in much of the world.
    if number < 1 or number.denominator != 1 or str(value).endswith(".000"):
        raise ValueError(wanted)
    return int(number)


def _as_whole(value: object) -> int:
    if not isinstance(value, str) or not re.fullmatch(r"-?[0-9]{1,18}", value):
        raise ValueError("a whole number, such as 50256")
    return int(value)


def _as_mapping(value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("keys with values, such as {tokens: ids, length: 2048}")
    return value


def _as_flag(value: object) -> bool:
    if isinstance(value, str) and value.lower() in _FLAGS:
        return _FLAGS[value.lower()]
    return bool(_as_number(value, "true or false"))


def _as_size(value: object) -> int:
    wanted = "a size, such as 50e9, 50GB or 50GiB"
    match = isinstance(value, str) and _SIZE.fullmatch(value)
    if not match:
        raise ValueError(wanted)
    digits, unit, is_binary = match.groups()
    size = _as_number(digits, wanted)
    if unit:
        base = 1024 if is_binary else 1000
        power = "kmgt".index(unit.lower()) + 1
        size *= base**power
    return int(size)


def _as_buckets(value: object) -> tuple[str, ...]:
    return ("",) if value == [] else _as_texts(value)


_PACK_KEYS: dict[str, Callable[[Any], Any]] = {
    "tokens": _as_text,
    "length": _as_count,
    "labels": _as_text,
    "whole": _as_flag,
    **dict.fromkeys(("end_id", "pad_id", "seed"), _as_whole),
}
_TOP_KEYS: dict[str, Callable[[Any], Any]] = {
    "prefix": _as_text,
    "buckets": _as_buckets,
    "epoch": _as_count,
    "datasets": _as_list,
}
_ENTRY_KEYS: dict[str, Callable[[Any], Any]] = {
    "name": _as_text,
    "url": _as_location,
    "version": _as_count,
    "split": _as_text,
    "view": _as_text,
    "fields": _as_texts,
    "shards": _as_shards,
    "buckets": _as_buckets,
    "probability": _as_weight,
    "subsample": _as_fraction,
    "epoch": _as_count,
    "resampled": _as_flag,
    "shuffle": _as_flag,
    "epoch_shuffle": _as_flag,
    "cachedir": _as_location,
    "cachesize": _as_size,
    "pack": _as_mapping,
    **dict.fromkeys(_SPLITS, _as_flag),
    **dict.fromkeys(_OF_TUNING, bool),
}
