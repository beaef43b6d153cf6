"""Reads the requests of /v1/completions, whose prompts get no chat template, and writes its answers."""

from collections.abc import Mapping
from typing import Any

import msgspec

from grpo.envs.agents import api, bodies
from grpo.envs.agents.api import ApiError, Call, Json, RawPrompt, Reply, TextKey
from grpo.envs.agents.chat_api import ChoicesBody, head_of, last_events, usage_of

_KIND = "text_completion"


class _Body(ChoicesBody):
    prompt: str | list[Any]
    best_of: api.Count | None = None
    echo: bool | None = None


def read(given: Json, earlier: Mapping[str, Reply]) -> list[Call]:
    body = msgspec.convert(given, _Body)
    choices = body.n or 1
    if (body.best_of or 1) > choices:
        raise bodies.unsupported("best_of")
    prompts = _prompts(body.prompt)
    if body.echo and not all(isinstance(prompt, str) for prompt in prompts):
        raise ApiError("`echo` needs a prompt of text. Leave it out.", "unsupported_parameter", "echo")
    parts = {"messages": [], "max_tokens": body.max_tokens, "stop": body.stops(), "choices": choices}
    no_tools = bodies.ToolChoice()
    return [body.call(given, [], no_tools, body.wanted_format(), prompt=prompt, **parts) for prompt in prompts]


def _prompts(given: str | list[Any]) -> list[RawPrompt]:
    """Takes a text, a list of tokens, or a list of several of either."""
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts: list[RawPrompt] = msgspec.convert([given] if is_one else given, list[str | list[int]])
    if not all(prompts):
        raise ApiError("A `prompt` is empty.", param="prompt")
    return prompts


def _echoes(given: Json) -> list[str]:
    """Returns what the text of each choice begins with."""
    choices = given.get("n") or 1
    return [str(prompt) if given.get("echo") else "" for prompt in _prompts(given["prompt"]) for _ in range(choices)]


def answer(given: Json, replies: list[Reply]) -> Json:
    choices = []
    for index, (echo, reply) in enumerate(zip(_echoes(given), replies, strict=True)):
        choices.append(_last_piece(given, index, echo + reply.message["content"], reply))
    return head_of(replies[0].id, _KIND) | {"choices": choices, "usage": usage_of(replies)}


def _piece(index: int, text: str) -> Json:
    return {"index": index, "text": text, "finish_reason": None, "logprobs": None}


def _last_piece(given: Json, index: int, text: str, reply: Reply) -> Json:
    piece = _piece(index, text) | {"finish_reason": "length" if reply.is_cut else "stop"}
    if given.get("return_token_ids"):  # vLLM's addition
        piece["token_ids"] = reply.token_ids
    return piece


class _Chunks:
    def __init__(self, given: Json) -> None:
        self._given = given
        self._head: Json = {}

    def begin(self, reply_ids: list[str], prompt_tokens: int) -> bytes:
        self._head = head_of(reply_ids[0], _KIND)
        return b"".join(self._chunk(_piece(choice, echo)) for choice, echo in enumerate(_echoes(self._given)) if echo)

    def add(self, choice: int, key: TextKey, text: str) -> bytes:
        return self._chunk(_piece(choice, text))

    def end(self, replies: list[Reply]) -> bytes:
        chunks = (self._chunk(_last_piece(self._given, choice, "", reply)) for choice, reply in enumerate(replies))
        return b"".join(chunks) + last_events(self._given, self._head, replies)

    def _chunk(self, piece: Json) -> bytes:
        return api.event(self._head | {"choices": [piece]})


def stream(given: Json) -> api.Stream:
    return _Chunks(given)
