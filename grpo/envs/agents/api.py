"""Defines what all of the APIs have in common: a call, its replies, its errors and its messages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol

import msgspec

from grpo.data.rendering import with_parsed_arguments
from grpo.envs.forms import Form
from grpo.images import Image, content_of
from grpo.images.decoding import for_users, from_data_url
from grpo.types import Chat

MODEL = "policy"  # with no slash, which some frameworks take for a provider's prefix
Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1)]
Stop = Annotated[str, msgspec.Meta(min_length=1)]
RawPrompt = str | list[int]  # text or tokens that the model goes on from, with no chat template
TextKey = Literal["reasoning_content", "content"]
TEXT_KEYS: tuple[TextKey, ...] = ("reasoning_content", "content")  # of an answer, in the order that they are written

_TEXTS_OF_A_MESSAGE = ("content", "reasoning_content", "tool_calls", "tool_call_id", "name")


class ApiError(Exception):
    """Refuses a call. Clients give up on a status of 400 to 404, and retry after 5xx."""

    def __init__(self, message: str, code: str = "invalid_request", param: str | None = None, status: int = 400):
        super().__init__(message)
        self.code = code
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class Call:
    """Holds one request of an agent. Its messages are as in chat completions, with text and `images` for content."""

    messages: Chat
    tools: list[Json]
    form: Form | None  # that the answer must have
    may_call: int | None  # how many tools the reply may call; None for any number
    max_tokens: int | None
    stream: bool
    ignored: list[str]  # its sampling settings
    template_args: Json = field(default_factory=dict)
    thinks: bool | None = None  # whether it asks for thinking; the template's arguments win
    stop: list[str] = field(default_factory=list)
    choices: int = 1
    previous: str | None = None  # the id of a reply whose conversation comes before the messages
    instructions: Chat = field(default_factory=list)  # these come first, and are no part of such a conversation
    prefill: str = ""  # the beginning of the answer, which the agent has written
    prompt: RawPrompt | None = None  # in place of the messages
    failed_calls: frozenset[str] = frozenset()  # the ids of the tools' calls whose results it marks as errors

    def size(self) -> int:
        """Returns about how many characters there are to render, to tokenise or to search for. Images don't count."""
        texts = [[message.get(key) for key in _TEXTS_OF_A_MESSAGE if key in message] for message in self.messages]
        return len(msgspec.json.encode([texts, self.tools, self.template_args, self.stop, self.prefill, self.prompt]))

    def setting(self) -> str:
        """Returns what must stay the same, besides the messages, for a call to go on from an earlier one's tokens."""
        return json.dumps([self.tools, self.template_args, self.thinks, self.prompt is None])


@dataclass(frozen=True)
class Reply:
    """Holds one answer of the model, before it is written in the form of an API."""

    id: str
    message: Json
    is_cut: bool
    stop: str | None  # the agent's stop string that has ended it
    prompt_tokens: int  # 0 for all but the first choice of a prompt
    token_ids: list[int]


class Stream(Protocol):
    """Writes an answer as the events of one API. Its methods are called in this order, and `add` many times."""

    def begin(self, reply_ids: list[str], prompt_tokens: int) -> bytes:
        """Takes an id for each choice."""

    def add(self, choice: int, key: TextKey, text: str) -> bytes:
        """Takes the next piece of a choice. All of its reasoning comes before its content."""

    def end(self, replies: list[Reply]) -> bytes:
        """Takes the whole replies, when all of their text has been added."""


class Api(Protocol):
    """Says what the module of each API has. `given` is a request's JSON."""

    def read(self, given: Json, earlier: Mapping[str, Reply]) -> list[Call]:
        """Returns a call for each prompt. `earlier` has the episode's replies, by their ids."""

    def answer(self, given: Json, replies: list[Reply]) -> Json: ...

    def stream(self, given: Json) -> Stream: ...


class Part(msgspec.Struct):
    """Holds one part of a message's content in a request: a text, or an image."""

    type: str = "text"
    text: str | None = None
    image_url: str | Json | None = None


def _piece(part: Part) -> str | Image:
    if part.text is not None:
        return part.text
    if part.type not in ("image_url", "input_image"):
        raise ApiError(
            f"Only text and images can be trained on, and a message has a part of type {part.type}.", "not_text"
        )
    url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
    if not (isinstance(url, str) and url.startswith("data:")):
        raise ApiError("No image is fetched for an agent. Send its bytes, in a data URL.", "invalid_image_url")
    return from_data_url(url)


def text_of(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "".join(piece for piece in map(_piece, content) if isinstance(piece, str))


def message_of(role: str, content: str | list[Part] | None, **more: Any) -> Json:
    """Returns a message for a chat template. Few of those know the role `developer`."""
    pieces = map(_piece, content) if isinstance(content, list) else [content or ""]
    message = {"role": "system" if role == "developer" else role, **content_of(pieces)}
    return message | {key: value for key, value in more.items() if value}


def without_prefill(messages: Chat) -> tuple[Chat, str]:
    """Returns the messages before the last one, which is the beginning of the model's answer, and that one's text."""
    *earlier, last = messages
    if not earlier or last["role"] != "assistant" or last.keys() - {"role", "content", "name"}:
        wanted = "A message that the model continues must be the assistant's, have only text, and follow another."
        raise ApiError(wanted, "invalid_messages", "messages")
    return earlier, last["content"]


def text_keys_of(answer: Json) -> list[TextKey]:
    """Returns the texts that an answer has, for an API that lists them. Only one with calls can lack content."""
    keys: list[TextKey] = ["reasoning_content"] if answer.get("reasoning_content") else []
    if answer["content"] or "tool_calls" not in answer:
        keys.append("content")
    return keys


def message_key(message: Json) -> tuple[Any, ...]:
    """Returns what a message says. Clients strip the model's text, and write its calls' ids and arguments anew."""
    if message["role"] != "assistant":
        sender = message.get("tool_call_id") or message.get("name")
        return message["role"], message["content"], sender, *message.get("images", ())
    calls = [call["function"] for call in with_parsed_arguments(message).get("tool_calls", ())]
    called = json.dumps(calls, sort_keys=True) if calls else ""
    return "assistant", message["content"].strip(), message.get("reasoning_content", "").strip(), called


def row_for_agent(row: Json) -> Json:
    """Returns the row with its images as data URLs, which an agent can send back as they are. It blocks."""
    return for_users(row, as_urls=True)


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def event(data: Json, name: str | None = None) -> bytes:
    """Returns one server-sent event."""
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: " + msgspec.json.encode(data) + b"\n\n"
