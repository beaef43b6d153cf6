"""Defines how images travel through a run, in messages and among tokens. None of this needs an image library.

A message's `content` stays text, with a mark where each of its `images` stands. Only at the edges (the chat template,
rewards, agents, the run folder) does it become a list of parts.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, Self

from grpo.types import Chat

MARK = "\ufdd1"  # a noncharacter


class Image:
    """Holds an image as its file does. Images with the same bytes are equal."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.key = hashlib.sha256(data).hexdigest()[:32]  # at once, or the event loop would do it when it compares

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<image of {len(self.data):,} bytes>"


class ImageToken(int):
    """Stands at each place in a list of tokens that an image's features fill. Its value is the model's placeholder.

    It equals only a token of the same image. So prompts share a prefix only as far as their images agree, and a
    placeholder that the model has sampled is an ordinary token.
    """

    image: Image
    size: tuple[int, int]

    def __new__(cls, value: int, image: Image, size: tuple[int, int]) -> Self:
        token = super().__new__(cls, value)
        token.image, token.size = image, size
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (int(self), self.image, self.size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int) and _order(self) == _order(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: int) -> bool:
        return _order(self) < _order(other)

    def __gt__(self, other: int) -> bool:
        return _order(self) > _order(other)

    def __hash__(self) -> int:
        return hash(_order(self))


def _order(token: int) -> tuple[int, str]:
    return int(token), token.image.key if isinstance(token, ImageToken) else ""


def has_images(tokens: Iterable[int]) -> bool:
    return ImageToken in map(type, tokens)


def content_of(pieces: Iterable[Any]) -> dict[str, Any]:
    """Returns a message's `content` for a sequence of texts and images, and its `images` if there are any."""
    pieces = list(pieces)
    if not (images := [piece for piece in pieces if not isinstance(piece, str)]):
        return {"content": "".join(pieces)}
    return {"content": "".join(p.replace(MARK, "") if isinstance(p, str) else MARK for p in pieces), "images": images}


def images_in(chat: str | Chat) -> list[Any]:
    return [] if isinstance(chat, str) else [image for message in chat for image in _own(message)]


def with_parts(chat: Any, part: Callable[[Any], dict[str, Any]]) -> Any:
    """Gives each message that has images a list of parts as its content. `part` makes that of an image."""

    def convert(message: dict[str, Any]) -> dict[str, Any]:
        first, *texts = message["content"].split(MARK, len(message["images"]))
        parts = [{"type": "text", "text": first}]
        for image, text in zip(message["images"], texts, strict=True):
            parts += [part(image), {"type": "text", "text": text}]
        return _without_images(message) | {"content": [one for one in parts if one.get("text") != ""]}

    return [convert(message) if _own(message) else message for message in chat] if images_in(chat) else chat


def as_words(chat: Any) -> Any:
    """Writes `[image]` in place of each image, for whatever takes only text."""
    if not images_in(chat):
        return chat
    return [_without_images(m) | {"content": m["content"].replace(MARK, "[image]")} if _own(m) else m for m in chat]


def converted(value: Any, convert: Callable[[Image], Any], part: Callable[[Image], dict[str, Any]]) -> Any:
    """Converts an image, a chat, or lists of them. Any other value is left as it is."""
    if not isinstance(value, list) or not value:
        return convert(value) if isinstance(value, Image) else value
    if isinstance(value[0], dict):
        is_chat = all(isinstance(message, dict) and isinstance(message.get("content"), str) for message in value)
        return with_parts(value, part) if is_chat else value
    return [converted(item, convert, part) for item in value] if isinstance(value[0], Image | list) else value


def _own(message: dict[str, Any]) -> list[Any]:
    return message["images"] if "images" in message and MARK in message["content"] else []


def _without_images(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "images"}
