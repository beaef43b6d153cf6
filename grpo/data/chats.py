"""Converts chats, in the forms that data sets store them in, to lists of {role, content} messages."""

import ast
import contextlib
import copy
import json
import re
from typing import Any

from grpo.data.record import is_too_deep, normalize_accents, normalize_name
from grpo.errors import shorten
from grpo.images import content_of, with_parts
from grpo.types import Chat, Tokenizer

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "ai", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}
_IMAGE_KEYS = {"bytes", "image", "image_url", "url", "path"}
CHAT_AS_TEXT = re.compile(r"""\[\s*\{.*?["'](role|from)["']\s*:\s*["'](user|human|system)["']""", re.I | re.DOTALL)


class BadRow(Exception):
    """Says what is wrong with a row and how to fix it. The caller adds the file and line."""


def parse_cell(text: str, column: str) -> Any:
    """Parses a list or an object that a cell holds as text: JSON, or Python's own notation if pandas wrote it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        if isinstance(value, dict | list) and not is_too_deep(value):
            return value
    raise BadRow(f"`{column}` is {shorten(text, 60)}, which is not a list or an object in valid JSON. Mend it")


def read_chat(value: Any, column: str) -> tuple[Chat, Chat]:
    """Returns the messages that the model is to answer and, apart from them, any assistant's messages at the end."""
    given = parse_cell(value, column) if isinstance(value, str) else value
    if not isinstance(given, list):
        raise _not_a_chat(value, column)
    chat = [_read_message(message, column) for message in given]
    replies: Chat = []
    if chat[-1]["role"] == "user" and chat[-1]["content"].strip():
        return chat, []
    while chat and chat[-1]["role"] == "assistant":
        replies.insert(0, chat.pop())
    if not any(message["content"].strip() for message in chat if message["role"] != "system"):
        raise BadRow(f"`{column}` has no message for the model to answer. Give it a user's turn, or remove the row")
    return chat, replies


def without_nulls(value: Any) -> Any:
    """Drops every key whose value is null. Parquet gives each object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def render(
    tokenizer: Tokenizer, chat: Chat, arguments: dict[str, Any], reply_start: str = "", is_whole: bool = False
) -> str:
    """Applies the chat template. Unless the chat is whole, the text ends where the model is to go on writing."""
    chat = with_parts(chat, lambda _: {"type": "image"})
    if reply_start:
        chat = [*chat, {"role": "assistant", "content": reply_start}]
    options: dict[str, Any] = arguments | {
        "add_generation_prompt": not (reply_start or is_whole),
        "continue_final_message": bool(reply_start),
    }
    if (parsed := [with_parsed_arguments(message) for message in chat]) != chat:
        with contextlib.suppress(TypeError):  # DeepSeek's template takes the arguments only as text
            return str(tokenizer.apply_chat_template(parsed, tokenize=False, **options))
    return str(tokenizer.apply_chat_template(chat, tokenize=False, **options))


def with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Parses a tool call's arguments. OpenAI's API has them as JSON text, which a template would encode again."""
    if not isinstance(message.get("tool_calls"), list):
        return message
    message = message | {"tool_calls": [_copied(call) for call in message["tool_calls"]]}
    for call in message["tool_calls"]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
            with contextlib.suppress(ValueError, RecursionError):  # a malformed call stays as it was written
                function["arguments"] = json.loads(text or "{}")
    return message


def _copied(call: Any) -> Any:
    return {key: copy.copy(value) for key, value in call.items()} if isinstance(call, dict) else call


def _read_message(given: Any, column: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise _not_a_chat(given, column)
    role, content = given.get("role"), given.get("content")
    if len(given) == 2 and role in ("user", "assistant", "system") and isinstance(content, str):
        return {"role": role, "content": normalize_accents(content)}
    # Parquet pads a message with the other messages' keys, and chat templates test which keys are there.
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if isinstance(content, str) and message.get("images") and isinstance(message["images"], list):  # as Ollama has them
        content = [*({"image": image} for image in message["images"]), {"text": content}]
    if isinstance(content, list):
        message |= content_of(_read_part(part, column) for part in content)
        content = message.pop("content")
        if "images" in message:  # an empty part stands for one of the row's column
            message["images"] = [part if part.keys() & _IMAGE_KEYS else None for part in message["images"]]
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
