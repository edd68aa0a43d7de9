"""The dict that is a writer's `attrs`."""

from __future__ import annotations

from typing import Any


class WatchedAttrs(dict[str, Any]):
    """A dict that notes the keys which are looked up, since the change may be computed from their values."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.looked_up: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.looked_up.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        self.looked_up.add(key)
        return super().get(key, default)

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        self.looked_up.add(key)
        return super().setdefault(key, default)

    def pop(self, key: str, /, *default: Any) -> Any:
        self.looked_up.add(key)
        return super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict."""
        return dict, (dict(self),)
