"""Turns a chat into what the model reads, alike for prompts, demonstrations and an episode's later turns."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from grpo.images import images_in, with_parts
from grpo.images.decoding import decoded_size
from grpo.media import ModelInput
from grpo.types import Chat, Completion, Tokenizer

if TYPE_CHECKING:
    from grpo.model.source import Source
    from grpo.model.vision import Vision


@dataclass(frozen=True)
class Encoder:
    """Turns rendered chats into one model's tokens and media, and says which media that model can read.

    The model's processor is loaded by the first call that needs it, so all methods but `can_read` may block.
    """

    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    vision: "Vision | None" = None

    @classmethod
    def of(cls, source: "Source") -> Self:
        return cls(source.tokenizer, source.stop_ids, source.vision)

    def encode(self, text: str, chat: str | Chat, tokenize: Callable[[str], list[int]]) -> ModelInput:
        """Takes the text that `chat` was rendered as, and the caller's way of tokenising plain text."""
        images = images_in(chat)
        if self.vision and images:
            return self.vision.tokenize(text, images, tokenize)
        return ModelInput(tokenize(text))

    def can_read(self, chat: Chat) -> bool:
        return is_text(chat) or bool(self.vision and self.vision.can_see)

    def check_media(self, chat: Chat) -> None:
        """Raises BadMedia if one of the chat's images is damaged or is refused by the processor."""
        for image in images_in(chat):
            assert self.vision, "ask `can_read` first"
            self.vision.layout(decoded_size(image))

    def can_show_media_after(self, turns: Iterable[Completion]) -> bool:
        """Says whether an image may follow these turns. vLLM would put it at an image token that was sampled."""
        vision = self.vision
        if not (vision and vision.can_see):
            return True
        return all(vision.token_id not in turn.token_ids for turn in turns)

    def without_media_tokens(self, chat: Chat) -> Chat:
        """Takes the model's image tokens out of the messages' text, where they would claim another's image."""
        assert self.vision, "ask `can_read` first"
        return [message | {"content": self.vision.without_its_tokens(message["content"])} for message in chat]


def is_text(chat: Chat) -> bool:
    """Says whether the chat has no media."""
    return not images_in(chat)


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
