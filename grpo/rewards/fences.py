"""Finds the blocks of Python in Markdown, however loosely their fences are placed."""

import re

_PYTHON = ("python", "python3", "py", "py3")
# In mid-line a fence opens only before a line's end, so that prose can mention one.
_OPENING = re.compile(
    r"^(?P<margin> *+)```++ ?(?P<language>[\w+#-]*+)[^`\n]*+\n"
    r"|(?<!`)```++(?P<late>[\w+#-]*+)[ \r]*+\n|```(?P<inline>python) ",
    re.MULTILINE,
)
_CLOSING = re.compile(r"(?<![`'\"])```++(?![\w'\"])|(?<=['\"])```++(?=\s|$)")
_CODE_START = re.compile(r"\n*+(?:    |\t|(?:def|class|import|from) )")


def python_blocks(text: str) -> list[str]:
    """Returns the blocks marked as Python, or else those with no language, or else the whole text as one."""
    blocks: list[tuple[str, str]] = []
    position = 0
    first = text.find("```")
    has_ended = text[:first].rstrip()[-1:] not in ("", ":")  # a colon introduces a block
    if first > 0 and _CODE_START.match(text) and has_ended and _CLOSING.match(text, first):
        blocks.append(("python", text[:first]))  # the prompt opened the fence
        position = first + len("```")
    while opening := _OPENING.search(text, position):
        closing = _closing(text, opening.end())
        code = text[opening.end() : closing.start() if closing else len(text)]
        language = opening["language"] or opening["late"] or opening["inline"] or ""
        if margin := opening["margin"]:  # as in a list
            code = "\n".join(line.removeprefix(margin) for line in code.split("\n"))
        blocks.append((language.lower(), code))
        position = closing.end() if closing else len(text)
    python = [code for language, code in blocks if language in _PYTHON]
    return python or [code for language, code in blocks if not language] or [text]


def _closing(text: str, start: int) -> re.Match[str] | None:
    """Returns the next fence that is not inside a string or a comment on its line."""
    for fence in _CLOSING.finditer(text, start):
        line = text[max(start, fence.start() - 200) : fence.start()].rpartition("\n")[2]
        ends_line = text[fence.end() : fence.end() + 1] in ("", "\n", "\r")
        if ends_line or not ("#" in line or line.count('"') % 2 or line.count("'") % 2):
            return fence
    return None
