"""The `chunkstore` command."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its status."""
    try:
        # Imported here, so that Ctrl-C during start-up is as quiet as later on.
        from chunkstore.cli.app import app

        app(args=arguments, prog_name="chunkstore")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
