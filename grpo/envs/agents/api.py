"""Defines what OpenAI's two APIs have in common: a call, its replies, its errors, and what can't be trained on."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from grpo.data.rendering import with_parsed_arguments
from grpo.images import Image, content_of
from grpo.images.decoding import for_users, from_data_url
from grpo.types import Chat

MODEL = "policy"  # with no slash, which some frameworks take for a provider's prefix
Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1)]

_TEXTS_OF_A_MESSAGE = ("content", "reasoning_content", "tool_calls", "tool_call_id")
_IGNORED = ("temperature", "top_p", "top_k", "min_p", "seed", "logprobs", "top_logprobs", "min_tokens")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
# Each makes the server choose some of the tokens, which would then be trained on as the policy's.
_CONSTRAINTS = ("logit_bias", "structured_outputs", "allowed_token_ids", "bad_words", "use_beam_search", "grammar")
_UNSUPPORTED = ("functions", "audio", "background", "conversation", "prompt", "continue_final_message")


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
    may_call: int | None  # how many tools the reply may call; None for any number
    max_tokens: int | None
    stream: bool
    ignored: list[str]  # its sampling settings
    template_args: Json = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    choices: int = 1
    previous: str | None = None  # the id of a reply whose conversation comes before the messages
    instructions: Chat = field(default_factory=list)  # these come first, and are no part of such a conversation

    def size(self) -> int:
        """Returns about how many characters there are to render, to tokenise or to search for. Images don't count."""
        texts = [[message.get(key) for key in _TEXTS_OF_A_MESSAGE if key in message] for message in self.messages]
        return len(msgspec.json.encode([texts, self.tools, self.template_args, self.stop]))


@dataclass(frozen=True)
class Reply:
    """Holds one answer of the model, before it is written in the form of either API."""

    id: str
    message: Json
    is_cut: bool
    prompt_tokens: int
    completion_tokens: int


class Part(msgspec.Struct):
    """Holds one part of a message's content in a request: a text, or an image."""

    type: str = "text"
    text: str | None = None
    image_url: str | Json | None = None


class Function(msgspec.Struct):
    """Describes a tool that a request offers to the model."""

    name: str
    description: str | None = None
    parameters: Json | None = None

    def as_tool(self) -> Json:
        described = {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}
        return {"type": "function", "function": described}


class Body(msgspec.Struct, kw_only=True):
    """Holds the fields that the requests of both APIs have."""

    stream: bool | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None  # vLLM's addition

    def call(self, given: Json, output_format: Json | None, **parts: Any) -> Call:
        """Returns the call, unless it asks for something that the policy did not, or could not, sample."""
        constraints = [key for key, value in given.items() if value and (key in _CONSTRAINTS or "guided_" in key)]
        if self.tool_choice not in (None, "auto", "none"):
            constraints.append("tool_choice")
        if output_format and output_format.get("type", "text") != "text":
            constraints.append("response_format")
        if constraints:
            raise ApiError(
                f"`{constraints[0]}` constrains the sampling, so the answer could not be trained on. Leave it out, and "
                "ask for the form in the prompt.",
                "constrained_decoding",
                constraints[0],
            )
        for key in _UNSUPPORTED:
            if given.get(key):
                raise ApiError(f"`{key}` is not supported. Leave it out.", "unsupported_parameter", key)
        return Call(
            may_call=self._may_call(),
            stream=bool(self.stream),
            ignored=[key for key in (*_IGNORED, *_PENALTIES) if given.get(key) is not None],
            template_args=self.chat_template_kwargs or {},
            **parts,
        )

    def _may_call(self) -> int | None:
        if self.tool_choice == "none":
            return 0
        return 1 if self.parallel_tool_calls is False else None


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


def message_key(message: Json) -> tuple[Any, ...]:
    """Returns what a message says. Clients strip the model's text, and write its calls' ids and arguments anew."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("tool_call_id"), *message.get("images", ())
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
