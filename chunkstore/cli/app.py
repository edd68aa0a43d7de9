"""The list of commands."""

from collections.abc import Callable
from typing import Annotated

import typer

from chunkstore.cli import curating, demo, exports, imports, maintenance, reading
from chunkstore.cli.bundles import unbundled
from chunkstore.cli.failures import guarded

app = typer.Typer(
    help="Random access, checksums and versions for WebDataset samples, on any storage.",
    epilog="Start with: chunkstore demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

COMMANDS: dict[str, Callable[..., None]] = {
    "import": imports.import_,
    "export": exports.export,
    "restore": exports.restore,
    "copy": imports.copy,
    "info": reading.info,
    "ls": reading.ls,
    "get": reading.get,
    "view": reading.view,
    "query": curating.query,
    "join": curating.join,
    "delete": curating.delete,
    "save-view": curating.save_view,
    "verify": maintenance.verify,
    "repair": maintenance.repair,
    "log": maintenance.log,
    "diff": maintenance.diff,
    "revert": maintenance.revert,
    "compact": maintenance.compact,
    "gc": maintenance.gc,
    "demo": demo.demo,
}
COMMANDS = {name: unbundled(command) for name, command in COMMANDS.items()}
for name, command in COMMANDS.items():
    app.command(name)(guarded(command, COMMANDS))


def _show_release(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"chunkstore {version('chunkstore')}")
        raise typer.Exit


@app.callback()
def _before_command(
    release: Annotated[
        bool,
        typer.Option("--version", callback=_show_release, is_eager=True, help="Show the release and exit."),
    ] = False,
) -> None:
    pass
