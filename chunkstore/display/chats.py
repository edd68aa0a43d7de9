"""Finds a conversation in a JSON value, in the forms that chat datasets use."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from chunkstore.display.text import plain

CHAT_KEYS = ("messages", "conversations", "conversation", "turns")
_FORMS = (("role", "content"), ("from", "value"), ("speaker", "text"))


class ChatTurn(NamedTuple):
    role: str
    text: str


def turns_of(value: Any) -> list[ChatTurn]:
    """The value is the list of messages, or an object that has one. Anything else has no turns."""
    candidates = map(value.get, CHAT_KEYS) if isinstance(value, dict) else [value]
    for messages in (own for own in candidates if own and isinstance(own, list)):
        for role, text in _FORMS:
            has_roles = all(isinstance(own, dict) and isinstance(own.get(role), str) for own in messages)
            if has_roles and any(text in message for message in messages):
                return [ChatTurn(message[role], _text_of(message, role, text)) for message in messages]
    return []


def _text_of(message: dict[str, Any], role: str, text: str) -> str:
    """A message with no content, such as a call of a tool, is shown as its other keys."""
    content = message.get(text)
    if content is None:
        content = {key: item for key, item in message.items() if key not in (role, text)}
    return "\n".join(map(_part_text, content if isinstance(content, list) else [content]))


def _part_text(part: Any) -> str:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part["text"]
    return part if isinstance(part, str) else json.dumps(plain(part), ensure_ascii=False)
