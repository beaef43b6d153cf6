"""Finds a completion's final answer: what follows the thinking, inside `<answer>` tags where there are some."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from grpo.rewards.hedges import Mark, offered
from grpo.rewards.thinking import after_thinking, tags_in
from grpo.types import Chat

Completions = Sequence[str | Chat]

_TAG = re.compile(r"<(?P<closes>/?)answer>", re.IGNORECASE)
# Models repeat their instructions, as in "within <answer> and </answer>" or "in <answer> tags".
_MENTION = re.compile(r"\s*+(?:(?:and|\.\.\.|answer here)?\s*+$|tags?\b)")


def text_of(completion: str | Chat) -> str:
    """Returns the whole text of a completion, or of its last turn if it is a conversation."""
    if isinstance(completion, str):
        return completion
    return content_of(completion[-1]) if completion else ""


def content_of(message: dict[str, Any]) -> str:
    """Returns a message's text. Its content may be a string, None, or a list of parts of which only text counts."""
    content = message.get("content")
    if not isinstance(content, list):
        return "" if content is None else str(content)
    return "".join(part if isinstance(part, str) else _text_of_part(part) for part in content)


def final_answers(completion: str | Chat, parts: int = 1) -> list[str]:
    """Returns the texts that a completion offers as its final answer, for a question whose answer has `parts`.

    There is usually one. There is none if the thinking never ended, and several if tags stand side by side.
    """
    reply = after_thinking(text_of(completion))
    if reply is None:
        return []
    tags = list(tags_in(reply, _TAG))
    if not tags:
        return [reply]
    if marks := offered(reply, _tagged(reply, tags), parts):
        return list(dict.fromkeys(mark.content for mark in marks))
    if tags[0]["closes"]:  # the prompt opened the tag
        return [reply[: tags[0].start()]]
    return [reply]


def _text_of_part(part: dict[str, Any]) -> str:
    is_text = part.get("type", "text") in ("text", "output_text")
    return str(part.get("text") or "") if is_text else ""


def _tagged(reply: str, tags: list[re.Match[str]]) -> list[Mark]:
    """Returns the answers in tags. One that is not closed runs to the next tag, or to the end."""
    marks = []
    for tag, following in zip_longest(tags, tags[1:]):
        if tag["closes"]:
            continue
        end = following.start() if following else len(reply)
        content = reply[tag.end() : end]
        if following and following["closes"]:
            end = following.end()
        if not _MENTION.match(content):
            marks.append(Mark(content, tag.start(), end))
    return marks
