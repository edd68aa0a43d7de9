"""demo: the main job from end to end, shown as the commands that do it."""

import shlex
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import chunkstore as cs
from chunkstore.cli import exports, imports, maintenance, reading
from chunkstore.cli.bundles import Crew, Delimited, Opened
from chunkstore.cli.demo_shards import write_shards
from chunkstore.cli.output import say, say_heading

_EXPORTED_SHARDS = 3


def demo(
    sources: Annotated[
        list[str] | None, Argument(metavar="[SOURCE...]", help="Your own shards, in place of generated ones.")
    ] = None,
    folder: Annotated[
        Path | None, Option(metavar="FOLDER", help="Work in this new or empty folder, and keep the results.")
    ] = None,
    view: Annotated[bool, Option("--view", help="Finish by showing the dataset in a browser.")] = False,
) -> None:
    """Import, read, export and restore some shards."""
    if folder is not None and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise cs.UsageError(f"{folder} is in use. Give --folder a new or empty folder.")
    with _work_folder(folder) as place:
        url = _run(sources, Path(place))
        if view:
            _step("view", url)
            reading.view(Opened(url=url))
        elif folder:
            say("", f"To look at it: chunkstore view {shlex.quote(url)}")
        else:
            say(
                "",
                "Done, and the files are removed. Add --folder FOLDER to keep them, "
                "or --view to look at them.",
            )


def _work_folder(folder: Path | None) -> AbstractContextManager[Path | str]:
    if folder:
        return nullcontext(folder)
    # Windows cannot remove a file that is still mapped.
    return tempfile.TemporaryDirectory(prefix="chunkstore-", ignore_cleanup_errors=True)


def _step(*words: str) -> None:
    say("")
    say_heading(f"$ chunkstore {shlex.join(words)}")


def _run(sources: list[str] | None, folder: Path) -> str:
    url = str(folder / "dataset")
    exported = str(Path(str(folder).replace("%", "%%"), "exported", "part-%06d.tar"))
    restored = str(folder / "restored")
    if not sources:
        say("Drawing some images, and packing them as WebDataset shards.")
        write_shards(folder / "shards")
        sources = [str(folder / "shards")]
    _step("import", *sources, url)
    imports.import_(sources, url, text=Delimited(), written=imports.Storing(), crew=Crew())
    split = next(iter(cs.splits(url)), None)
    chosen = ["--split", split] if split else []
    _step("info", url)
    reading.info(Opened(url=url))
    ds = cs.open(url, split=split)
    _step("get", url, "--position", str(len(ds) // 2), *chosen)
    reading.get(Opened(url=url, split=split), str(len(ds) // 2), position=True)
    _step("verify", url)
    maintenance.verify(Opened(url=url), Crew())
    each = -(-len(ds) // _EXPORTED_SHARDS)
    _step("export", url, exported, "--max-count", str(each), "--shuffle-seed", "0", "--renumber", *chosen)
    exports.export(
        Opened(url=url, split=split), exported, Crew(), max_count=each, shuffle_seed=0, renumber=True
    )
    if "__url__" in ds.select().with_source()[0]:
        _step("restore", url, restored, *chosen)
        exports.restore(Opened(url=url, split=split), restored)
        say("Each has the hash of the tar that was imported.")
    return url
