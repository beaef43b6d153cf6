"""Defines an image, and how it travels in a chat. None of this needs an image library.

A message's `content` stays text, with a mark where each of its `images` stands. Only at the edges (the chat template,
rewards, agents, the run folder) does the content become a list of parts. Beside tokens, an image travels as media.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

from grpo.types import Chat

MARK = "\ufdd1"  # a noncharacter

Message = dict[str, Any]
Part = dict[str, Any]


class Image:
    """Holds an image as its file does. Images with the same bytes are equal."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # It is hashed at once, or the event loop would have to do that when it compares two images.
        self.key = hashlib.sha256(data).hexdigest()[:32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<image of {len(self.data):,} bytes>"


def content_of(pieces: Iterable[Any]) -> Message:
    """Returns a message's `content` for a sequence of texts and images, and its `images` if there are any."""
    pieces = list(pieces)
    images = [piece for piece in pieces if not isinstance(piece, str)]
    if not images:
        return {"content": "".join(pieces)}
    texts = [piece.replace(MARK, "") if isinstance(piece, str) else MARK for piece in pieces]
    return {"content": "".join(texts), "images": images}


def images_in(chat: str | Chat) -> list[Any]:
    if isinstance(chat, str):
        return []
    return [image for message in chat for image in _images_of(message)]


def with_parts(chat: Any, part: Callable[[Any], Part]) -> Any:
    """Gives each message that has images a list of parts as its content. `part` makes the part for an image."""

    def parts_of(message: Message) -> list[Part]:
        images = message["images"]
        first_text, *later_texts = message["content"].split(MARK, len(images))
        parts = _text_parts(first_text)
        for image, text in zip(images, later_texts, strict=True):
            parts.append(part(image))
            parts += _text_parts(text)
        return parts

    return _rewritten(chat, parts_of)


def as_words(chat: Any) -> Any:
    """Writes `[image]` in place of each image, for whatever takes only text."""
    return _rewritten(chat, lambda message: message["content"].replace(MARK, "[image]"))


def converted(value: Any, convert: Callable[[Image], Any], part: Callable[[Image], Part]) -> Any:
    """Converts an image, a chat, or lists of them. Any other value is left as it is."""
    if isinstance(value, Image):
        return convert(value)
    if not isinstance(value, list) or not value:
        return value
    if isinstance(value[0], Image | list):
        return [converted(item, convert, part) for item in value]
    is_chat = all(isinstance(item, dict) and isinstance(item.get("content"), str) for item in value)
    return with_parts(value, part) if is_chat else value


def _images_of(message: Message) -> list[Any]:
    """Returns the message's images. Without a mark in the text, `images` is only a key of the user's own."""
    if "images" in message and MARK in message["content"]:
        return list(message["images"])
    return []


def _rewritten(chat: Any, new_content: Callable[[Message], Any]) -> Any:
    """Returns the chat with a new content in each message that has images, in place of its text and its images."""
    if not images_in(chat):
        return chat
    rewritten = []
    for message in chat:
        if _images_of(message):
            others = {key: value for key, value in message.items() if key != "images"}
            message = others | {"content": new_content(message)}
        rewritten.append(message)
    return rewritten


def _text_parts(text: str) -> list[Part]:
    return [{"type": "text", "text": text}] if text else []
