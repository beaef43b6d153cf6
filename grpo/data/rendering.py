"""Turns a chat into what the model reads, alike for prompts, demonstrations and an episode's later turns."""

import contextlib
import itertools
import json
from collections.abc import Callable
from typing import Any

from grpo.images import with_parts
from grpo.types import Chat, Tokenizer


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
    parsed = [with_parsed_arguments(message) for message in chat]
    if parsed != chat:
        with contextlib.suppress(TypeError):  # DeepSeek's template takes the arguments only as text
            return str(tokenizer.apply_chat_template(parsed, tokenize=False, **options))
    return str(tokenizer.apply_chat_template(chat, tokenize=False, **options))


def with_system(chat: Chat, system: str | None) -> Chat:
    """Puts the system message first, unless the chat has its own."""
    return [{"role": "system", "content": system}, *chat] if system and not has_system(chat) else chat


def has_system(chat: Chat) -> bool:
    return chat[0]["role"] in ("system", "developer")


def with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Parses a tool call's arguments. OpenAI's API has them as JSON text, which a template would encode again."""
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(_parsed, calls))} if isinstance(calls, list) else message


def _parsed(call: Any) -> Any:
    match call:
        case {"function": function}:
            return call | {"function": _parsed(function)}
        case {"arguments": str(text)}:
            with contextlib.suppress(ValueError, RecursionError):  # a malformed call stays as it was written
                return call | {"arguments": json.loads(text or "{}")}
    return call


def one_bos(tokenizer: Tokenizer) -> Callable[[list[int]], list[int]]:
    """Returns a function that gives tokens exactly one BOS, if the tokenizer would add one or they have any."""
    bos = tokenizer.bos_token_id
    adds_one = tokenizer.encode("a")[0] == bos

    def with_one(ids: list[int]) -> list[int]:
        if adds_one or ids[:1] == [bos]:
            return [bos, *itertools.dropwhile(lambda token: token == bos, ids)]
        return ids

    return with_one
