"""Converts the older ways to store a call of a tool to `tool_calls`, which is the only one that chat templates read."""

import json
import re
from typing import Any

from grpo.data.record import BadRow, parse_cell
from grpo.errors import shorten
from grpo.types import Chat

CALL_ROLES = ("function_call", "tool_call")  # of ShareGPT and LLaMA-Factory, and of ms-swift
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>\s*([\[{].*?[\]}])\s*</tool_call>", re.DOTALL)


def with_tool_calls(chat: Chat, column: str) -> Chat:
    """Returns the chat with such calls converted. Each gets an id, which the tool's reply to it then names."""
    converted: Chat = []
    unanswered: list[dict[str, Any]] = []
    count = 0
    for given in chat:
        message = dict(given)
        if message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        elif message["role"] not in CALL_ROLES:
            unanswered = []

        calls = []
        for function in _take_functions(message, column):
            count += 1
            calls.append({"id": f"call{count:05d}", "type": "function", "function": function})  # Mistral wants 9 long
        if calls:
            message |= {"role": "assistant", "tool_calls": calls}
            unanswered += calls
        elif isinstance(message.get("tool_calls"), str):
            message["tool_calls"] = _as_list(parse_cell(message["tool_calls"] or "[]", column))

        if given["role"] in CALL_ROLES and converted and _is_one_turn(converted[-1], message):
            earlier = converted[-1]
            earlier["tool_calls"] = [*earlier.get("tool_calls", ()), *calls]
        else:
            converted.append(message)
    return converted


def _is_one_turn(earlier: dict[str, Any], call: dict[str, Any]) -> bool:
    """Says whether the call goes on from the assistant's message before it, with the same weight or flags."""

    def other_keys(message: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in message.items() if key not in ("content", "tool_calls")}

    return not call["content"] and other_keys(earlier) == other_keys(call)


def _take_functions(message: dict[str, Any], column: str) -> list[dict[str, str]]:
    """Removes the calls that a message has in an older form, and returns each one's name and arguments."""
    if message["role"] in CALL_ROLES:
        message["content"], texts = _prose_and_calls(message["content"])
        functions = [function for text in texts for function in _as_list(parse_cell(text, column))]
        if not functions:
            raise BadRow(f"`{column}` has a {message['role']} with no call in it. Remove that message")
    elif message.get("function_call"):  # OpenAI's API before it had `tool_calls`
        given = message.pop("function_call")
        functions = [parse_cell(given, column) if isinstance(given, str) else given]
    else:
        return []
    return [_function(function, column) for function in functions]


def _prose_and_calls(text: str) -> tuple[str, list[str]]:
    """Parts the calls' JSON from what LLaMA-Factory lets stand beside it: a thought, or prose and tags."""
    thought = _THOUGHT.match(text)
    prose = thought[0].strip() if thought else ""
    rest = text[thought.end() :] if thought else text
    tagged = _TAGGED_CALL.findall(rest)
    if rest.lstrip().startswith(("{", "[")) or not tagged:
        return prose, [rest]
    return _TAGGED_CALL.sub("", text).strip(), tagged


def _function(given: Any, column: str) -> dict[str, str]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(
            f"`{column}` has the call {shorten(repr(given), 60)}. "
            + 'Make it like {"name": "f", "arguments": {"x": 1}}'
        )
    arguments = function.get("arguments") or function.get("parameters") or {}
    # As text, which is how OpenAI's API has them, an argument that is null can't be taken for Parquet's padding.
    as_text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    return {"name": function["name"], "arguments": as_text}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def wrapped(item: Any) -> Any:
    """Returns a tool's schema, or a call, inside the object that templates expect: {"type": "function", ...}."""
    if not isinstance(item, dict) or "name" not in item or "function" in item:
        return item
    outer = {key: value for key, value in item.items() if key == "id"}
    function = {key: value for key, value in item.items() if key not in ("id", "type")}
    return outer | {"type": "function", "function": function}
