"""The one retry policy: jittered pauses, until a deadline."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

from chunkstore.errors import StorageError, UsageError

T = TypeVar("T")

DEFAULT_SECONDS = 60.0
_NEVER_REACHED_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 3.0


class Refusal(StorageError):
    """An answer that trying again would not change."""

    status: int | None = None


def refusal(status: int, message: str) -> Refusal:
    error = Refusal(message)
    error.status = status
    return error


class Transient(Exception):
    """A failure that may pass. Its text is a cause, with no URL in it."""


class Unreachable(Transient):
    """No connection could be made."""


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


class Policy:
    """For one store. A server that has never answered is more likely a typing error than an outage."""

    def __init__(self, place: str, options: dict[str, Any]) -> None:
        seconds = options.get("retry_seconds", DEFAULT_SECONDS)
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
            raise UsageError(f"retry_seconds must be a number of seconds, not {seconds!r}.")
        self.place, self.seconds, self.reached = place, seconds, False

    def pause(self, error: Transient, failures: int, since: float) -> float:
        """How long to wait after these failures, the first of them at `since`. Past the deadline, raises."""
        waited = time.monotonic() - since
        if isinstance(error, Unreachable):
            if waited >= (self.seconds if self.reached else min(self.seconds, _NEVER_REACHED_SECONDS)):
                raise StorageError(
                    f"Cannot reach the server of {self.place}: {error}. Check the endpoint and the network."
                ) from None
        elif waited >= self.seconds:
            raise StorageError(
                f"{self.place} still failed after {failures} tries in {waited:.0f} s: {error}. "
                "Try again later, "
                "or allow more with storage_options={'retry_seconds': ...}."
            ) from None
        return random.uniform(0, min(_FIRST_PAUSE * 2 ** min(failures, 20), _LONGEST_PAUSE, self.seconds))

    def run(self, action: Callable[[], T]) -> T:
        failures, since = 0, 0.0
        while True:
            try:
                result = action()
            except Transient as error:
                failures, since = failures + 1, since or time.monotonic()
                time.sleep(self.pause(error, failures, since))
            else:
                self.reached = True
                return result
