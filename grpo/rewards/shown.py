"""Turns episodes into what a judge is shown: JSON in which their text can be nothing but data."""

import json
import re
from collections.abc import Callable
from typing import Any

from grpo.images import as_words, images_in
from grpo.rewards.final import content_of
from grpo.rewards.thinking import after_thinking
from grpo.types import Chat

# The first character of what the judge could read as a special token, such as <|im_end|> or [INST].
_SPECIAL_TOKEN = re.compile(r"<(?=[^\s<>]{1,60}>)|\[(?=/?g?[A-Z_]{3,60}\])")
_NEW_CONVERSATION = {"role": "separator", "content": "A new conversation of the same episode begins."}


def as_json(value: Any, default: Callable[[Any], Any] = str) -> str:
    """Returns JSON in which no text can end its own string or the message. `default` converts other objects."""
    text = json.dumps(value, ensure_ascii=False, default=default)
    return _SPECIAL_TOKEN.sub(lambda start: f"\\u{ord(start[0]):04x}", text)


def as_chat(messages: str | Chat, role: str) -> Chat:
    return [{"role": role, "content": messages}] if isinstance(messages, str) else messages


def shown(chat: Chat) -> Chat:
    """Returns the messages without thinking. Tool calls are numbered, as random ids would tell equal episodes apart."""
    numbers: dict[Any, int] = {}

    def number_of(call_id: Any) -> int:
        return numbers.setdefault(call_id, len(numbers) + 1)

    return [_shown_message(message, number_of) for message in chat]


def _shown_message(message: dict[str, Any], number_of: Callable[[Any], int]) -> dict[str, Any]:
    [in_words] = as_words([message])
    text = content_of(in_words)
    if message.get("role") == "assistant":
        text = after_thinking(text) or ""
    result: dict[str, Any] = {"role": message.get("role"), "content": text}
    if message.get("name"):
        result["name"] = message["name"]
    if images := images_in([message]):
        result["images"] = images
    for call in message.get("tool_calls") or []:
        numbered = {"id": number_of(call["id"])} if call.get("id") else {}
        result.setdefault("tool_calls", []).append(call.get("function", call) | numbered)
    if message.get("tool_call_id"):
        result["tool_call_id"] = number_of(message["tool_call_id"])
    return result


def conversations_in(transcript: list[dict[str, Any]]) -> Chat:
    """Returns each conversation that an agent has had with the model, one after the other, with a separator between."""
    conversations: list[Chat] = []
    call: Chat = []
    for entry in transcript:
        call = call[: entry["kept"]] + entry["messages"]
        conversations = [earlier for earlier in conversations if not _is_continued(earlier, call)]
        conversations.append(call)
    first, *later = conversations or [[]]
    return first + [message for conversation in later for message in (_NEW_CONVERSATION, *conversation)]


def _is_continued(earlier: Chat, call: Chat) -> bool:
    start = call[: len(earlier)]
    return len(call) > len(earlier) and (start == earlier or shown(start) == shown(earlier))
