"""Reads the requests of Anthropic's /v1/messages, and writes its answers. Its blocks become the messages of a chat."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

import msgspec

from grpo.envs.agents import api, bodies
from grpo.envs.agents.api import ApiError, Call, Json, Reply, TextKey
from grpo.types import Chat

_BILLING_LINE = "x-anthropic-billing-header"  # Claude Code's first system block, which changes with every request
_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}
_MODES: dict[str, Literal["auto", "none", "required"]] = {"auto": "auto", "none": "none", "any": "required"}


class _Source(msgspec.Struct):
    type: str
    data: str = ""
    url: str = ""
    content: "str | list[_Block]" = ""


class _Block(msgspec.Struct):
    type: str
    text: str = ""
    thinking: str = ""
    source: _Source | str | None = None  # of an image or a document; a search result's is its address
    title: str | None = None
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def function(self) -> bodies.Function:
        if self.type not in (None, "custom") or not self.name or self.input_schema is None:
            cause = f"The tool {self.name[:100]!r} needs a name and an `input_schema`. Anthropic's own are not served."
            raise ApiError(cause, "unsupported_parameter", "tools")
        return bodies.Function(self.name, self.description, self.input_schema, self.strict)


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def plain(self) -> bodies.ToolChoice:
        if self.type == "tool":
            return bodies.ToolChoice("required", (self.name,), one_call=True)
        return bodies.ToolChoice(_MODES[self.type], one_call=bool(self.disable_parallel_tool_use))


class _Thinking(msgspec.Struct):
    type: str


class _OutputConfig(msgspec.Struct):
    format: bodies.Format | None = None


class _Body(bodies.Body):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: api.Count | None = None
    stop_sequences: list[api.Stop] | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: bodies.Format | None = None  # as the beta has it


def read(given: Json, earlier: Mapping[str, Reply]) -> list[Call]:
    body = msgspec.convert(given, _Body)
    messages = _chat(body)
    if not messages:
        raise ApiError("`messages` have no content.", param="messages")
    prefill = ""
    if messages[-1]["role"] == "assistant":
        messages, prefill = api.without_prefill(messages)
    blocks = (block for message in body.messages for block in _blocks(message.content))
    call = body.call(
        given,
        [tool.function() for tool in body.tools or ()],
        (body.tool_choice or _ToolChoice()).plain(),
        (body.output_config and body.output_config.format) or body.output_format or bodies.Format(),
        messages=messages,
        prefill=prefill,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or [],
        thinks=body.thinking is not None and body.thinking.type != "disabled",
        failed_calls=frozenset(block.tool_use_id for block in blocks if block.is_error),
    )
    return [call]


def _chat(body: _Body) -> Chat:
    """Returns the conversation. As at Anthropic, messages in a row with the same role are one turn."""
    system = [_Message("system", body.system)] if body.system else []
    chat: Chat = []
    for role, messages in itertools.groupby([*system, *body.messages], lambda message: message.role):
        blocks = [block for message in messages for block in _blocks(message.content)]
        if role == "assistant":
            chat.append(_turn(blocks))
            continue
        chat += [_result(block) for block in blocks if block.type == "tool_result"]
        said = [block for block in blocks if block.type != "tool_result"]
        if role == "system":
            said = [block for block in said if not block.text.startswith(_BILLING_LINE)]
        if said:
            chat.append(api.message_of(role, _parts(said)))
    return chat


def _blocks(content: str | list[_Block] | None) -> list[_Block]:
    return content if isinstance(content, list) else [_Block("text", content or "")]


def _turn(blocks: list[_Block]) -> Json:
    """Returns the model's message. Its texts are joined as they are, since one may be a prefill of the next."""
    texts = []
    thoughts = []
    calls = []
    for block in blocks:
        if block.type == "text":
            texts.append(block.text)
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            calls.append(api.tool_call(block.id, block.name, json.dumps(block.input)))
        elif block.type != "redacted_thinking":
            raise _unreadable(block)
    return api.message_of("assistant", "".join(texts), reasoning_content="".join(thoughts), tool_calls=calls)


def _result(block: _Block) -> Json:
    message = api.message_of("tool", _parts(_blocks(block.content)), tool_call_id=block.tool_use_id)
    if block.is_error and not message["content"].lower().startswith("error"):  # no template has a place for the flag
        message["content"] = f"Error: {message['content']}"
    return message


def _parts(blocks: list[_Block]) -> list[api.Part]:
    """Returns the blocks' texts and images, with a line break between two texts."""
    parts: list[api.Part] = []
    for part in _flattened(blocks):
        if parts and parts[-1].text and part.text:
            parts.append(api.Part(text="\n"))
        parts.append(part)
    return parts


def _flattened(blocks: list[_Block]) -> Iterator[api.Part]:
    for block in blocks:
        if block.title:
            yield api.Part(text=block.title)
        match block.type, block.source:
            case "text", _:
                yield api.Part(text=block.text)
            case "image", _Source(type="base64", data=data):
                yield api.Part("image_url", image_url=f"data:;base64,{data}")
            case "image", _Source(url=url):
                yield api.Part("image_url", image_url=url)
            case "document", _Source(type="text", data=data):
                yield api.Part(text=data)
            case "document", _Source(type="content", content=content):
                yield from _flattened(_blocks(content))
            case "search_result", str(address):
                yield api.Part(text=address)
                yield from _flattened(_blocks(block.content))
            case _:
                raise _unreadable(block)


def _unreadable(block: _Block) -> ApiError:
    kind = block.type[:100]
    return ApiError(f"Only text and images can be trained on, and a message has a block of type {kind}.", "not_text")


def _text_block(key: TextKey, text: str, signature: str) -> Json:
    """Returns a block of thinking or of text. Thinking is known again by its text, so any signature will do."""
    if key == "reasoning_content":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}


def _tool_use(call: Json) -> Json:
    function = call["function"]
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": msgspec.Raw(function["arguments"])}


def _ending(reply: Reply) -> Json:
    reason = "end_turn"
    if reply.is_cut:
        reason = "max_tokens"
    elif reply.stop:
        reason = "stop_sequence"
    elif "tool_calls" in reply.message:
        reason = "tool_use"
    return {"stop_reason": reason, "stop_sequence": reply.stop}


def _usage(prompt_tokens: int, sampled_tokens: int) -> Json:
    cached = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"input_tokens": prompt_tokens, "output_tokens": sampled_tokens, **cached}


def _head(reply_id: str) -> Json:
    return {"id": f"msg_{reply_id}", "type": "message", "role": "assistant", "model": api.MODEL}


def answer(given: Json, replies: list[Reply]) -> Json:
    [reply] = replies
    content = [_text_block(key, reply.message[key], reply.id) for key in api.text_keys_of(reply.message)]
    content += map(_tool_use, reply.message.get("tool_calls", ()))
    usage = _usage(reply.prompt_tokens, len(reply.token_ids))
    return _head(reply.id) | _ending(reply) | {"content": content, "usage": usage}


def counted(tokens: int) -> Json:
    return {"input_tokens": tokens}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded":  # frameworks know it by these words
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": message}}


def _event(kind: str, **fields: object) -> bytes:
    return api.event({"type": kind, **fields}, kind)


class _Events:
    def __init__(self) -> None:
        self._reply_id = ""
        self._index = -1  # of the last block
        self._key: TextKey | None = None  # of the block that is open

    def begin(self, reply_ids: list[str], prompt_tokens: int) -> bytes:
        [self._reply_id] = reply_ids
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return _event("message_start", message=_head(self._reply_id) | unfinished | {"usage": _usage(prompt_tokens, 0)})

    def add(self, choice: int, key: TextKey, text: str) -> bytes:
        opening = b""
        if key != self._key:
            opening = self._close_text() + self._start(_text_block(key, "", signature=""))
            self._key = key
        if key == "reasoning_content":
            return opening + self._delta("thinking_delta", thinking=text)
        return opening + self._delta("text_delta", text=text)

    def end(self, replies: list[Reply]) -> bytes:
        [reply] = replies
        events = []
        if "content" in api.text_keys_of(reply.message) and self._key != "content":  # it is empty
            events.append(self.add(0, "content", ""))
        events.append(self._close_text())
        for call in reply.message.get("tool_calls", ()):
            events.append(self._start(_tool_use(call) | {"input": {}}))
            events.append(self._delta("input_json_delta", partial_json=call["function"]["arguments"]))
            events.append(self._stop())
        usage = _usage(reply.prompt_tokens, len(reply.token_ids))
        events.append(_event("message_delta", delta=_ending(reply), usage=usage))
        events.append(_event("message_stop"))
        return b"".join(events)

    def _close_text(self) -> bytes:
        if self._key == "reasoning_content":
            return self._delta("signature_delta", signature=self._reply_id) + self._stop()
        return self._stop() if self._key else b""

    def _start(self, block: Json) -> bytes:
        self._index += 1
        return _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, **fields: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _stop(self) -> bytes:
        return _event("content_block_stop", index=self._index)


def stream(given: Json) -> api.Stream:
    return _Events()
