"""Converts chats, in the forms that data sets store them in, to lists of {role, content} messages."""

import json
import re
from typing import Any

from grpo.data.record import BadRow, normalize_accents, normalize_name, parse_cell
from grpo.data.tool_messages import CALL_ROLES, with_tool_calls
from grpo.errors import shorten
from grpo.images import content_of
from grpo.types import Chat

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", *CALL_ROLES)},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "human": "user",
}
IMAGE_KEYS = ("bytes", "image", "image_url", "url", "path")  # under which an object may hold its image
CHAT_AS_TEXT = re.compile(r"""\[\s*\{.*?["'](role|from)["']\s*:\s*["'](user|human|system)["']""", re.I | re.DOTALL)


def read_chat(value: Any, column: str) -> tuple[Chat, Chat]:
    """Returns the messages that the model is to answer and, apart from them, any assistant's messages at the end.

    A call among the latter keeps its text, which may be the gold value.
    """
    chat, replies = _asked_and_replies(value, column)
    return with_tool_calls(chat, column), [reply | {"role": "assistant"} for reply in replies]


def read_whole_chat(value: Any, column: str) -> Chat:
    chat, replies = _asked_and_replies(value, column)
    return with_tool_calls(chat + replies, column)


def _asked_and_replies(value: Any, column: str) -> tuple[Chat, Chat]:
    given = parse_cell(value, column) if isinstance(value, str) else value
    if not isinstance(given, list):
        raise _not_a_chat(value, column)
    chat = [_read_message(message, column) for message in given]
    replies: Chat = []
    if chat[-1]["role"] == "user" and chat[-1]["content"].strip():
        return chat, []
    while chat and chat[-1]["role"] in ("assistant", *CALL_ROLES):
        replies.insert(0, chat.pop())
    if not any(message["content"].strip() for message in chat if message["role"] != "system"):
        raise BadRow(f"`{column}` has no message for the model to answer. Give it a user's turn, or remove the row")
    return chat, replies


def _read_message(given: Any, column: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise _not_a_chat(given, column)
    role = given.get("role")
    content = given.get("content")
    if len(given) == 2 and role in ("user", "assistant", "system") and isinstance(content, str):
        return {"role": role, "content": normalize_accents(content)}
    # Parquet pads a message with the other messages' keys, and chat templates test which keys are there.
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    content = "" if message.keys() & {"tool_calls", "function_call"} else None  # a call of a tool needs no text
    content = message.pop("value", content)  # ShareGPT's key
    content = message.pop("content", content)
    if role in CALL_ROLES and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    images = message.get("images")
    if isinstance(content, str) and images and isinstance(images, list):  # as Ollama has them
        content = [*({"image": image} for image in images), {"text": content}]
    if isinstance(content, list):
        message |= content_of(_read_part(part, column) for part in content)
        content = message.pop("content")
        if "images" in message:  # an empty part stands for an image from the row's column of images
            message["images"] = [part if part.keys() & IMAGE_KEYS else None for part in message["images"]]
    if not isinstance(role, str) or not isinstance(content, str):
        raise _not_a_chat(given, column)
    if normalize_name(role) not in _ROLES:  # a template may drop its message, and an answer could pass for a prompt
        raise BadRow(f"`{column}` has the role {shorten(repr(role), 40)}. Make it system, user, assistant or tool")
    return {"role": _ROLES[normalize_name(role)], "content": normalize_accents(content), **message}


def _read_part(given: Any, column: str) -> str | dict[str, Any]:
    """Returns a part's text, or the part itself if it is an image."""
    part = {key: value for key, value in given.items() if value} if isinstance(given, dict) else {}
    if part.get("type") in ("image", "image_url", "input_image") or part.keys() & {"image", "image_url"}:
        return part
    if isinstance(given, dict) and isinstance(given.get("text"), str):
        return str(given["text"])
    raise BadRow(f"`{column}` has the part {shorten(repr(given), 60)}. Only text and images can be trained on")


def _not_a_chat(value: Any, column: str) -> BadRow:
    return BadRow(
        f"`{column}` has {shorten(repr(value), 60)}. "
        'Make it text, or a list of messages like {"role": "user", "content": "..."}'
    )
