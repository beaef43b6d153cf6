"""Scores the format and length of a completion, whatever it says."""

import re
from collections.abc import Sequence
from typing import Any

from grpo.errors import InputError
from grpo.rewards.final import Completions, text_of


def matches_format(completions: Completions, *, pattern: str, anywhere: bool = False, **_: Any) -> list[float]:
    """Gives 1 if `pattern` matches the whole stripped completion, or with `anywhere` a part. `.` matches newlines."""
    try:
        expression = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise InputError(f"`pattern` is no regular expression: {error}. In YAML, put it in single quotes.") from None
    match = expression.search if anywhere else expression.fullmatch
    return [float(bool(match(text_of(completion).strip()))) for completion in completions]


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, max_tokens: int, soft_tokens: int | None = None, **_: Any
) -> list[float]:
    """Gives DAPO's overlong penalty: 0, falling to -1 over the last `soft_tokens` (default a fifth) of `max_tokens`."""
    require_positive(max_tokens=max_tokens)
    soft = max_tokens / 5 if soft_tokens is None else soft_tokens
    require_positive(soft_tokens=soft)
    if soft > max_tokens:
        raise InputError(
            f"`soft_tokens` are the last of the {max_tokens} `max_tokens`, so {soft} is too many. Lower it."
        )
    free_tokens = max_tokens - soft
    penalties = [(free_tokens - len(ids)) / soft for ids in completion_ids]
    return [max(-1.0, min(0.0, penalty)) for penalty in penalties]


def require_positive(**arguments: Any) -> None:
    for name, value in arguments.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise InputError(f"`{name}` is {value!r}. Make it a number above 0.")
