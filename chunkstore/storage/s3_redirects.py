"""What an S3 client does with a redirect: it learns the bucket's region from it, and never follows it."""

from __future__ import annotations

import re
from typing import Any

import aiohttp
from aiobotocore.httpsession import AIOHTTPSession

_REGIONAL_HOST = re.compile(r"https?://[^/]*\bs3[.-]([a-z]{2}(?:-[a-z]+)+-\d+)\.amazonaws\.com")


class DirectSession(AIOHTTPSession):
    """A connection pool that follows no redirect.

    Before 3.11, aiobotocore follows one to any host, with the session token, an SSE-C key and the body.
    """

    async def _get_session(self, proxy_url: str | None) -> _Direct:
        return _Direct(await super()._get_session(proxy_url))


class _Direct:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    def request(self, *arguments: Any, **settings: Any) -> Any:
        settings["allow_redirects"] = False
        return self._session.request(*arguments, **settings)


def guide_redirector(request_dict: dict[str, Any], response: Any, operation: Any, **_: Any) -> None:
    """Prepare an answer for botocore's redirector, which signs the request anew for the bucket's region."""
    if response is None:
        return
    _, parsed = response
    headers = parsed.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    # For a new bucket, Amazon names the region only in the host that it redirects to.
    if match := _REGIONAL_HOST.match(headers.get("location", "")):
        headers.setdefault("x-amz-bucket-region", match[1])
    # The redirector asks HeadBucket for a region that it was not told, also when HeadBucket is redirected.
    if operation.name == "HeadBucket":
        request_dict["context"].setdefault("s3_redirect", {})["redirected"] = True
