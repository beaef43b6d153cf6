"""Knows how models mark their thinking, and finds the reply that follows it."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator

MARKERS: tuple[tuple[str, str], ...] = (  # (opening, closing)
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel|>analysis", "<|channel|>final<|message|>"),
)

REPLY_WRAPPERS = ("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|return|>", "<|end|>")  # Cohere's and gpt-oss's

_CLOSING = dict(MARKERS)
_MARKER = re.compile("|".join(re.escape(marker) for pair in MARKERS for marker in pair))
_REPLY_WRAPPER = re.compile("|".join(map(re.escape, REPLY_WRAPPERS)))
# It finds the text from the start, or from a ``` and its language, up to the next ```.
_BETWEEN_FENCES = re.compile(r"(?:^|```[\w+#-]*+)((?:[^`]++|`(?!``))*+)")
_CODE_WORD = re.compile(r"^[ \t]*+(?:def |return |print\()", re.MULTILINE)


def after_thinking(text: str) -> str | None:
    """Returns what follows the last thinking, or None if that never ended. A closing marker needs no opening one."""
    start = 0
    awaited = None  # the marker that closes the thinking, while that is open
    for marker in tags_in(text, _MARKER):
        if awaited not in (None, marker[0]):
            continue
        awaited = _CLOSING.get(marker[0])
        start = marker.end()
    return None if awaited else _REPLY_WRAPPER.sub("", text[start:])


def split_thinking(text: str) -> tuple[str, str]:
    """Returns the thinking that the text begins with, without its markers, and the rest."""
    for opening, closing in MARKERS:
        if text.lstrip().startswith(opening):
            thinking, _, rest = text.lstrip().removeprefix(opening).partition(closing)
            return thinking.strip(), _REPLY_WRAPPER.sub("", rest).strip()
    return "", text


def tags_in(text: str, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
    """Yields a text's tags, but for those that it only mentions: between quotes, or in a Python program."""
    if not pattern.search(text):
        return
    for piece in _BETWEEN_FENCES.finditer(text):
        tags = [tag for tag in pattern.finditer(text, *piece.span(1)) if not _is_quoted(tag)]
        if tags and not _is_python(piece[1]):
            yield from tags


def _is_python(text: str) -> bool:
    if not _CODE_WORD.search(text):  # a Markdown heading would pass for a comment
        return False
    with warnings.catch_warnings(action="ignore"):  # they are about the model's code
        try:
            ast.parse(textwrap.dedent(text))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
    return True


def _is_quoted(tag: re.Match[str]) -> bool:
    before = tag.string[tag.start() - 1 : tag.start()]
    after = tag.string[tag.end() : tag.end() + 1]
    return before == after and before in ("`", "'", '"')
