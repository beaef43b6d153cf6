"""Reads the requests of /v1/responses, and writes its answers. Its items become the messages of a chat."""

import itertools
import time
from collections.abc import Mapping
from typing import Literal

import msgspec

from grpo.envs.agents import api, bodies
from grpo.envs.agents.api import ApiError, Call, Json, Reply, TextKey
from grpo.types import Chat


class _Item(msgspec.Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[api.Part] | None = None
    output: str | list[api.Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"


class _Tool(bodies.Function, kw_only=True):
    type: Literal["function"]


class _Text(msgspec.Struct):
    format: bodies.Format | None = None


class _Body(bodies.Body):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: api.Count | None = None
    previous_response_id: str | None = None
    text: _Text | None = None


def read(given: Json, earlier: Mapping[str, Reply]) -> list[Call]:
    if given.get("prompt"):  # one that is stored at OpenAI
        raise bodies.unsupported("prompt")
    body = msgspec.convert(given, _Body)
    items = [_Item(content=body.input)] if isinstance(body.input, str) else body.input
    if not items:
        raise ApiError("`input` is empty.", param="input")
    call = body.call(
        given,
        list(body.tools or ()),
        bodies.openai_tool_choice(body.tool_choice, body.parallel_tool_calls),
        (body.text and body.text.format) or bodies.Format(),
        messages=_messages([_whole(item, earlier) for item in items]),
        max_tokens=body.max_output_tokens,
        previous=body.previous_response_id,
        instructions=[api.message_of("system", body.instructions)] if body.instructions else [],
    )
    return [call]


def _whole(item: _Item, earlier: Mapping[str, Reply]) -> _Item:
    """Returns the item with its type, or the earlier one that it stands for. Many send reasoning back by its id."""
    is_a_reference = item.type == "item_reference" or (not item.type and item.id and item.content is None)
    if is_a_reference or (item.type == "reasoning" and not item.content):
        reply = earlier.get((item.id or "").rpartition("_")[2])
        for made in _output(reply) if reply else ():
            if made["id"] == item.id:
                return msgspec.convert(made, _Item)
    if is_a_reference:
        raise ApiError(f"No response of this episode has an item {str(item.id)[:100]!r}.", "item_not_found", "input")
    return msgspec.structs.replace(item, type=item.type or "message")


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


def _status(reply: Reply) -> str:
    return "incomplete" if reply.is_cut else "completed"


def _text_item(reply_id: str, key: TextKey, text: str, status: str) -> Json:
    """Returns an item of reasoning or a message. The id of each item ends with that of its reply."""
    if key == "reasoning_content":
        content: list[Json] = [{"type": "reasoning_text", "text": text}]
        return {"type": "reasoning", "id": f"rs_{reply_id}", "summary": [], "content": content}
    content = [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
    return {"type": "message", "id": f"msg_{reply_id}", "role": "assistant", "status": status, "content": content}


def _output(reply: Reply) -> list[Json]:
    """Returns the reply as items: its reasoning, its text and its calls."""
    message = reply.message
    output = [_text_item(reply.id, key, message[key], _status(reply)) for key in api.text_keys_of(message)]
    for call in message.get("tool_calls", ()):
        ids = {"id": f"fc_{call['id']}_{reply.id}", "call_id": call["id"]}
        output.append({"type": "function_call", "status": "completed", **ids, **call["function"]})
    return output


def _begun(given: Json, reply_id: str) -> Json:
    return {
        "id": reply_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": api.MODEL,
        "status": "in_progress",
        "incomplete_details": None,
        "error": None,
        "output": [],
        "parallel_tool_calls": given.get("parallel_tool_calls") is not False,
        "tool_choice": given.get("tool_choice") or "auto",
        "tools": given.get("tools") or [],
        "usage": None,
    }


def _finished(begun: Json, reply: Reply) -> Json:
    return begun | {
        "status": _status(reply),
        "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut else None,
        "output": _output(reply),
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(reply.token_ids),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + len(reply.token_ids),
        },
    }


def answer(given: Json, replies: list[Reply]) -> Json:
    [reply] = replies
    return _finished(_begun(given, reply.id), reply)


def counted(tokens: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": tokens}


class _Events:
    def __init__(self, given: Json) -> None:
        self._given = given
        self._begun: Json = {}
        self._numbers = itertools.count()
        self._index = -1  # of the last item
        self._key: TextKey | None = None  # of the item that is open
        self._pieces: list[str] = []  # of that item

    def begin(self, reply_ids: list[str], prompt_tokens: int) -> bytes:
        self._begun = _begun(self._given, reply_ids[0])
        return self._event("created", response=self._begun) + self._event("in_progress", response=self._begun)

    def add(self, choice: int, key: TextKey, text: str) -> bytes:
        opening = b"" if key == self._key else self._close_text("completed") + self._open_text(key)
        self._pieces.append(text)
        item = _text_item(self._begun["id"], key, text, "in_progress")
        return opening + self._of_part(f"{item['content'][0]['type']}.delta", item, delta=text, logprobs=[])

    def end(self, replies: list[Reply]) -> bytes:
        [reply] = replies
        whole = _finished(self._begun, reply)
        events = []
        if "content" in api.text_keys_of(reply.message) and self._key != "content":  # it is empty
            events.append(self.add(0, "content", ""))
        events.append(self._close_text(whole["status"]))
        events += [self._call(item) for item in whole["output"] if item["type"] == "function_call"]
        events.append(self._event(whole["status"], response=whole))
        return b"".join(events)

    def _open_text(self, key: TextKey) -> bytes:
        self._index += 1
        self._key = key
        self._pieces = []
        item = _text_item(self._begun["id"], key, "", "in_progress")
        added = self._of_item("output_item.added", item=item | {"content": []})
        return added + self._of_part("content_part.added", item, part=item["content"][0])

    def _close_text(self, status: str) -> bytes:
        if not self._key:
            return b""
        item = _text_item(self._begun["id"], self._key, "".join(self._pieces), status)
        [part] = item["content"]
        return (
            self._of_part(f"{part['type']}.done", item, text=part["text"], logprobs=[])
            + self._of_part("content_part.done", item, part=part)
            + self._of_item("output_item.done", item=item)
        )

    def _call(self, item: Json) -> bytes:
        self._index += 1
        arguments = item["arguments"]
        return (
            self._of_item("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
            + self._of_item("function_call_arguments.delta", item_id=item["id"], delta=arguments)
            + self._of_item("function_call_arguments.done", item_id=item["id"], arguments=arguments, name=item["name"])
            + self._of_item("output_item.done", item=item)
        )

    def _of_part(self, kind: str, item: Json, **fields: object) -> bytes:
        return self._of_item(kind, item_id=item["id"], content_index=0, **fields)

    def _of_item(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, output_index=self._index, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        name = f"response.{kind}"
        return api.event({"type": name, "sequence_number": next(self._numbers), **fields}, name)


def stream(given: Json) -> api.Stream:
    return _Events(given)
