"""The clients of gcsfs and adlfs, which find the credentials and the endpoint for a set of options.

Each lives on its process's own event loop, so a forked child makes new ones and leaves its parent's alone.
"""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from chunkstore.errors import UsageError
from chunkstore.storage import event_loop, web
from chunkstore.storage.urls import redact

_VARIABLES = ("AZURE_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_")
_SLOWEST_UPLOAD = 16 << 10
"""Bytes a second."""

Connect = Callable[[dict[str, Any]], Awaitable[Any]]


class ProcessClient:
    """The file system that `connect` makes of the options, once in each process."""

    def __init__(self, place: str, connect: Connect, options: Mapping[str, Any]) -> None:
        self._place = place
        self._connect = connect
        self._arguments = {name: value for name, value in options.items() if name != "retry_seconds"}
        self._systems: dict[int, Any] = {}

    async def get(self) -> Any:
        if os.getpid() not in self._systems:
            self._systems[os.getpid()] = await self._shared()
        return self._systems[os.getpid()]

    async def _shared(self) -> Any:
        shared = event_loop.current().shared
        variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
        key = repr((self._connect, self._arguments, variables))
        async with shared.setdefault("cloud lock", asyncio.Lock()):
            if key not in shared:
                shared[key] = await self._new()
        return shared[key]

    async def _new(self) -> Any:
        try:
            system = await self._connect(self._arguments | {"skip_instance_cache": True})
        except Exception as error:
            raise UsageError(
                f"Cannot use {self._place}: {redact(str(error)).rstrip('.')}. "
                "Check the credentials and storage_options."
            ) from None
        # At exit, these would have a forked child wait for its parent's loop, or close its parent's sockets.
        for reference in weakref.getweakrefs(system):
            if isinstance(reference.__callback__, weakref.finalize):
                reference.__callback__.detach()
        return system


def time_to_send(size: int) -> asyncio.Timeout:
    """A bound on a request with a body. aiohttp has none, so a server that stops reading would hold it."""
    return asyncio.timeout(4 * web.READ_SECONDS + size / _SLOWEST_UPLOAD if size else None)


def missing_package(package: str, scheme: str) -> UsageError:
    return UsageError(f"{scheme}:// needs the package {package}. Install it with: pip install {package}")


def bad_location(url: str, form: str) -> UsageError:
    return UsageError(
        f"{redact(url)!r} is not a valid location. Write {form} in UTF-8, "
        "and give credentials in storage_options."
    )
