"""Requests to one S3 bucket under the retry policy, and the meaning of their errors."""

from __future__ import annotations

import base64
import hashlib
import os
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import aiohttp
import botocore.exceptions as aws
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.parsers import ResponseParserError
from botocore.session import Session

from chunkstore.errors import StorageError, UsageError
from chunkstore.storage import cloud, web
from chunkstore.storage.retries import Throttled, Transient, Unreachable, asked_wait, is_transient, refusal
from chunkstore.storage.s3_client import Client, check_options, client_for
from chunkstore.storage.s3_presigning import Presigner
from chunkstore.storage.urls import redact

_ARN = re.compile(
    r"arn:aws[\w-]*:[\w-]+:[\w-]*:\d{12}:(?:outpost[/:][\w-]+[/:])?(?:accesspoint|bucket)[/:][^/]+"
)
_NAME = re.compile(r"(?:[\w.-]*:)?[\w.-]+")
_WRONG_CREDENTIALS = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidToken",
    "InvalidTokenId",
    "ExpiredToken",
    "TokenRefreshRequired",
)
_TRANSIENT_CODES = (
    "RequestTimeout",
    "SlowDown",
    "ConditionalRequestConflict",
    "OperationAborted",
    "IncompleteBody",
    "InternalError",
    "XAmzContentSHA256Mismatch",
)
_REMEDIES = {
    "AccessDenied": "Check the credentials, and what they may do.",
    "RequestTimeTooSkewed": "Set this machine's clock right.",
    "InvalidObjectState": "Restore the object from its archive first.",
}
_PROOF_OF_ANSWER = {
    "list_objects_v2": ("IsTruncated", "KeyCount", "Name", "Contents", "CommonPrefixes"),
    "create_multipart_upload": ("UploadId",),
    "upload_part": ("ETag",),
    "complete_multipart_upload": ("ETag", "Key", "Location"),
}
"""A true answer has one of these. botocore takes a 200 whose body was lost for a success with no fields."""
_NEED_NO_OBJECT = ("list_objects_v2", "put_object", "create_multipart_upload")
_STREAMED_PIECE = 1 << 20
_MAX_CLIENT_CHANGES = 3


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key. A bucket is a name, an access point's ARN, or `tenant:bucket`."""
    path = url.partition("://")[2]
    if re.search("[\ud800-\udfff]", path):
        raise UsageError(f"{redact(url)!r} is not valid UTF-8, which S3 needs. Use another name.")
    if match := _ARN.match(path):
        return match[0], path[match.end() + 1 :]
    bucket, _, key = path.partition("/")
    # A secret with a slash in it makes `key:secret@bucket` look like a tenant's bucket.
    holds_secret = ":" in bucket and "@" in path
    if holds_secret or not _NAME.fullmatch(bucket):
        raise UsageError(
            f"{redact(url)} does not start with a bucket's name. Write s3://bucket/path, "
            "and give credentials in the AWS variables or in storage_options."
        )
    return bucket, key


class Requests(cloud.Bucket):
    """The reads and other requests of one bucket."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        self.options = check_options(options)
        super().__init__(f"s3://{name}", redact(_endpoint_of(self.options)), self.options)
        self._client: Client | None = None
        self._needs_digests = False

    def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        return self.run(partial(self.call_once, operation, **arguments))

    async def call_once(self, operation: str, **arguments: Any) -> dict[str, Any]:
        send = self._upload if "Body" in arguments else self._send
        try:
            with self._translated(arguments.get("Key", arguments.get("Prefix", ""))):
                answer = await send(operation, arguments)
        except FileNotFoundError:
            if operation in _NEED_NO_OBJECT:
                raise self._not_s3("404") from None
            raise
        proof = _PROOF_OF_ANSWER.get(operation)
        if proof and not any(field in answer for field in proof):
            self._refuse_web_page(answer)
            raise Transient("its answer was not whole")
        return answer

    @asynccontextmanager
    async def get(self, name: str, start: int, end: int | None) -> AsyncIterator[web.Reply]:
        """s3fs has the last word: what a presigned request cannot fetch is asked of it."""
        wanted = web.range_header(start, end)
        with self._translated(name):
            client = await self._own_client()
            presigner = client.presigners.get(self.name)
            if self.options.get("version_aware") and "?versionId=" in name:
                name, _, wanted["VersionId"] = name.partition("?versionId=")
                presigner = None
            if presigner and presigner.is_resting():
                presigner = None
            if presigner and (response := await self._get_presigned(presigner, name, wanted)):
                async with response:
                    yield web.Reply.of(response)
                return
            async with self._get_through_s3fs(name, wanted) as reply:
                if presigner:
                    presigner.note_refusal(name)
                yield reply

    async def _get_presigned(
        self, presigner: Presigner, key: str, wanted: dict[str, str]
    ) -> aiohttp.ClientResponse | None:
        try:
            response = await presigner.get(key, wanted)
        except aiohttp.ClientConnectorError:
            return None
        self.policy.reached = True
        if response.status in web.ANSWERED:
            return response
        async with response:
            body = await response.content.read(1 << 16)
        match = re.search(r"<Code>([\w.-]+)</Code>", body.decode("latin-1"))
        code = match[1] if match else ""
        if is_transient(response.status) or code == "NoSuchKey":
            raise self._meaning(key, response.status, response.headers, code, "")
        return None

    @asynccontextmanager
    async def _get_through_s3fs(self, key: str, wanted: dict[str, str]) -> AsyncIterator[web.Reply]:
        try:
            answer = await self._with_client(lambda client: client.get_object(self.name, key, **wanted))
        except aws.ClientError as error:
            if _status_of(error.response) != 416:
                raise
            yield web.Reply.holding(416, _headers_of(error.response), b"")
            return
        body = answer["Body"]
        try:
            read_some = partial(body.read, _STREAMED_PIECE)
            yield web.Reply(_status_of(answer), _headers_of(answer), body.read, read_some)
        finally:
            # A connection whose answer was read to its end is back in the pool by now.
            body.close()

    async def _upload(self, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """A bucket with Object Lock refuses a body without a digest. Others are spared the time it takes."""
        if not self._needs_digests:
            try:
                return await self._send(operation, arguments)
            except aws.ClientError as error:
                if _status_of(error.response) != 400 or _code_of(error.response) in _TRANSIENT_CODES:
                    raise
        digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
        answer = await self._send(operation, arguments | {"ContentMD5": base64.b64encode(digest).decode()})
        self._needs_digests = True
        return answer

    async def _send(self, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return await self._with_client(lambda client: client.call(operation, Bucket=self.name, **arguments))

    async def _with_client(self, request: Callable[[Client], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        """Make a request, and again while its refusal shows that another client would do better."""
        began = time.monotonic()
        client = await self._own_client()
        changes = 0
        while True:
            try:
                answer = await request(client)
            except (aws.ClientError, aws.NoCredentialsError) as error:
                better = await self._better_client(client, error, began)
                if better is client or changes == _MAX_CLIENT_CHANGES:
                    raise
                client = better
                self._client = better
                changes += 1
            else:
                self.policy.reached = True
                return answer

    async def _own_client(self) -> Client:
        if self._client is None or self._client.pid != os.getpid():
            self._client = await client_for(self.options)
        return self._client

    async def _better_client(self, client: Client, error: Exception, began: float) -> Client:
        answer = getattr(error, "response", {})
        if answer and _status_of(answer) not in (301, 307, 400, 401, 403):
            return client
        region = _headers_of(answer).get("x-amz-bucket-region")
        if region and region != client.meta.region_name:
            self.options = self.options | {"region_name": region}
        # Credentials may have been renewed where no file shows it, as by a program that the profile names.
        may_be_renewed = _code_of(answer) in _WRONG_CREDENTIALS and client.made_at < began
        return await client_for(self.options, instead_of=client if may_be_renewed else None)

    @contextmanager
    def _translated(self, key: str) -> Iterator[None]:
        """Replaces the libraries' errors, whose own messages may hold a signed URL."""
        try:
            yield
        except aws.ClientError as error:
            self.policy.reached = True
            answer = error.response
            self._refuse_web_page(answer)
            message = answer.get("Error", {}).get("Message") or ""
            raise self._meaning(
                key, _status_of(answer), _headers_of(answer), _code_of(answer), message
            ) from None
        except aws.NoCredentialsError:
            raise refusal(
                401,
                f"There are no credentials for s3://{self.name}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or for a public bucket pass storage_options={'anon': True}.",
            ) from None
        except aws.SSLError as error:
            if isinstance(error.kwargs.get("error"), aiohttp.ClientConnectorSSLError):
                raise web.failed_handshake(self._server()) from None
            raise StorageError(
                f"The certificate of {self._server()} was not accepted. "
                "Name its authority's file in AWS_CA_BUNDLE."
            ) from None
        except aws.ProxyConnectionError:
            raise Unreachable("the proxy takes no connection") from None
        except (aws.ConnectionError, aiohttp.ConnectionTimeoutError):
            raise Unreachable(f"{self._server()} takes no connection") from None
        except (aws.IncompleteReadError, ResponseParserError):
            raise Transient("its answer was not whole") from None
        except (aws.HTTPClientError, aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            cause = getattr(error, "kwargs", {}).get("error")
            if isinstance(cause, FileNotFoundError | ssl.SSLError):
                raise UsageError(f"Cannot load the certificates for {self._server()}: {cause}.") from None
            if type(cause) is ValueError:
                raise UsageError(
                    f"A request to {self._server()} cannot be sent. Check the key, the token and the other "
                    "settings for a line break, such as the one that ends a file."
                ) from None
            raise Transient(f"the connection broke ({type(error).__name__})") from None
        except aws.BotoCoreError as error:
            raise StorageError(f"Cannot make a request to s3://{self.name}: {redact(str(error))}") from None

    def _meaning(
        self, key: str, status: int, headers: Mapping[str, str], code: str, message: str
    ) -> Exception:
        place = f"s3://{self.name}/{key}"
        if status == 429:
            return Throttled(f"it answered {status} {code}", asked_wait(headers))
        if is_transient(status) or status == 409 or code in _TRANSIENT_CODES:
            return Transient(f"it answered {status} {code}")
        if code == "NoSuchBucket":
            return refusal(
                404, f"There is no bucket {self.name!r} at {self._server()}. Check its name, or create it."
            )
        if status == 404:
            return FileNotFoundError(f"There is no object {place}.")
        if status == 412:
            return FileExistsError(f"{place} exists already.")
        if 300 <= status < 400 and "location" in headers:
            return web.redirect_refusal(status, place, headers["location"])
        said = code
        if message:
            said += ": " + " ".join(redact(message).split())[:400].rstrip(".")
        if code in _WRONG_CREDENTIALS:
            # Callers take a 403 to mean that the object may only be missing.
            return refusal(
                401,
                f"{self._server()} does not accept the credentials ({said}). "
                "Check the key and the secret, or renew them.",
            )
        if code == "AccessDenied":
            return refusal(status, f"Access to {place} is denied ({said}). {_REMEDIES[code]}")
        remedy = _REMEDIES.get(code, "Check the endpoint and the options.")
        return refusal(status, f"{self._server()} refused a request for {place} ({status} {said}). {remedy}")

    def _refuse_web_page(self, answer: Mapping[str, Any]) -> None:
        is_html = _headers_of(answer).get("content-type", "").startswith("text/html")
        if (
            is_html
            and answer["ResponseMetadata"].get("SentStatus") == 200
            and _code_of(answer) in ("", "500")
        ):
            raise self._not_s3("a web page") from None

    def _not_s3(self, answer: str) -> StorageError:
        return StorageError(
            f"{self._server()} answered a request for s3://{self.name} with {answer}, as no S3 server would. "
            "Check the endpoint's host, port and path."
        )

    def _server(self) -> str:
        if self._client is None:
            return self.endpoint or "Amazon S3"
        return redact(self._client.meta.endpoint_url)


def _endpoint_of(options: Mapping[str, Any]) -> str:
    """The server, as far as it can be told without making a client."""
    candidates = (
        options.get("endpoint_url"),
        (options.get("client_kwargs") or {}).get("endpoint_url"),
        os.environ.get("AWS_ENDPOINT_URL_S3"),
        os.environ.get("AWS_ENDPOINT_URL"),
    )
    return next(filter(None, candidates), "") or _endpoint_of_profile(options.get("profile"))


def _endpoint_of_profile(profile: str | None) -> str:
    session = Session(include_builtin_handlers=False, profile=profile)
    try:
        provider = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
        return provider.provide() or ""
    except aws.BotoCoreError:
        # The first request tells what is wrong with the settings.
        return ""


def _status_of(answer: Mapping[str, Any]) -> int:
    return answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _headers_of(answer: Mapping[str, Any]) -> Mapping[str, str]:
    return answer.get("ResponseMetadata", {}).get("HTTPHeaders", {})


def _code_of(answer: Mapping[str, Any]) -> str:
    return answer.get("Error", {}).get("Code") or ""
