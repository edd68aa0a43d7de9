"""Keeps credentials out of pickles, which end up in checkpoints and logs.

A pickle of a store holds its URL and options without their secrets, and a ticket. In the process that made
it, and in that process's forks, the ticket brings the secrets back. Only `multiprocessing`'s own pickler and
`dumps_for_worker` write the secrets themselves, since what they make goes straight to a worker.
"""

from __future__ import annotations

import hmac
import os
from collections.abc import Callable, Mapping
from typing import Any

from chunkstore.storage.urls import redact

_PUBLIC_NAMES = frozenset(
    {
        "account_host", "account_name", "addressing_style", "consistency", "default_location", "endpoint",
        "endpoint_url", "host", "profile", "project", "region_name", "revision", "signature_version",
        "target_protocol", "username", "verify",
    }
)  # fmt: skip
"""The options whose text is known to be no secret. Any other text, or object, may be one."""
_PUBLIC_TOKENS = ("anon", "google_default", "cloud", "cache")
"""gcsfs takes these as `token`, to say where the credentials are."""

_TICKET_KEY = os.urandom(32)
_kept: dict[bytes, Confidential] = {}
"""By its ticket, each that has been pickled without its secrets."""


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, without those that may be secret."""
    public: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            inner = public_options(value)
            if inner or not value:
                public[name] = inner
        elif value is None or isinstance(value, bool | int | float):
            public[name] = value
        elif isinstance(value, str | os.PathLike) and name in _PUBLIC_NAMES:
            public[name] = redact(value)
        elif name == "token" and value in _PUBLIC_TOKENS:
            public[name] = value
    return public


def holds_secrets(options: Mapping[str, Any]) -> bool:
    return public_options(options) != options


class Confidential:
    """A URL and its options, as a pickle may hold them.

    Attributes:
        is_whole: False if it comes from a pickle that left secrets out, and they are not known here.
    """

    def __init__(self, url: str, options: Mapping[str, Any], is_whole: bool = True) -> None:
        from multiprocessing.reduction import ForkingPickler

        ForkingPickler.register(Confidential, _with_secrets)
        self.url = url
        self.options = dict(options)
        self.is_whole = is_whole

    def __reduce__(self) -> tuple[Any, ...]:
        url = "::".join(map(redact, self.url.split("::")))
        options = public_options(self.options)
        if (url, options) == (self.url, self.options):
            return _with_secrets(self)
        ticket = hmac.digest(_TICKET_KEY, ascii((self.url, self.options)).encode(), "sha256")
        _kept[ticket] = self
        return _redeem, (ticket, url, options)


def _with_secrets(confidential: Confidential) -> tuple[Any, ...]:
    return Confidential, (confidential.url, confidential.options, confidential.is_whole)


def _redeem(ticket: bytes, url: str, options: dict[str, Any]) -> Confidential:
    return _kept.get(ticket) or Confidential(url, options, is_whole=False)


def reduce_confidentially(
    build: Callable[[str, dict[str, Any]], object], url: str, options: Mapping[str, Any]
) -> tuple[Any, ...]:
    """What `__reduce__` returns for the object that `build(url, options)` makes."""
    return _rebuild, (build, Confidential(url, options))


def _rebuild(build: Callable[[str, dict[str, Any]], object], confidential: Confidential) -> object:
    return build(confidential.url, confidential.options)


def dumps_for_worker(task: object) -> bytes:
    """A pickle with the secrets in it, and with the functions that a worker could not import."""
    from loky.backend.reduction import dumps

    return bytes(dumps(task, reducers={Confidential: _with_secrets}))
