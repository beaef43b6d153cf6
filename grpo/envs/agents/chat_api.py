"""Reads the requests of /v1/chat/completions, and writes its answers."""

import time
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from grpo.envs.agents import api, bodies
from grpo.envs.agents.api import Call, Json, Reply, TextKey

_DONE = b"data: [DONE]\n\n"


class _Called(msgspec.Struct):
    name: str
    arguments: str = "{}"


class _ToolCall(msgspec.Struct):
    id: str
    function: _Called


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[api.Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None  # marks a prefill, in DeepSeek's and Mistral's APIs

    def plain(self) -> Json:
        calls = [api.tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        return api.message_of(
            self.role,
            self.content,
            name=self.name,
            tool_calls=calls,
            reasoning_content=self.reasoning_content or self.reasoning,
            tool_call_id=self.tool_call_id,
        )


class _Tool(msgspec.Struct):
    function: bodies.Function


class _JsonSchema(msgspec.Struct):
    schema: Json | None = None
    strict: bool | None = None


class _ResponseFormat(bodies.Format):
    json_schema: _JsonSchema | None = None


class ChoicesBody(bodies.Body, kw_only=True):
    """Holds the fields that the requests for chat completions and for plain completions have."""

    n: api.Count | None = None
    max_tokens: api.Count | None = None
    stop: api.Stop | list[api.Stop] | None = None
    response_format: _ResponseFormat | None = None

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def wanted_format(self) -> bodies.Format:
        given = self.response_format
        if given and given.json_schema:
            return bodies.Format(given.type, given.json_schema.schema, given.json_schema.strict)
        return given or bodies.Format()


class _Body(ChoicesBody):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: api.Count | None = None
    continue_final_message: bool | None = None  # vLLM's addition


def read(given: Json, earlier: Mapping[str, Reply]) -> list[Call]:
    body = msgspec.convert(given, _Body)
    if given.get("echo"):
        raise bodies.unsupported("echo")
    messages = [message.plain() for message in body.messages]
    prefill = ""
    if body.continue_final_message or body.messages[-1].prefix:
        messages, prefill = api.without_prefill(messages)
    call = body.call(
        given,
        [tool.function for tool in body.tools or ()],
        bodies.openai_tool_choice(body.tool_choice, body.parallel_tool_calls),
        body.wanted_format(),
        messages=messages,
        prefill=prefill,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=body.stops(),
        choices=body.n or 1,
    )
    return [call]


def answer(given: Json, replies: list[Reply]) -> Json:
    choices = [_choice(index, reply) for index, reply in enumerate(replies)]
    return head_of(replies[0].id, "chat.completion") | {"choices": choices, "usage": usage_of(replies)}


def head_of(reply_id: str, kind: str) -> Json:
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": api.MODEL}


def usage_of(replies: list[Reply]) -> Json:
    prompt = sum(reply.prompt_tokens for reply in replies)
    completion = sum(len(reply.token_ids) for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def last_events(given: Json, head: Json, replies: list[Reply]) -> bytes:
    """Returns the end of a stream, with the usage if the request asks for that."""
    options = given.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        return api.event(head | {"choices": [], "usage": usage_of(replies)}) + _DONE
    return _DONE


def _choice(index: int, reply: Reply) -> Json:
    message = reply.message | {"refusal": None}
    if "tool_calls" in message:
        message["content"] = message["content"] or None
    return {"index": index, "message": message, "finish_reason": _finish_reason(reply), "logprobs": None}


def _finish_reason(reply: Reply) -> str:
    if reply.is_cut:
        return "length"
    return "tool_calls" if "tool_calls" in reply.message else "stop"


class _Chunks:
    def __init__(self, given: Json) -> None:
        self._given = given
        self._head: Json = {}

    def begin(self, reply_ids: list[str], prompt_tokens: int) -> bytes:
        self._head = head_of(reply_ids[0], "chat.completion.chunk")
        return b"".join(self._chunk(choice, {"role": "assistant"}) for choice in range(len(reply_ids)))

    def add(self, choice: int, key: TextKey, text: str) -> bytes:
        return self._chunk(choice, {key: text})

    def end(self, replies: list[Reply]) -> bytes:
        chunks = []
        for choice, reply in enumerate(replies):
            calls = reply.message.get("tool_calls", ())
            for number, call in enumerate(calls):
                chunks.append(self._chunk(choice, {"tool_calls": [call | {"index": number}]}))
            if not (calls or reply.message["content"]):  # or the pieces would add up to null
                chunks.append(self._chunk(choice, {"content": ""}))
            chunks.append(self._chunk(choice, {}, _finish_reason(reply)))
        return b"".join(chunks) + last_events(self._given, self._head, replies)

    def _chunk(self, choice: int, delta: Json, reason: str | None = None) -> bytes:
        return api.event(self._head | {"choices": [{"index": choice, "delta": delta, "finish_reason": reason}]})


def stream(given: Json) -> api.Stream:
    return _Chunks(given)
