"""Reads the requests of /v1/responses, and writes its answers. Its items become the messages of a chat."""

import time
from collections.abc import Iterator
from typing import Literal

import msgspec

from grpo.envs.agents import api
from grpo.envs.agents.api import ApiError, Call, Json, Reply
from grpo.types import Chat


class _Item(msgspec.Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[api.Part] | None = None
    output: str | list[api.Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"


class _Tool(msgspec.Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Text(msgspec.Struct):
    format: Json | None = None


class _Body(api.Body):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[_Tool] | None = None
    max_output_tokens: api.Count | None = None
    previous_response_id: str | None = None
    text: _Text | None = None


def read(given: Json) -> Call:
    body = msgspec.convert(given, _Body)
    items = [_Item(content=body.input)] if isinstance(body.input, str) else body.input
    if not items:
        raise ApiError("`input` is empty.", param="input")
    return body.call(
        given,
        body.text.format if body.text else None,
        messages=_messages(items),
        tools=[api.Function(tool.name, tool.description, tool.parameters).as_tool() for tool in body.tools or ()],
        max_tokens=body.max_output_tokens,
        previous=body.previous_response_id,
        instructions=[api.message_of("system", body.instructions)] if body.instructions else [],
    )


def _messages(items: list[_Item]) -> Chat:
    """Joins the items of one turn of the model, which are its reasoning, its text and its calls, into one message."""
    chat: Chat = []
    for item in items:
        if item.type == "function_call_output":
            chat.append(api.message_of("tool", item.output, tool_call_id=item.call_id))
        elif item.type == "message" and item.role != "assistant":
            chat.append(api.message_of(item.role, item.content))
        else:
            if _begins_a_turn(item, chat):
                chat.append(api.message_of("assistant", ""))
            _add_to_turn(item, chat[-1])
    return chat


def _begins_a_turn(item: _Item, chat: Chat) -> bool:
    """Says whether an item of the model's is no part of the last message. Only calls can follow a turn's text."""
    if not chat or chat[-1]["role"] != "assistant":
        return True
    return item.type != "function_call" and bool(chat[-1]["content"])


def _add_to_turn(item: _Item, turn: Json) -> None:
    if item.type == "function_call":
        turn.setdefault("tool_calls", []).append(api.tool_call(item.call_id, item.name, item.arguments))
    elif text := api.text_of(item.content):
        key = "reasoning_content" if item.type == "reasoning" else "content"
        turn[key] = text


def _output(reply: Reply, status: str) -> list[Json]:
    """Returns the reply as items: its reasoning, its text and its calls."""
    message = reply.message
    output: list[Json] = []
    if reasoning := message.get("reasoning_content"):
        content: list[Json] = [{"type": "reasoning_text", "text": reasoning}]
        output.append({"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content})
    if message["content"] or "tool_calls" not in message:
        content = [{"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}]
        item = {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "status": status, "content": content}
        output.append(item)
    for call in message.get("tool_calls", ()):
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        output.append({"type": "function_call", "status": "completed", **ids, **call["function"]})
    return output


def answer(given: Json, replies: list[Reply]) -> Json:
    [reply] = replies
    status = "incomplete" if reply.is_cut else "completed"
    return {
        "id": reply.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": api.MODEL,
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut else None,
        "error": None,
        "output": _output(reply, status),
        "parallel_tool_calls": given.get("parallel_tool_calls") is not False,
        "tool_choice": given.get("tool_choice") or "auto",
        "tools": given.get("tools") or [],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def events(given: Json, replies: list[Reply]) -> list[bytes]:
    whole = answer(given, replies)
    begun: Json = whole | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    listed: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        listed += ((kind, fields | {"output_index": index}) for kind, fields in _events_of(item))
    listed.append((whole["status"], {"response": whole}))
    return [
        api.event({"type": f"response.{kind}", "sequence_number": number, **fields}, f"response.{kind}")
        for number, (kind, fields) in enumerate(listed)
    ]


def _events_of(item: Json) -> Iterator[tuple[str, Json]]:
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
    else:
        [part] = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
