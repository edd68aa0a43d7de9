"""The connections of botocore's client."""

from __future__ import annotations

from typing import Any

from chunkstore.storage.s3_redirects import DirectSession


class Pools(DirectSession):
    """Gives plain http:// a pool of its own, since one for TLS first loads every trusted certificate."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._plain = DirectSession(**settings | {"verify": False})
        # A proxy may itself be reached by TLS.
        self._has_proxy = "http" in (settings.get("proxies") or {})

    async def __aenter__(self) -> Pools:
        await self._plain.__aenter__()
        return await super().__aenter__()

    async def __aexit__(self, *exception: Any) -> None:
        await self._plain.__aexit__(*exception)
        await super().__aexit__(*exception)

    async def send(self, request: Any) -> Any:
        if request.url.startswith("http://") and not self._has_proxy:
            return await self._plain.send(request)
        return await super().send(request)
