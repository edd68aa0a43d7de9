"""Datasets and files in Azure Blob Storage.

adlfs gives the credentials, the endpoint and a client of Azure's own library. Its own calls are not used:
they retry for minutes, take names for patterns, rename by a copy that may be pending, and lose the code of a
refusal.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import Any

import aiohttp
import fsspec.config

from chunkstore.errors import StorageError, UsageError
from chunkstore.storage import cloud, event_loop, web
from chunkstore.storage.base import ObjectInfo, Sink, Stat
from chunkstore.storage.cloud_clients import ProcessClient, bad_location, missing_package, time_to_send
from chunkstore.storage.retries import Throttled, Transient, Unreachable, asked_wait, is_transient, refusal
from chunkstore.storage.urls import redact

_HOST = r"(?P<account>\w+)\.(?:dfs|blob)\.core\.windows\.net"
_NAMES = (
    re.compile(rf"\w+://(?P<container>[\w$-]+)@{_HOST}"),
    re.compile(rf"\w+://{_HOST}/(?P<container>[\w$-]+)"),
    re.compile(r"\w+://(?P<container>[\w$-]+)(?:@[\w.-]+)?(?P<account>)"),
)
"""The ways for a URL to name a container."""
_KEY = re.compile(r"(?:/([^\ud800-\udfff]*))?")
_SERVER_SETTINGS = ("accountname", "blobendpoint", "endpointsuffix", "usedevelopmentstorage")
_TIMEOUTS = ("timeout", "connection_timeout", "read_timeout")
_WRONG_CREDENTIALS = ("AuthenticationFailed", "InvalidAuthenticationInfo")
_NOT_PUBLIC = ("NoAuthenticationInformation", "ResourceNotFound", "PublicAccessNotPermitted")


async def _connect(arguments: dict[str, Any]) -> Any:
    from adlfs import AzureBlobFileSystem

    loop = event_loop.current()
    system = AzureBlobFileSystem(**arguments | {"asynchronous": False, "loop": loop.loop})
    loop.keep(system.service_client.close)
    if system.credential is not arguments.get("credential"):
        loop.keep(system.credential.close)
    return system


def _match_name(url: str) -> re.Match[str]:
    for pattern in _NAMES:
        match = pattern.match(url)
        if match and _KEY.fullmatch(url, match.end()):
            return match
    raise bad_location(url, "az://container/path or abfs://container@account.dfs.core.windows.net/path")


def _server_of(options: Mapping[str, Any]) -> dict[str, str]:
    """What tells one account from another, with no secret. As in adlfs, a connection string comes first."""
    if text := options.get("connection_string") or os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        pairs = (setting.strip().partition("=") for setting in text.split(";"))
        return {name.lower(): redact(value) for name, _, value in pairs if name.lower() in _SERVER_SETTINGS}
    account = options.get("account_name") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
    return {"accountname": account, "blobendpoint": options.get("account_host") or ""}


class AzureContainer(cloud.Bucket):
    """A container of block blobs. Its name is the start of a URL, which may name the account too."""

    condition = "If-None-Match"

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        if not find_spec("adlfs"):
            raise missing_package("adlfs", name.partition(":")[0])
        container, account = _match_name(name).group("container", "account")
        configured = fsspec.config.conf.get("abfs", {}) | fsspec.config.conf.get("az", {})
        options = configured | ({"account_name": account} if account else {}) | dict(options)
        server = _server_of(options)
        if account and not _is_account(server, account):
            raise UsageError(
                f"{name} names the account {account!r}, but account_name or the connection string is for "
                f"another. Give the credentials of {account!r}, or write az://{container}."
            )
        super().__init__(name, " ".join(filter(None, server.values())), options)
        self._container = container
        self._is_version_aware = options.get("version_aware")
        self._client = ProcessClient(name, _connect, options)
        self.settings = {
            "retry_total": 0,
            "permit_redirects": False,
            "connection_timeout": web.CONNECT_SECONDS,
            "read_timeout": web.READ_SECONDS,
        } | {name: options[name] for name in _TIMEOUTS if options.get(name) is not None}
        """What every call of Azure's library is given."""

    @classmethod
    def split(cls, url: str) -> tuple[str, str]:
        match = _match_name(url)
        return match[0], url[match.end() + 1 :]

    @asynccontextmanager
    async def get(self, name: str, start: int, end: int | None) -> AsyncIterator[web.Reply]:
        wanted: dict[str, Any] = {}
        if start or end is not None:
            wanted = {"offset": start, "length": None if end is None else end - start}
        if self._is_version_aware and "?versionid=" in name:
            name, _, wanted["version_id"] = name.partition("?versionid=")
        try:
            async with self.using(name) as container:
                stream = await container.download_blob(name, decompress=False, **wanted, **self.settings)
                data = await stream.readall()
        except _PastTheEnd:
            yield web.Reply.holding(416, {}, b"")
            return
        if _is_folder(stream.properties):
            raise FileNotFoundError(f"{self.url}/{name} is a folder.")
        headers = {"etag": stream.properties.etag}
        if "offset" not in wanted:
            yield web.Reply.holding(200, headers | {"content-length": str(len(data))}, data)
            return
        size = int(stream.properties.content_range.rpartition("/")[2])
        headers["content-range"] = f"bytes {start}-{start + len(data) - 1}/{size}"
        yield web.Reply.holding(206 if data else 416, headers, data)

    def stat(self, name: str) -> Stat:
        # Datasets have recorded the stamps of their tars as adlfs gives them, in quotes.
        stat = super().stat(name)
        return stat._replace(stamp=f'"{stat.stamp}"') if stat.stamp else stat

    async def put_once(self, key: str, data: bytes, if_absent: bool = False) -> None:
        async with self.using(key, len(data), if_absent) as container:
            blob = container.get_blob_client(key)
            self.check_stored(await blob.upload_blob(data, overwrite=not if_absent, **self.settings))

    async def delete_once(self, key: str) -> None:
        async with self.using(key) as container:
            await container.delete_blob(key, **self.settings)

    async def page_once(self, prefix: str, by_folder: bool, size: int, token: str | None) -> cloud.Page:
        from azure.storage.blob import BlobProperties

        async with self.using(prefix) as container:
            lister = container.walk_blobs if by_folder else container.list_blobs
            listing = lister(prefix or None, ["metadata"], results_per_page=size, **self.settings)
            pages = listing.by_page(token)
            try:
                entries = [entry async for entry in await anext(pages)]
            except AttributeError:
                # The library fails so on an answer with no body.
                raise Transient("its answer was not whole") from None
            if not pages.container:
                raise self._not_azure()
        objects = []
        folders = []
        for entry in entries:
            if not isinstance(entry, BlobProperties) or _is_folder(entry):
                folders.append(entry.name)
            else:
                objects.append(ObjectInfo(entry.name, entry.size, entry.last_modified.timestamp()))
        return cloud.Page(objects, folders, pages.continuation_token)

    def upload(self, key: str) -> Sink:
        return _Blocks(self, key)

    def check_stored(self, answer: Mapping[str, Any]) -> None:
        if not answer.get("etag"):
            raise self._not_azure()

    @asynccontextmanager
    async def using(self, key: str, size: int = 0, if_absent: bool = False) -> AsyncIterator[Any]:
        """The container's client, for one try that sends `size` bytes. Its errors may hold a signed URL."""
        from azure.core import exceptions

        system = await self._client.get()
        try:
            async with time_to_send(size):
                yield system.service_client.get_container_client(self._container)
        except exceptions.ServiceRequestError as error:
            raise self._no_connection(error.inner_exception) from None
        except (exceptions.ServiceResponseError, exceptions.IncompleteReadError) as error:
            if isinstance(error.inner_exception, aiohttp.ConnectionTimeoutError):
                raise self._no_connection(error.inner_exception) from None
            raise Transient(f"the connection broke ({type(error).__name__})") from None
        except exceptions.HttpResponseError as error:
            raise self._meaning(error, key, if_absent) from None
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            raise Transient(f"the connection broke ({type(error).__name__})") from None
        except (exceptions.AzureError, exceptions.DeserializationError, ValueError) as error:
            raise StorageError(
                f"Cannot make a request to {self.url} ({type(error).__name__}). "
                "Check the endpoint, the key and the other settings."
            ) from None
        self.policy.reached = True

    def _no_connection(self, cause: BaseException | None) -> Exception:
        if isinstance(cause, aiohttp.ClientConnectorCertificateError):
            return StorageError(
                f"The certificate of the server of {self.url} was not accepted. "
                "Name its authority's file in the variable SSL_CERT_FILE."
            )
        return Unreachable(f"it takes no connection ({type(cause).__name__})")

    def _meaning(self, error: Any, key: str, if_absent: bool) -> Exception:
        from azure.core.exceptions import ClientAuthenticationError

        status = error.status_code
        if status is None and isinstance(error, ClientAuthenticationError):
            return refusal(
                401,
                f"There are no credentials that work for {self.url}. Give them in storage_options, "
                "or for a public container pass storage_options={'anon': True}.",
            )
        if status is None:
            return Transient("its answer was not whole")
        self.policy.reached = True
        headers = {name.lower(): value for name, value in error.response.headers.items()}
        code = getattr(error, "error_code", None) or headers.get("x-ms-error-code", "")
        code = getattr(code, "value", code)
        place = f"{self.url}/{key}"
        if status == 429:
            return Throttled(f"it answered 429 {code}", asked_wait(headers))
        if is_transient(status):
            return Transient(f"it answered {status} {code}")
        if status == 416:
            return _PastTheEnd()
        if code == "BlobNotFound":
            return FileNotFoundError(f"There is no object {place}.")
        if code == "ContainerNotFound":
            return refusal(404, f"There is no container {self.url}. Check its name, or create it.")
        if if_absent and code in ("BlobAlreadyExists", "ConditionNotMet"):
            return FileExistsError(f"{place} exists already.")
        if 300 <= status < 400 and "location" in headers:
            return web.redirect_refusal(status, place, headers["location"])
        if code in _WRONG_CREDENTIALS:
            # Azure says 403, which callers take to mean that the object may only be missing.
            return refusal(
                401, f"The store of {place} does not accept the credentials ({code}). Check or renew them."
            )
        if status == 403 or code in _NOT_PUBLIC:
            return refusal(
                403, f"Access to {place} is denied ({code}). Check the credentials, and what they may do."
            )
        if status < 300:
            return self._not_azure()
        return refusal(
            status,
            f"A request for {place} was refused ({status} {code}). Check the endpoint and the options.",
        )

    def _not_azure(self) -> StorageError:
        return StorageError(f"The server of {self.url} does not answer as Azure would. Check the endpoint.")


class _PastTheEnd(Exception):
    """A range starts where the blob has ended."""


def _is_account(server: Mapping[str, str], account: str) -> bool:
    if "accountname" in server:
        return server["accountname"] == account
    return f"://{account}." in server.get("blobendpoint", "")


def _is_folder(blob: Any) -> bool:
    """Whether it is an empty blob that stands for a folder, as in a hierarchical namespace."""
    metadata = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    return not blob.size and "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory"))


class AzureStorage(cloud.CloudStorage):
    bucket_type = AzureContainer


class AzureFiles(cloud.CloudFiles):
    bucket_type = AzureContainer


class _Blocks(cloud.Upload):
    """Blocks, and then the list of them. Azure frees those that no list has named after a week."""

    bucket: AzureContainer

    def __init__(self, bucket: AzureContainer, key: str) -> None:
        super().__init__(bucket, key)
        # Another upload to the same name must not replace a block of this one.
        self._id = secrets.token_hex(12)

    async def send_once(self, number: int, offset: int, data: bytes, is_last: bool) -> str:
        block = f"{self._id}{number:08}"
        async with self.bucket.using(self.key, len(data)) as container:
            await container.get_blob_client(self.key).stage_block(block, data, **self.bucket.settings)
        return block

    def complete(self) -> None:
        async def attempt() -> None:
            async with self.bucket.using(self.key) as container:
                blob = container.get_blob_client(self.key)
                self.bucket.check_stored(await blob.commit_block_list(self.receipts, **self.bucket.settings))

        self.bucket.run(attempt)
