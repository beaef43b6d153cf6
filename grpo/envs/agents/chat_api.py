"""Reads the requests of /v1/chat/completions, and writes its answers."""

import time
from typing import Annotated, Literal

import msgspec

from grpo.envs.agents import api
from grpo.envs.agents.api import Call, Json, Reply

_Stop = Annotated[str, msgspec.Meta(min_length=1)]


class _Called(msgspec.Struct):
    name: str
    arguments: str = "{}"


class _ToolCall(msgspec.Struct):
    id: str
    function: _Called


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[api.Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    def plain(self) -> Json:
        calls = [api.tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        return api.message_of(
            self.role,
            self.content,
            tool_calls=calls,
            reasoning_content=self.reasoning_content or self.reasoning,
            tool_call_id=self.tool_call_id,
        )


class _Tool(msgspec.Struct):
    function: api.Function


class _Body(api.Body):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[_Tool] | None = None
    n: api.Count | None = None
    max_tokens: api.Count | None = None
    max_completion_tokens: api.Count | None = None
    stop: _Stop | list[_Stop] | None = None
    response_format: Json | None = None


def read(given: Json) -> Call:
    body = msgspec.convert(given, _Body)
    return body.call(
        given,
        body.response_format,
        messages=[message.plain() for message in body.messages],
        tools=[tool.function.as_tool() for tool in body.tools or ()],
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop or [],
        choices=body.n or 1,
    )


def answer(given: Json, replies: list[Reply]) -> Json:
    prompt = replies[0].prompt_tokens
    completion = sum(reply.completion_tokens for reply in replies)
    return {
        "id": replies[0].id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": api.MODEL,
        "choices": [_choice(index, reply) for index, reply in enumerate(replies)],
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion},
    }


def _choice(index: int, reply: Reply) -> Json:
    message = reply.message | {"refusal": None}
    reason = "stop"
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        reason = "tool_calls"
    if reply.is_cut:
        reason = "length"
    return {"index": index, "message": message, "finish_reason": reason, "logprobs": None}


def events(given: Json, replies: list[Reply]) -> list[bytes]:
    """Returns the answer as a stream. Each message comes whole, since tool calls are read from the finished text."""
    whole = answer(given, replies)
    choices = whole.pop("choices")
    usage = whole.pop("usage")
    chunks: list[Json] = []
    for choice in choices:
        index = choice["index"]
        delta = choice["message"]
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(calls)]
        chunks.append({"choices": [{"index": index, "delta": delta, "finish_reason": None}]})
        chunks.append({"choices": [{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    options = given.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    head = whole | {"object": "chat.completion.chunk"}
    return [api.event(head | chunk) for chunk in chunks] + [b"data: [DONE]\n\n"]
