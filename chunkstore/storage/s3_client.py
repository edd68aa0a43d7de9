"""The s3fs file system for a set of options, and the presigned reads that may stand in for its own.

s3fs takes about four times the processor time of a plain request to a presigned URL. But only s3fs knows
what the options, the environment and the bucket's region make of a request. So a bucket's first read goes
through s3fs and is watched. If it was a plain GET, later reads are presigned for the very same address.
"""

from __future__ import annotations

import asyncio
import inspect
import io
import os
import re
import time
import weakref
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import fsspec.config
from aiobotocore.session import AioSession
from botocore import handlers
from botocore.config import Config
from botocore.exceptions import BotoCoreError
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies
from s3fs import S3FileSystem
from yarl import URL

from chunkstore.errors import UsageError
from chunkstore.storage import event_loop, web
from chunkstore.storage.s3_models import quick_session
from chunkstore.storage.s3_pools import Pools
from chunkstore.storage.s3_presigning import Presigner, quote_key
from chunkstore.storage.s3_redirects import guide_redirector
from chunkstore.storage.urls import redact

_OWN_OPTIONS = ("retry_seconds", "region_name")
_FSSPEC_OPTIONS = ("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache")
_CLIENT_NAMES = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
    "use_ssl": "use_ssl",
    "region_name": "region_name",
}
_MAX_CLIENTS = 16
_STALLED_TIMEOUTS = 4
"""How many read time-outs an upload may stand still. On a slow link, the system takes its bytes in bursts."""

# What a presigned read honours, or has no need of. Any other setting leaves all reads to s3fs.
_PLAIN_CLIENT_SETTINGS = frozenset({*_CLIENT_NAMES.values(), "verify"})
_PLAIN_CONFIG_SETTINGS = frozenset(
    {"connect_timeout", "read_timeout", "max_pool_connections", "retries", "region_name", "s3"}
    | {"signature_version", "request_checksum_calculation", "response_checksum_validation"}
)
_PLAIN_HEADERS = frozenset(
    {"authorization", "range", "user-agent", "amz-sdk-invocation-id", "amz-sdk-request"}
    | {"x-amz-date", "x-amz-content-sha256", "x-amz-security-token"}
)
_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([^/,]+)/s3/aws4_request,")


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, over the defaults that fsspec's own configuration has for S3."""
    known = [*_parameters(S3FileSystem), *_OWN_OPTIONS, *_FSSPEC_OPTIONS, *_parameters(AioSession)]
    for name in options:
        if name not in known:
            raise UsageError(
                f"An S3 store has no option {name!r}. It has retry_seconds and those of s3fs, such as key, "
                "secret, token, anon, profile, endpoint_url, client_kwargs and config_kwargs."
            )
    return fsspec.config.conf.get("s3", {}) | dict(options)


def _parameters(kind: type) -> list[str]:
    return [name for name in inspect.signature(kind.__init__).parameters if name not in ("self", "kwargs")]  # type: ignore[misc]


def _arguments_for_s3fs(options: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in options.items() if name not in _OWN_OPTIONS}
    client = dict(options.get("client_kwargs") or {})
    for name, client_name in _CLIENT_NAMES.items():
        if options.get(name) is not None:
            client[client_name] = options[name]
    if isinstance(client.get("verify"), os.PathLike):
        client["verify"] = os.fspath(client["verify"])
    config: dict[str, Any] = {
        "connect_timeout": web.CONNECT_SECONDS,
        "read_timeout": web.READ_SECONDS,
        "max_pool_connections": web.connection_limit(),
        "http_session_cls": Pools,
    }
    if "request_checksum_calculation" in Config.OPTION_DEFAULTS:
        # Many S3-compatible stores refuse the newer trailing checksums. The signature covers the body.
        config["request_checksum_calculation"] = "when_required"
        config["response_checksum_validation"] = "when_required"
    config |= options.get("config_kwargs") or {}
    has_region = client.get("region_name") or config.get("region_name")
    if not has_region and os.environ.get("AWS_REGION"):
        client["region_name"] = os.environ["AWS_REGION"]
    if options.get("requester_pays"):
        # Older releases of s3fs say so only in their own methods.
        extra = options.get("s3_additional_kwargs") or {}
        arguments["s3_additional_kwargs"] = {"RequestPayer": "requester", **extra}
    return arguments | {
        "client_kwargs": client,
        "config_kwargs": config | {"retries": {"total_max_attempts": 1}},
        "asynchronous": True,
        "loop": None,
        "skip_instance_cache": True,
        # It would ask for each bucket's region with a request of its own, which botocore's redirects spare.
        "cache_regions": False,
    }


def _surroundings() -> tuple[Any, ...]:
    """What a new client would be made from, besides its options."""
    variables = [
        (name, value)
        for name, value in sorted(os.environ.items())
        if name.startswith("AWS_") or name.upper().endswith(("_PROXY", "_CA_BUNDLE"))
    ]
    files = []
    for variable, name in (("AWS_SHARED_CREDENTIALS_FILE", "credentials"), ("AWS_CONFIG_FILE", "config")):
        with suppress(OSError):
            files.append(Path(os.path.expanduser(os.environ.get(variable, f"~/.aws/{name}"))).read_bytes())
    return *variables, *files


async def client_for(options: Mapping[str, Any], instead_of: Client | None = None) -> Client:
    """A client takes long to make, so a process shares each until its surroundings change."""
    shared = event_loop.current().shared
    clients: dict[Any, Client] = shared.setdefault("s3 clients", {})
    key = repr(options), _surroundings()
    async with shared.setdefault("s3 lock", asyncio.Lock()):
        if clients.get(key, instead_of) is instead_of:
            clients[key] = await Client.connect(options)
        client = clients[key]
        if len(clients) > _MAX_CLIENTS:
            del clients[next(iter(clients))]
    return client


@dataclass
class _SentRead:
    """What botocore made of a read."""

    signer: Any = None
    request: Any = None


_sent_read: ContextVar[_SentRead] = ContextVar("_sent_read")


def _note_signer(request_signer: Any, **_: Any) -> None:
    _sent_read.get(_SentRead()).signer = request_signer


def _note_request(request: Any, **_: Any) -> None:
    _sent_read.get(_SentRead()).request = request


def _note_answer(http_response: Any, parsed: dict[str, Any], **_: Any) -> None:
    """Keep what botocore does not. It reports a 200 that it cannot parse as a 500."""
    metadata = parsed.setdefault("ResponseMetadata", {})
    metadata["SentStatus"] = getattr(http_response.raw, "status", None)


class _Body(io.BytesIO):
    """An upload's bytes, uncopied. Closing it lets go of them, though their request may live on."""

    last_read: float | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        self.last_read = time.monotonic()
        return super().read(size)

    def getbuffer(self) -> memoryview:
        # aiohttp calls this only for the size, and a plain BytesIO would copy its bytes to be writable.
        return memoryview(self.getvalue())


async def _unless_stalled(request: Awaitable[dict[str, Any]], body: _Body, seconds: float) -> dict[str, Any]:
    """aiohttp has no time-out for sending, so a server that stops reading would hold an upload for ever."""
    task = asyncio.ensure_future(request)
    try:
        while True:
            await asyncio.wait([task], timeout=seconds / _STALLED_TIMEOUTS)
            if task.done():
                return task.result()
            if body.last_read is not None and time.monotonic() - body.last_read > seconds:
                raise TimeoutError
    finally:
        task.cancel()


class _System(S3FileSystem):
    """A file system that keeps its botocore client, and so our handlers on it, until it is closed.

    Some releases of s3fs take a client whose main pool is unused for a closed one, and make another.
    """

    session: AioSession | None
    _kept: Any = None

    async def set_session(self, *arguments: Any, **options: Any) -> Any:
        if self._kept is None:
            self.session = self.session or quick_session(**self.kwargs)
            self._kept = await super().set_session(*arguments, **options)
        return self._kept

    async def close_client(self) -> None:
        client = self._kept
        self._kept = None
        await client.close()


class Client:
    """One s3fs file system, which makes one try for each call. It belongs to its process's event loop."""

    def __init__(self, system: S3FileSystem, botocore_client: Any, options: Mapping[str, Any]) -> None:
        self.pid = os.getpid()
        self.made_at = time.monotonic()
        self.meta = botocore_client.meta
        self.presigners: dict[str, Presigner | None] = {}
        """For each bucket that has been read from: `None` if only s3fs can do that."""
        self._system = system
        self._connects_plainly = (
            options.get("session") is None
            and _PLAIN_CLIENT_SETTINGS.issuperset(system.client_kwargs)
            and _PLAIN_CONFIG_SETTINGS.issuperset(options.get("config_kwargs") or {})
        )

    @classmethod
    async def connect(cls, options: Mapping[str, Any]) -> Client:
        try:
            system = _System(**_arguments_for_s3fs(options))
            botocore_client = await system.set_session()
        except (BotoCoreError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"The S3 settings are wrong: {redact(str(error))}") from None
        system.retries = 1
        events = botocore_client.meta.events
        # It costs each upload a round trip.
        events.unregister("before-call.s3", handlers.add_expect_header)
        # It refuses Ceph's "tenant:bucket".
        events.unregister("before-parameter-build.s3", handlers.validate_bucket_name)
        events.register("before-sign.s3.GetObject", _note_signer)
        events.register("before-send.s3.GetObject", _note_request)
        events.register("after-call.s3", _note_answer)
        events.register_first("needs-retry.s3", guide_redirector)
        client = cls(system, botocore_client, options)
        loop = event_loop.current()
        loop.keep(system.close_client)
        weakref.finalize(client, loop.release, system.close_client).atexit = False
        return client

    async def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        """Raises botocore's own errors, which say more than what s3fs makes of them."""
        try:
            if "Body" in arguments:
                return await self._upload(operation, **arguments)
            return await self._system._call_s3(operation, **arguments)
        except OSError as error:
            raise (error.__cause__ or error) from None

    async def _upload(self, operation: str, **arguments: Any) -> dict[str, Any]:
        timeout = self.meta.config.read_timeout
        with _Body(arguments.pop("Body")) as body:
            request = self._system._call_s3(operation, Body=body, **arguments)
            if not timeout:
                return await request
            return await _unless_stalled(request, body, _STALLED_TIMEOUTS * timeout)

    async def get_object(self, bucket: str, key: str, **arguments: Any) -> dict[str, Any]:
        sent = _SentRead()
        _sent_read.set(sent)
        if bucket not in self.presigners and self._connects_plainly:
            # This runs while the request waits for its answer.
            asyncio.get_running_loop().call_soon(self._load_certificates)
        answer = await self.call("get_object", Bucket=bucket, Key=key, **arguments)
        if bucket not in self.presigners and "VersionId" not in arguments:
            self.presigners[bucket] = self._presigner_like(sent, key)
        return answer

    def _load_certificates(self) -> None:
        """Have them ready for presigned reads. If they cannot be loaded, the first read says why."""
        with suppress(UsageError):
            self._connection_settings(self.meta.endpoint_url)

    def _presigner_like(self, sent: _SentRead, key: str) -> Presigner | None:
        if not self._connects_plainly or sent.request is None:
            return None
        url = sent.request.url
        headers = {name.lower(): value for name, value in sent.request.headers.items()}
        if "?" in url or not url.endswith("/" + quote_key(key)) or not _PLAIN_HEADERS.issuperset(headers):
            return None
        if URL(url).scheme in get_environ_proxies(url):
            return None
        region = None
        if "authorization" in headers:
            match = _SIGNATURE.match(os.fsdecode(headers["authorization"]))
            if match is None:
                return None
            region = match[1]
        return Presigner(
            url.removesuffix(quote_key(key)), sent.signer, region, self._connection_settings(url)
        )

    def _connection_settings(self, url: str) -> dict[str, Any]:
        """The time-outs and the trusted certificates that botocore uses, in aiohttp's terms."""
        config = self.meta.config
        timeout = aiohttp.ClientTimeout(
            None, sock_connect=config.connect_timeout, sock_read=config.read_timeout
        )
        if not url.startswith("https:"):
            return {"timeout": timeout}
        verify = self._system.client_kwargs.get("verify")
        if verify is None:
            verify = self._system.session.get_config_variable("ca_bundle")
        if verify is None:
            verify = os.environ.get("REQUESTS_CA_BUNDLE", True)
        if not verify:
            return {"timeout": timeout, "ssl": False}
        return {"timeout": timeout, "ssl": web.tls_context(get_cert_path(verify))}
