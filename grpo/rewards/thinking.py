"""Knows how models mark their thinking, and finds the reply that follows it."""

import re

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

_CLOSING = dict(MARKERS)
_MARKER = re.compile("|".join(re.escape(marker) for pair in MARKERS for marker in pair))
# Cohere and gpt-oss wrap the reply too.
_REPLY_WRAPPER = re.compile(r"<\|(?:START_RESPONSE|END_RESPONSE|return|end)\|>")


def after_thinking(text: str) -> str | None:
    """Returns what follows the last thinking, or None if that never ended. A closing marker needs no opening one."""
    start, awaited = 0, None
    for marker in _MARKER.finditer(text):
        if is_quoted(marker) or awaited not in (None, marker[0]):
            continue
        awaited, start = _CLOSING.get(marker[0]), marker.end()
    return None if awaited else _REPLY_WRAPPER.sub("", text[start:])


def is_quoted(tag: re.Match[str]) -> bool:
    """Returns whether a tag stands alone between quotes, as where prose or a program only mentions it."""
    before, after = tag.string[tag.start() - 1 : tag.start()], tag.string[tag.end() : tag.end() + 1]
    return before == after and before in ("`", "'", '"')
