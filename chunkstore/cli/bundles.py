"""Flags that go together. A command takes a bundle as one parameter, and the user sees each of its flags."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, Literal

from typer import Option

import chunkstore as cs
from chunkstore.cli import options as flags


@dataclass(frozen=True, kw_only=True)
class Stored:
    """Where a dataset or a split is."""

    url: flags.Url
    split: flags.Split = None
    storage_option: flags.StorageOptions = None

    @property
    def storage_options(self) -> dict[str, Any] | None:
        return flags.pairs(self.storage_option)

    @property
    def place(self) -> dict[str, Any]:
        """The arguments that name it to the library."""
        return {"url": self.url, "split": self.split, "storage_options": self.storage_options}

    def places(self) -> list[dict[str, Any]]:
        """`place`; or with no split named, that of each split."""
        splits = flags.splits_meant(self.url, self.split, self.storage_options)
        return [self.place | {"split": name} for name in splits]


@dataclass(frozen=True, kw_only=True)
class Reached(Stored):
    """A dataset, and the tars that it may read in place."""

    source_root: flags.SourceRoot = None
    source_option: flags.SourceOptions = None

    @property
    def tars(self) -> dict[str, Any]:
        return flags.tar_options(self.source_root, self.source_option)


@dataclass(frozen=True, kw_only=True)
class Opened(Reached):
    """A version or a saved view of a dataset, and how to read it."""

    version: flags.Version = None
    view: flags.SavedView = None
    cache_dir: flags.CacheDir = None
    cache_size: flags.CacheSize = None
    no_cache: flags.NoCache = False

    @property
    def reading(self) -> dict[str, Any]:
        cache = flags.given(cache_dir=self.cache_dir, cache_size=self.cache_size)
        return ({"cache_dir": None} if self.no_cache else cache) | self.tars

    def open(self, place: dict[str, Any] | None = None) -> cs.Dataset:
        return cs.open(**(place or self.place), version=self.version, view=self.view, **self.reading)


@dataclass(frozen=True, kw_only=True)
class Crew:
    """Who does a long job."""

    workers: flags.Workers = None
    scheduler: flags.Scheduler = None
    progress: flags.Progress = None

    @contextmanager
    def options(self) -> Iterator[dict[str, Any]]:
        with flags.cluster(self.scheduler) as executor:
            yield {"workers": self.workers, "executor": executor, "progress": self.progress}


@dataclass(frozen=True, kw_only=True)
class Delimited:
    """What a file of delimited text does not tell."""

    names: Annotated[
        list[str] | None, Option(metavar="A,B", help="The columns of a table that has no titles.")
    ] = None
    delimiter: Annotated[
        str | None,
        Option(metavar="MARK", help="What parts a table's cells, such as ';' or tab. [default: look]"),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, Option(help="The mark before its fractions. [default: look]")
    ] = None
    quoted: Annotated[
        bool | None, Option("--quoted/--no-quoted", help="Whether quotes enclose its cells. [default: look]")
    ] = None

    @property
    def options(self) -> dict[str, Any]:
        given = vars(self) | {"names": flags.listed(self.names)}
        return {name: value for name, value in given.items() if value is not None}


def unbundled(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with a parameter for each flag of its bundles, which is what Typer understands."""
    bundles: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            bundles[parameter.name] = parameter.annotation
            parameters += inspect.signature(bundles[parameter.name]).parameters.values()
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command)
    def run(**given: Any) -> None:
        for name, bundle in bundles.items():
            given[name] = bundle(**{flag.name: given.pop(flag.name) for flag in dataclasses.fields(bundle)})
        command(**given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
