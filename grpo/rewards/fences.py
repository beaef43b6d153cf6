"""Finds the blocks of Python in Markdown, however loosely their fences are placed."""

import io
import itertools
import re
import tokenize
import warnings
from collections.abc import Iterator

_PYTHON = ("python", "python3", "py", "py3")
_OPENING = re.compile(
    r"^(?P<margin> *+)```++ ?(?P<language>[\w+#-]*+)[^`\n]*+\n"  # on a line of its own
    # In mid-line a fence opens only before a line's end, so that prose can mention one.
    r"|(?<!`)```++(?P<late>[\w+#-]*+)[ \r]*+\n"
    r"|```(?P<inline>python) ",  # as in "```python def f(): ..."
    re.MULTILINE,
)
# A fence that has a language after it, or quotes around it, closes nothing.
_CLOSING = re.compile(r"(?<![`'\"])```++(?![\w'\"])|(?<=['\"])```++(?=\s|$)")
_MOST_FENCES_IN_STRINGS = 20
_CODE_START = re.compile(r"\n*+(?:    |\t|(?:def|class|import|from) )")


def python_blocks(text: str) -> list[str]:
    """Returns the blocks marked as Python, or else those with no language, or else the whole text as one."""
    blocks: list[tuple[str, str]] = []
    position = 0
    first_fence = text.find("```")
    if _closes_the_prompts_block(text, first_fence):
        blocks.append(("python", text[:first_fence]))
        position = first_fence + len("```")
    while opening := _OPENING.search(text, position):
        closing = _closing(text, opening.end())
        end = closing.start() if closing else len(text)
        code = text[opening.end() : end]
        language = opening["language"] or opening["late"] or opening["inline"] or ""
        if margin := opening["margin"]:  # as in a list
            code = "\n".join(line.removeprefix(margin) for line in code.split("\n"))
        blocks.append((language.lower(), code))
        position = closing.end() if closing else len(text)
    python = [code for language, code in blocks if language in _PYTHON]
    unnamed = [code for language, code in blocks if not language]
    return python or unnamed or [text]


def _closes_the_prompts_block(text: str, fence: int) -> bool:
    """Returns whether the text starts with code, whose fence the prompt opened and this one closes."""
    if fence <= 0 or not _CODE_START.match(text):
        return False
    code = text[:fence].rstrip()
    has_ended = code and not code.endswith(":")  # a colon introduces a block
    return bool(has_ended and _CLOSING.match(text, fence))


def _closing(text: str, start: int) -> re.Match[str] | None:
    """Returns the fence that ends the block. One inside a docstring does not, if a later fence ends that string."""
    first = None
    for fence in itertools.islice(_closing_fences(text, start), _MOST_FENCES_IN_STRINGS):
        first = first or fence
        if not _ends_inside_a_long_string(text[start : fence.start()]):
            return fence
    return first


def _ends_inside_a_long_string(code: str) -> bool:
    if '"""' not in code and "'''" not in code:
        return False
    with warnings.catch_warnings(action="ignore"):  # they are about the model's code
        try:
            for _ in tokenize.generate_tokens(io.StringIO(code).readline):
                pass
        except (tokenize.TokenError, SyntaxError, ValueError) as error:
            return "EOF in multi-line string" in str(error) or "unterminated triple-quoted" in str(error)
    return False


def _closing_fences(text: str, start: int) -> Iterator[re.Match[str]]:
    """Yields the fences that are not inside a string or a comment on their line."""
    for fence in _CLOSING.finditer(text, start):
        line = text[max(start, fence.start() - 200) : fence.start()].rpartition("\n")[2]
        ends_line = text[fence.end() : fence.end() + 1] in ("", "\n", "\r")
        is_in_comment_or_string = "#" in line or line.count('"') % 2 or line.count("'") % 2
        if ends_line or not is_in_comment_or_string:
            yield fence
