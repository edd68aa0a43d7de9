"""What is wrong with a shard's bytes, before it is known which shard they belong to."""

from __future__ import annotations

from chunkstore.errors import ShardError

DOWNLOAD_AGAIN = "Download it again, or pass on_error='skip' or 'salvage'."
PACK_AGAIN = "Pack it again without that, or pass on_error='skip'."


class TarDamage(ShardError):
    """`cause` continues a sentence that starts with the shard's name, and gives the offset.

    `prefix_is_sound` is false where the bytes before the offset may be wrong too, so that none may be kept.
    """

    def __init__(self, cause: str, remedy: str = DOWNLOAD_AGAIN, prefix_is_sound: bool = True) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.prefix_is_sound = prefix_is_sound

    def describe(self, shard: str) -> str:
        return f"{shard} {self.cause}. {self.remedy}"


def quoted(name: bytes) -> str:
    """A member's name for a message: short, and with no control characters."""
    text = name.decode("utf-8", "backslashreplace")
    if len(text) > 120:
        text = f"{text[:60]}...{text[-57:]}"
    return repr(text)
