"""From what the user typed to a list of tables, each with its split."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import yaml

from chunkstore.errors import DatasetNotFoundError, SchemaError, StorageError, UsageError
from chunkstore.storage import paths, patterns
from chunkstore.storage.grant import Grant
from chunkstore.storage.listing import InputFile, Lister, Sources, refuse_dataset, walk
from chunkstore.storage.urls import redact
from chunkstore.tables.inputs.splits import split_of, splits_of

FORMATS = {
    "parquet": "Parquet", "pq": "Parquet", "arrow": "Arrow", "arrows": "Arrow", "feather": "Arrow",
    "csv": "CSV", "tsv": "CSV", "psv": "CSV", "jsonl": "JSON", "ndjson": "JSON", "json": "JSON",
}  # fmt: skip
_NAME = re.compile(r"(.*?)(?:\.([a-z]+?))??(\.(?:gz|zstd?|bz2|xz))?", re.IGNORECASE | re.DOTALL)
_ABOUT_TABLES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_LOGGED = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@*{]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(/.*)?", re.DOTALL)
_PIN = re.compile(r"^(hf://datasets/[^/@]+/[^/@]+)@[0-9a-f]{40}")
_NUMBERED = re.compile(r"(.*)[-_.]([0-9]{5})-of-([0-9]{5})\b[^/]*", re.DOTALL)
_MAX_DESCRIPTION = 16 << 20


def parts_of_name(name: str) -> tuple[str, str, bool]:
    """A file's name without its endings, the ending of its format, and whether it is compressed."""
    stem, ending, compression = _NAME.fullmatch(name).groups()  # type: ignore[union-attr]
    return stem, (ending or "").lower(), bool(compression)


def format_of_file(url: str) -> str | None:
    return FORMATS.get(parts_of_name(paths.name_of(url.partition("?")[0] if "://" in url else url))[1])


class TableFile(InputFile):
    """A file of rows."""

    @property
    def label(self) -> str:
        return _PIN.sub(r"\1", super().label)

    @property
    def origin(self) -> bytes:
        """The same in every revision of a repository."""
        return InputFile(replace(self.place, url=_PIN.sub(r"\1", self.url)), None).origin

    @property
    def format(self) -> str | None:
        return FORMATS.get(parts_of_name(self.path_parts[-1])[1])

    @property
    def partitions(self) -> dict[str, str]:
        """The columns that the folders right above it stand for, as `lang=en` does."""
        found: list[tuple[str, str]] = []
        for folder in reversed(self.path_parts[:-1]):
            name, equals, value = map(unquote, folder.partition("="))
            if not name or not equals:
                break
            found.insert(0, (name, "" if value == "__HIVE_DEFAULT_PARTITION__" else value))
        return dict(found)


def _is_hidden(name: str) -> bool:
    """Spark and its like keep their scratch files in `_temporary`."""
    return paths.is_hidden(name) or name.startswith("_")


def find_tables(
    sources: Sources,
    grant: Grant,
    *,
    is_text: bool = False,
    missing_ok: bool = False,
    notes: list[str] | None = None,
) -> list[TableFile]:
    """The files, in order. Those of a folder have their splits.

    Args:
        is_text: Whether a file with an ending of its own, such as `.txt`, is delimited text.
        notes: Gets a sentence on the files that look like tables, and were not taken.
    """
    lister = _TableLister(grant, missing_ok)
    files = lister.find(sources)
    if notes is not None and (left_out := sorted(lister.left_out - {file.url for file in files})):
        more = f" and {len(left_out) - 1:,} more" if len(left_out) > 1 else ""
        notes.append(f"Files that may be tables too were left out: {redact(left_out[0])}{more}.")
    for file in files:
        if file.stat and file.stat.size is None and not file.place.scheme:
            raise UsageError(f"{file.label} is a stream, but a table may be read twice. Save it to a file.")
        if not file.format and not is_text:
            raise UsageError(
                f"{file.label} is no table by its name, which must end in .parquet, .arrow, .jsonl, .json, "
                ".csv or .tsv. For other delimited text, pass delimiter=."
            )
        if is_text and file.format not in (None, "CSV"):
            raise UsageError(
                f"names= and delimiter= are for delimited text, and {file.label} is {file.format}."
            )
        if (file.format or "CSV") != (files[0].format or "CSV"):
            raise UsageError(
                f"{files[0].label} and {file.label} are tables of different formats. Take one format at a "
                f"time, with a pattern such as *.{parts_of_name(file.path_parts[-1])[1]}."
            )
    return files


def with_splits_by_name(files: list[TableFile]) -> list[TableFile]:
    """Files that were named one by one, or by a pattern, have splits if their names show several."""
    if files[0].split is not None:
        return files
    shared = paths.shared_length([file.path_parts[:-1] for file in files])
    splits = splits_of([file.path_parts[shared:] for file in files])
    if len(set(splits) - {None}) < 2:
        return files
    return _with_splits(files, splits)


def _with_splits(files: list[TableFile], splits: list[str | None]) -> list[TableFile]:
    if None in splits and any(splits):
        named = next(file for file, split in zip(files, splits, strict=True) if split)
        raise UsageError(
            f"{named.label} is named like a split, but {files[splits.index(None)].label} is not. Name the "
            "files that are meant with a pattern, and pass split= if they are all to go into one."
        )
    return [replace(file, split=split) for file, split in zip(files, splits, strict=True)]


class _TableLister(Lister[TableFile]):
    file_type = TableFile
    noun = "table"

    def __init__(self, grant: Grant, missing_ok: bool) -> None:
        super().__init__(grant, missing_ok)
        self.left_out: set[str] = set()

    def _tables_among(self, urls: list[str]) -> list[str]:
        """Beside its tables, a download often has statistics in JSON."""
        urls = [url for url in urls if paths.name_of(url) not in _ABOUT_TABLES]
        tables = list(filter(format_of_file, urls))
        others = [url for url in tables if not url.lower().endswith(".json")]
        if others and format_of_file(others[0]) != "JSON":
            tables = others
        elif others and parts_of_name(others[0])[1] != "json":
            tables = [
                url for url in tables if not url.lower().endswith(".json") or split_of([paths.name_of(url)])
            ]
        for url in set(urls).difference(tables):
            if FORMATS.keys() & paths.name_of(url).lower().split(".")[1:]:
                self.left_out.add(url)
        return tables

    def missing(self, label: str, more: str = "") -> Exception:
        return DatasetNotFoundError(f"There is no table at {label}. Check the path.{more}")

    def unmatched(self, pattern: str) -> Exception:
        return self.missing(pattern)

    def of_source(self, text: str) -> list[TableFile]:
        if text == "-" or text.startswith("pipe:"):
            raise UsageError(
                "A table cannot come through a pipe, since it may be read twice. Save it to a file."
            )
        return super().of_source(self._pinned(text))

    def _pinned(self, text: str) -> str:
        """A repository on the Hub is listed and read at one commit, whatever is pushed meanwhile."""
        match = _HUB.fullmatch(text)
        if not match or _PIN.match(text):
            return text
        try:
            from huggingface_hub import HfApi
        except ImportError:
            raise ImportError("hf:// needs huggingface_hub. Run `pip install huggingface_hub`.") from None
        options = self.grant.place(text).options
        try:
            hub = HfApi(options.get("endpoint"), options.get("token"))
            commit = hub.dataset_info(match[1], revision=match[2] and unquote(match[2])).sha
        except Exception as error:
            raise StorageError(
                f"Cannot find {redact(text)} on the Hub: {redact(repr(error))}. Check its name, and the "
                "token."
            ) from None
        return f"hf://datasets/{match[1]}@{commit}{match[3] or ''}" if commit else text

    def of_glob(self, pattern: str, urls: list[str]) -> list[TableFile]:
        typed = paths.with_slashes(pattern).split("/")
        depth = next(at for at, part in enumerate(typed) if patterns.has_wildcard(part))
        top = "/".join(typed[:depth]) + "/" if depth else "."
        self._refuse_logged(top, self.children(top))
        if not any(map(_is_hidden, typed[depth:])):
            steps = (paths.with_slashes(url).split("/")[depth or 1 :] for url in urls)
            urls = [url for url, own in zip(urls, steps, strict=True) if not any(map(_is_hidden, own))]
        return self.look(self._tables_among(urls) or urls)

    def _refuse_logged(self, folder: str, entries: dict[str, bool]) -> None:
        kind = next((kind for name, kind in _LOGGED.items() if name in entries), None)
        if entries.get("metadata") and any(
            name.endswith(".metadata.json") for name in self.children(paths.join(folder, "metadata"))
        ):
            kind = "Iceberg"
        if kind:
            raise SchemaError(
                f"{redact(folder)} is a {kind} table, whose folder also holds rows that were removed. Read "
                "it with its own library or DuckDB, and pass the result to extend, or save that as Parquet."
            )

    def of_folder(self, folder: str, entries: dict[str, bool]) -> list[TableFile]:
        self._refuse_logged(folder, entries)
        if entries.get("versions"):
            refuse_dataset(self.children, folder)
        if described := self._described(folder, entries):
            return _whole(described)

        def children(inner: str) -> dict[str, bool]:
            own = self.children(inner)
            self._refuse_logged(inner, own)
            return own

        found = walk(children, folder, _is_hidden)
        steps = {paths.join(folder, *own): own for own, is_folder in found if not is_folder}
        urls = self._tables_among(sorted(steps, key=paths.natural))
        if not urls:
            raise DatasetNotFoundError(
                f"{redact(folder)} holds no tables, such as *.parquet, *.jsonl or *.csv. Check the path."
            )
        return _whole(_with_splits(self.look(urls), splits_of([steps[url] for url in urls])))

    def _described(self, folder: str, entries: dict[str, bool]) -> list[TableFile]:
        """The files that Hugging Face's own descriptions name, if the folder has one."""
        name = next(
            (name for name in ("dataset_dict.json", "state.json", "README.md") if name in entries), ""
        )
        if not name:
            return []
        url = paths.join(folder, name)
        data = self.files(self.grant.place(url)).read_bytes(url, _MAX_DESCRIPTION)
        try:
            if name == "README.md":
                listed = _in_card(data, folder)
            elif name == "state.json":
                listed = [(None, own["filename"]) for own in json.loads(data).get("_data_files", ())]
            else:
                listed = [(split, split) for split in json.loads(data)["splits"]]
            if any(
                not paths.is_relative(path) or re.search(r"(^|[/\\])\.\.|::|[{]", path) for _, path in listed
            ):
                raise ValueError("it names files outside its folder")
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, yaml.YAMLError) as error:
            raise SchemaError(
                f"Cannot tell from {redact(url)} which files are meant ({error!r:.200}). Name them with a "
                "pattern."
            ) from None
        return [replace(file, split=split) for split, path in listed for file in self._inside(folder, path)]

    def _inside(self, folder: str, pattern: str) -> list[TableFile]:
        """The folder's own name is never taken for a pattern."""
        if not patterns.has_wildcard(pattern):
            url = paths.join(folder, pattern.removeprefix("./"))
            return self.as_typed(url) or self.look([url])
        urls = patterns.glob(
            pattern, lambda inner: self.children(paths.join(folder, inner.removeprefix("./").strip(".")))
        )
        urls = self._tables_among([paths.join(folder, url.removeprefix("./")) for url in urls])
        return self.look(urls or [paths.join(folder, pattern)])


def _whole(files: list[TableFile]) -> list[TableFile]:
    """A folder's files, unless names such as `train-00000-of-00004` show that some have not arrived."""
    series = defaultdict(list)
    for file in files:
        if numbered := _NUMBERED.fullmatch("/".join(file.path_parts)):
            series[paths.name_of(numbered[1]), int(numbered[3])].append(file)
    for (_, count), own in series.items():
        if len(own) < count:
            raise DatasetNotFoundError(
                f"{own[0].label} is one of {count:,} files by its name, but there are only {len(own):,}. "
                "Download the others; or, to take just these, name them with a pattern."
            )
    return files


def _in_card(card: bytes, folder: str) -> list[tuple[str | None, str]]:
    """The splits and patterns of the one configuration of a dataset card."""
    front = re.match(r"\s*---\s*\n(.*?)\n---", card.decode("utf-8-sig", "replace"), re.DOTALL)
    about = yaml.safe_load(front[1]) if front else None
    configs: list[dict[str, Any]] = (about.get("configs") if isinstance(about, dict) else None) or []
    chosen = [own for own in configs if own.get("default") or own.get("config_name") == "default"] or configs
    if len(chosen) > 1:
        names = ", ".join(str(own.get("config_name")) for own in chosen[:8])
        raise UsageError(
            f"{redact(folder)} has {len(chosen):,} configurations, such as {names}. Give the folder of one, "
            "or a pattern for its files."
        )
    if not chosen:
        return []
    top = f"{chosen[0]['data_dir']}/" if chosen[0].get("data_dir") else ""
    files = chosen[0].get("data_files") or []
    if isinstance(files, dict):
        files = [{"split": split, "path": path} for split, path in files.items()]
    listed: list[tuple[str | None, str]] = []
    for item in _as_list(files):
        split, own = (str(item["split"]), item["path"]) if isinstance(item, dict) else ("train", item)
        listed += [(split, top + path) for path in _as_list(own)]
    return listed


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]
