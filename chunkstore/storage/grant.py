"""`Grant`: the one rule for which locations get which options."""

from __future__ import annotations

import os

from chunkstore.errors import UsageError
from chunkstore.storage.base import Storage
from chunkstore.storage.confidential import holds_secrets
from chunkstore.storage.place import CLOUDS, Place
from chunkstore.storage.resolve import Options, Url, place_of


class Grant:
    """Options, and the one service that may be given them. Every expanded location of a job passes here.

    Options that came with a remote dataset, list or mix file are for its service, and other places get none.
    Options that came with no such place are for the first service that would be sent a secret from them.
    """

    def __init__(self, options: Options) -> None:
        self._options = Place.of(".", options).options
        self._service: str | None = None
        self._is_settled = False
        """Whether a place of another service gets no options, and is not refused as ambiguous."""

    @classmethod
    def beside(cls, url: Url, options: Options, own_options: Options | Grant = None) -> Grant:
        """For a job's other places: their `own_options`, or else the `options` of the dataset at `url`."""
        if isinstance(own_options, Grant):
            return own_options
        if own_options is not None:
            return cls(own_options)
        grant = cls(options)
        if isinstance(url, Storage):
            home = place_of(url)
            url = home[0].url if home else "."
        if isinstance(url, str | os.PathLike):
            grant._service = Place.of(url).service or None
            grant._is_settled = grant._service is not None
        return grant

    def place(self, url: object) -> Place:
        """The location, with the options if they are for its service."""
        place = Place.of(url)
        service = place.service
        if not service or not self._options:
            return place
        # A remote file may name a bucket, whose server the options choose, but not a server.
        may_be_chosen = self._service is None and service in CLOUDS.values()
        if service != self._service and self._is_settled and not may_be_chosen:
            return place
        if service != self._service and self._would_send_secrets(service):
            if self._service is not None:
                raise UsageError(
                    f"The options hold credentials, and it is not clear whether those are for "
                    f"{self._service} or for {service}. Take the files of each store in a call of its own."
                )
            self._service = service
        return Place(place.url, self._options)

    def settle(self) -> None:
        """Keep the options from any further service. What a remote file names must not choose one."""
        self._is_settled = True

    def _would_send_secrets(self, service: str) -> bool:
        if service.startswith(("http://", "https://")):
            return bool(self._options.get("headers"))
        return holds_secrets(self._options)
