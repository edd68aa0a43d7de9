"""One S3 bucket: its client, its signed URLs, and the meaning of its errors.

botocore finds credentials, signs, writes and lists. Reads are plain requests to presigned URLs, which take
a fraction of the processor time. The options are those of s3fs.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import botocore.exceptions as aws
from yarl import URL

from chunkstore.errors import StorageError, UsageError
from chunkstore.storage.names import redact
from chunkstore.storage.retries import Policy, Transient, Unreachable, is_transient, refusal
from chunkstore.storage.web import Site

_OPTIONS = (
    *(
        "key",
        "secret",
        "token",
        "anon",
        "profile",
        "endpoint_url",
        "region_name",
        "use_ssl",
        "requester_pays",
    ),
    *("client_kwargs", "config_kwargs", "s3_additional_kwargs", "retry_seconds"),
)
_TUNING_OF_S3FS = ("use_listings_cache", "skip_instance_cache", "listings_expiry_time", "max_concurrency")
_SIGNED_SECONDS, _RESIGN_SECONDS = 3600, 300
_MAX_URLS = 8192
_WRONG_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken")
_TRANSIENT_CODES = (
    "RequestTimeout",
    "SlowDown",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
)

_clients: dict[tuple[int, str], Any] = {}
_locks: dict[int, threading.Lock] = {}


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):
        raise UsageError(
            f"{redact(url) if '@' in url else url} does not start with a bucket's name. "
            "Write s3://bucket/path, "
            "and give credentials in the AWS variables or in storage_options."
        )
    return bucket, key


def _make_client(options: dict[str, Any], region: str | None) -> Any:
    import botocore.session
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.handlers import add_expect_header

    given = {
        "aws_access_key_id": options.get("key"),
        "aws_secret_access_key": options.get("secret"),
        "aws_session_token": options.get("token"),
        "endpoint_url": options.get("endpoint_url"),
        "use_ssl": options.get("use_ssl"),
        "region_name": region or options.get("region_name"),
    }
    arguments = dict(options.get("client_kwargs") or {}) | {k: v for k, v in given.items() if v is not None}
    if not arguments.get("region_name") and os.environ.get("AWS_REGION"):
        arguments["region_name"] = os.environ["AWS_REGION"]
    settings = {"connect_timeout": 5, "read_timeout": 30, "max_pool_connections": 32}
    if "request_checksum_calculation" in Config.OPTION_DEFAULTS:
        # Many S3-compatible stores refuse the newer trailing checksums. The signature covers the body.
        settings["request_checksum_calculation"] = "when_required"  # type: ignore[assignment]
    fixed = {
        "signature_version": UNSIGNED if options.get("anon") else "s3v4",
        "retries": {"total_max_attempts": 1},
    }
    config = Config(**settings | (options.get("config_kwargs") or {}) | fixed)
    client = botocore.session.Session(profile=options.get("profile")).create_client(
        "s3", config=config, **arguments
    )
    client.meta.events.unregister("before-call.s3", add_expect_header)  # It costs each upload a round trip.
    return client


class Bucket(Site):
    """Its names are keys."""

    def __init__(self, bucket: str, options: dict[str, Any]) -> None:
        from fsspec.config import conf

        if unknown := [name for name in options if name not in (*_OPTIONS, *_TUNING_OF_S3FS)]:
            raise UsageError(f"An S3 store has no option {unknown[0]!r}. It has {', '.join(_OPTIONS)}.")
        self.bucket, self._options = bucket, conf.get("s3", {}) | options
        self._extra = dict(self._options.get("s3_additional_kwargs") or {})
        if pays := self._options.get("requester_pays"):
            self._extra["RequestPayer"] = "requester"
        more = self._options.get("client_kwargs") or {}
        given = self._options.get("endpoint_url") or more.get("endpoint_url")
        self.endpoint = redact(
            given or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        )
        verify = more["verify"] if more.get("verify") is not None else os.environ.get("AWS_CA_BUNDLE") or True
        headers = {"x-amz-request-payer": "requester"} if pays else {}
        super().__init__(Policy(f"s3://{bucket}", self._options), headers, verify)
        self._region: str | None = None
        self._own: tuple[int, Any] = 0, None
        self._urls: dict[str, tuple[URL, float]] = {}
        self._refused_at = 0.0

    @property
    def client(self) -> Any:
        """A client does not survive a fork, and takes long to make, so each process keeps its own."""
        pid = os.getpid()
        if self._own[0] != pid:
            variables = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
            key = pid, repr((self._options, self._region, variables))
            with _locks.setdefault(pid, threading.Lock()):
                if key not in _clients:
                    try:
                        _clients[key] = _make_client(self._options, self._region)
                    except (aws.BotoCoreError, ValueError, TypeError) as error:
                        raise UsageError(f"The S3 settings are wrong: {redact(str(error))}") from None
                self._own = pid, _clients[key]
        return self._own[1]

    def url_of(self, name: str) -> URL:
        url, signed_at = self._urls.get(name, (None, 0.0))
        if url is None or not 0 <= time.time() - signed_at < _RESIGN_SECONDS:
            payer = {key: value for key, value in self._extra.items() if key == "RequestPayer"}
            try:
                text = self.client.generate_presigned_url(
                    "get_object", {"Bucket": self.bucket, "Key": name, **payer}, _SIGNED_SECONDS
                )
            except (aws.BotoCoreError, aws.ClientError) as error:
                raise self._setup_failure(error) from None
            if len(self._urls) > _MAX_URLS:
                self._urls = {}
            url = URL(text, encoded=True)
            self._urls[name] = url, time.time()
        return url

    def _setup_failure(self, error: Exception) -> StorageError:
        if isinstance(error, aws.NoCredentialsError):
            return refusal(
                403,
                f"There are no credentials for s3://{self.bucket}. "
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or for a public bucket pass storage_options={'anon': True}.",
            )
        return StorageError(f"Cannot make a request to s3://{self.bucket}: {redact(str(error))}")

    def failure(self, name: str, status: int, headers: Mapping[str, str], body: bytes) -> Exception:
        def tag(word: str) -> str:
            match = re.search(f"<{word}>([\\w.-]+)</{word}>", body.decode("latin-1"))
            return match[1] if match else ""

        region = headers.get("x-amz-bucket-region") or (tag("Region") if status in (301, 400) else "")
        if status in (301, 400) and region:
            if region != self.client.meta.region_name:
                self._region, self._own, self._urls = region, (0, None), {}
            return Transient(f"the bucket is in region {region}")
        if status in (400, 403) and tag("Code") not in _TRANSIENT_CODES:
            # The credentials behind the URLs may have expired. Fresh ones get a moment to prove themselves.
            now = time.monotonic()
            if now - self._refused_at > 30:
                self._refused_at, self._urls = now, {}
            if now - self._refused_at < 0.5:
                return Transient(f"it answered {status}")
        return self._meaning(name, status, tag("Code"))

    def _meaning(self, key: str, status: int, code: str) -> Exception:
        place, server = f"s3://{self.bucket}/{key}", self.endpoint or "Amazon S3"
        if is_transient(status) or status == 409 or code in _TRANSIENT_CODES:
            return Transient(f"it answered {status} {code}")
        if code == "NoSuchBucket":
            return refusal(
                404, f"There is no bucket {self.bucket!r} at {server}. Check its name, or create it."
            )
        if status == 404:
            return FileNotFoundError(f"There is no object {place}.")
        if status == 412:
            return FileExistsError(f"{place} exists already.")
        if code in _WRONG_CREDENTIALS:
            return refusal(
                403,
                f"{server} does not accept the credentials ({code}). Check the key and the secret, "
                "or renew them.",
            )
        if status == 403:
            return refusal(
                403, f"Access to {place} is denied ({code}). Check the credentials, and what they may do."
            )
        return refusal(
            status,
            f"{server} refused a request for {place}: {status} {code}. Check the endpoint and the options.",
        )

    def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        return self.policy.run(lambda: self.call_once(operation, **arguments))

    def call_once(self, operation: str, **arguments: Any) -> dict[str, Any]:
        client = self.client
        shape = client.meta.service_model.operation_model(
            client.meta.method_to_api_mapping[operation]
        ).input_shape
        extra = {key: value for key, value in self._extra.items() if key in shape.members}
        try:
            return getattr(client, operation)(Bucket=self.bucket, **extra | arguments)
        except aws.ClientError as error:
            self.policy.reached = True
            status, code = (
                error.response["ResponseMetadata"]["HTTPStatusCode"],
                error.response.get("Error", {}).get("Code", ""),
            )
            raise self._meaning(arguments.get("Key", arguments.get("Prefix", "")), status, code) from None
        except aws.SSLError:
            raise StorageError(
                f"The certificate of {self.endpoint or 'Amazon S3'} was not accepted."
            ) from None
        except aws.ConnectionError:
            raise Unreachable(f"{self.endpoint or 'Amazon S3'} takes no connection") from None
        except (aws.HTTPClientError, aws.IncompleteReadError) as error:
            raise Transient(f"the connection broke ({type(error).__name__})") from None
        except aws.BotoCoreError as error:
            raise self._setup_failure(error) from None
        except Exception as error:
            if type(error).__name__ != "ResponseParserError":
                raise
            raise Transient("its answer was not whole") from None

    def listing(self, prefix: str, first: int = 1000, **arguments: Any) -> Iterator[dict[str, Any]]:
        """The pages of a listing. `first` is the length of the first."""
        arguments["MaxKeys"] = first
        while True:
            yield (page := self.call("list_objects_v2", Prefix=prefix, **arguments))
            if not page.get("IsTruncated"):
                return
            arguments |= {"MaxKeys": 1000, "ContinuationToken": page["NextContinuationToken"]}
