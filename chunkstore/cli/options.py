"""The arguments and flags that commands share, and the parsing of their values."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

import chunkstore as cs
from chunkstore.storage.grant import Grant

_AMOUNT = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e[0-9]{1,2})?) ?([a-z]*)")
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SCHEDULER_TIMEOUT = 10


def _amount(text: str, units: dict[str, int], example: str) -> Decimal:
    match = _AMOUNT.fullmatch(text.strip().lower().replace("_", ""))
    if match is None or match[2] not in units:
        raise BadParameter(f"{text!r} is not {example}.")
    return Decimal(match[1]) * units[match[2]]


def parse_size(text: str) -> int:
    return int(_amount(text, _BYTES, "a size such as 4096, 500MB or 16MiB"))


def parse_age(text: str) -> timedelta:
    if text == "0":
        return timedelta(0)
    seconds = _amount(text, _SECONDS, "a time such as 0, 90s, 30m, 12h, 7d or 2w")
    if seconds > timedelta.max.days * _SECONDS["d"]:
        raise BadParameter(f"{text!r} is too long a time.")
    return timedelta(seconds=float(seconds))


def parse_part(text: str) -> Any:
    match = re.fullmatch(r" *([0-9]{1,9}) */ *([0-9]{1,9}) *", text)
    if match is None:
        raise BadParameter(f"{text!r} is not a share such as 0/100. They count from 0.")
    return int(match[1]), int(match[2])


def size_option(help: str) -> Any:
    return Option(parser=parse_size, metavar="SIZE", help=help)


def pairs_option(*names: str, help: str) -> Any:
    return Option(*names, metavar="KEY=VALUE", help=f"{help} Repeatable; a value that is JSON is parsed.")


Url = Annotated[str, Argument(metavar="URL", help="The dataset: a path, or a URL such as s3://bucket/name.")]
Version = Annotated[int | None, Option(min=1, metavar="N", help="This version, not the newest.")]
Split = Annotated[str | None, Option(metavar="NAME", help="This split.")]
SavedView = Annotated[str | None, Option(metavar="NAME", help="Only the samples of this saved view.")]
Fields = Annotated[list[str] | None, Option(metavar="A,B", help="Only these fields.")]
Columns = Annotated[list[str] | None, Option(metavar="A,B", help="Only these columns of a table.")]
Json = Annotated[bool, Option("--json", help="Give the result as JSON.")]
StorageOptions = Annotated[
    list[str] | None, pairs_option("--storage-option", "-o", help="An option for the dataset's store.")
]
SourceRoot = Annotated[
    str | None, Option(metavar="FOLDER", help="Where the tars of a dataset that was indexed in place are.")
]
SourceOptions = Annotated[list[str] | None, pairs_option(help="An option for the store of the sources.")]
CacheDir = Annotated[str | None, Option(metavar="FOLDER", help="Where to cache remote data.")]
CacheSize = Annotated[int | None, size_option("The most that the cache may hold.")]
NoCache = Annotated[bool, Option("--no-cache", help="Do not cache remote data on disk.")]
Progress = Annotated[
    bool | None, Option("--progress/--no-progress", help="Show a progress bar. [default: in a terminal]")
]
Workers = Annotated[
    int | None, Option(min=1, metavar="N", help="Work in parallel. [default: the usable cores]")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Do the work on this Dask cluster.")]
Part = Annotated[
    Any, Option(parser=parse_part, metavar="I/N", help="Do share I of N, from 0. The last to finish commits.")
]
SingleWriter = Annotated[
    bool, Option("--single-writer", help="Nobody else is writing, so allow a store with no exclusive create.")
]
KeySplitFlag = Annotated[
    Literal["first", "last"] | None, Option(help="Which dot of a file's name ends the id. [default: first]")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that were given, so that the library's defaults are the only ones."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def listed(values: list[str] | None) -> list[str] | None:
    """The items of a flag that may be repeated, or hold several with commas between them."""
    if not values:
        return None
    return [item for value in values for item in value.split(",")]


def target_options(
    target: str, values: list[str] | None, url: str, storage_options: dict[str, Any] | None
) -> dict[str, Any]:
    """Those of --target-option; or else those of the dataset at `url`, if they may go to the target."""
    grant = Grant.beside(url, storage_options, pairs(values, "--target-option"))
    return dict(grant.place(target).options)


def pairs(values: list[str] | None, flag: str = "--storage-option") -> dict[str, Any] | None:
    parsed = {}
    for value in values or ():
        key, equals, text = value.partition("=")
        if not key or not equals:
            # The value may be a secret, so it is not repeated.
            raise cs.UsageError(f"{flag} takes KEY=VALUE.")
        try:
            parsed[key] = json.loads(text)
        except ValueError:
            parsed[key] = text
    return parsed or None


def tar_options(source_root: str | None, source_option: list[str] | None) -> dict[str, Any]:
    return given(source_root=source_root, source_options=pairs(source_option, "--source-option"))


def splits_meant(url: str, split: str | None, storage_options: dict[str, Any] | None) -> list[str | None]:
    """The split that was named. With none named, all of them, or `None` for a dataset that has none."""
    if split is not None:
        return [split]
    return [*cs.splits(url, storage_options=storage_options)] or [None]


@contextmanager
def cluster(address: str | None) -> Iterator[Executor | None]:
    """An executor on the Dask cluster whose scheduler is at `address`, if there is one."""
    if address is None:
        yield None
        return
    if not address.strip():
        raise cs.UsageError("--scheduler is empty. Give an address such as tcp://host:8786.")
    try:
        from distributed import Client
    except ImportError:
        raise cs.ChunkstoreError("--scheduler needs Dask. Install it with: pip install distributed") from None
    try:
        client = Client(address, timeout=_SCHEDULER_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise cs.ChunkstoreError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check the address, and that it is running."
        ) from error
    with client:
        # Tasks write to storage, so equal ones must not be taken for one another.
        yield client.get_executor(pure=False)
