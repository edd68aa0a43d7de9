"""The one retry policy: jittered pauses until a deadline, and longer ones where the server asks for them."""

from __future__ import annotations

import asyncio
import random
import re
import time
import warnings
from collections.abc import Awaitable, Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from chunkstore.errors import StorageError, UsageError

T = TypeVar("T")

DEFAULT_SECONDS = 60.0
_DEFAULT_ASKED_SECONDS = 660.0
"""A hub counts requests in windows of five minutes. This lets two of them pass."""
_NEVER_REACHED_SECONDS = 2.0
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 3.0
_ALLOW_MORE = "Try again later, or allow more with storage_options={'retry_seconds': ...}."


class Refusal(StorageError):
    """An answer that trying again would not change."""

    status: int | None = None


def refusal(status: int, message: str) -> Refusal:
    error = Refusal(message)
    error.status = status
    return error


class Transient(Exception):
    """A failure that may pass. Its text is a cause, with no URL in it."""

    def __init__(self, cause: str, asked_wait: float = 0.0) -> None:
        super().__init__(cause)
        self.asked_wait = asked_wait


class Throttled(Transient):
    """The server wants fewer requests."""


class Unreachable(Transient):
    """No connection could be made."""


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks its client to stay away. `headers` must know lower-case names."""
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", asked):
        return float(asked)
    if until := parsedate_tz(asked):
        # The server's own clock is used where it is told, since ours may be off.
        sent = parsedate_tz(headers.get("date", ""))
        now = mktime_tz(sent) if sent else time.time()
        return max(mktime_tz(until) - now, 0.0)
    # The Hugging Face Hub says how many requests remain, and the time until it counts anew.
    if match := re.search(r"\br=0;\s*t=([0-9]+)", headers.get("ratelimit", "")):
        return float(match[1])
    return 0.0


class Policy:
    """For one store, and used only on the event loop.

    A server that has never answered is more likely a typing error than an outage. When a server asks one
    request to wait, all wait.
    """

    def __init__(self, place: str, options: Mapping[str, Any]) -> None:
        seconds = options.get("retry_seconds", DEFAULT_SECONDS)
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
            raise UsageError(f"retry_seconds must be a number of seconds, not {seconds!r}.")
        self.place = place
        self.reached = False
        self._seconds = seconds
        self._asked_seconds = options.get("retry_seconds", _DEFAULT_ASKED_SECONDS)
        self._quiet_until = 0.0

    async def run(self, attempt: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Call `attempt` until it raises no `Transient`. Past the deadline, raises `StorageError`."""
        failures = 0
        first_failure = 0.0
        kept_quiet = 0.0
        await self.wait_if_asked()
        while True:
            try:
                return await attempt(*arguments)
            except Transient as error:
                failures += 1
                first_failure = first_failure or time.monotonic()
                waited = time.monotonic() - first_failure
                if error.asked_wait:
                    self._keep_quiet(error, waited)
                else:
                    self._check_deadline(error, failures, waited - kept_quiet)
            longest = min(_FIRST_PAUSE * 2 ** min(failures, 20), _LONGEST_PAUSE, self._seconds)
            await asyncio.sleep(random.uniform(0, longest))
            # A wait that the server asked for does not use up the time allowed for other failures.
            quiet_from = time.monotonic()
            await self.wait_if_asked()
            kept_quiet += time.monotonic() - quiet_from

    async def wait_if_asked(self) -> None:
        while self._quiet_until > time.monotonic():
            await asyncio.sleep(self._quiet_until - time.monotonic())

    def _keep_quiet(self, error: Transient, waited: float) -> None:
        request = f"The server of {self.place} asks for a wait of {error.asked_wait:.0f} s ({error})"
        if waited + error.asked_wait > self._asked_seconds:
            raise StorageError(f"{request}, which is past the time allowed. {_ALLOW_MORE}") from None
        now = time.monotonic()
        if self._quiet_until <= now:
            warnings.warn(f"{request}. Waiting.", stacklevel=1)
        self._quiet_until = max(self._quiet_until, now + error.asked_wait)

    def _check_deadline(self, error: Transient, failures: int, waited: float) -> None:
        if not isinstance(error, Unreachable):
            if waited >= self._seconds:
                raise StorageError(
                    f"{self.place} still failed after {failures} tries in {waited:.0f} s: {error}. "
                    + _ALLOW_MORE
                ) from None
            return
        patience = self._seconds if self.reached else min(self._seconds, _NEVER_REACHED_SECONDS)
        if waited >= patience:
            raise StorageError(
                f"Cannot reach the server of {self.place}: {error}. Check the endpoint and the network."
            ) from None
