"""demo: the main job from end to end, shown as the commands that do it."""

import shlex
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import chunkstore as cs
from chunkstore.cli import reading
from chunkstore.cli.output import say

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
    with nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="chunkstore-") as place:
        url = _run(sources, Path(place))
        if view:
            _step("view", url)
            reading.view(url)
        elif folder:
            say("", f"To look at it: chunkstore view {shlex.quote(url)}")
        else:
            say(
                "",
                "Done, and the files are removed. Add --folder FOLDER to keep them, or --view to look at them.",
            )
