"""Reads as much of the training rows as it takes to choose a recipe."""

import logging
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Self

from grpo.data.labels import count_answers, labels_among
from grpo.data.record import BadRow, normalize_name
from grpo.data.rows import Row, Rows
from grpo.errors import InputError
from grpo.rewards.final import content_of

log = logging.getLogger(__name__)

_ROWS_READ = 400
_STRAY_SHARE = 0.25
_ASKS_FOR_REASONING = re.compile(
    r"step[- ]by[- ]step|show (?:all )?your work|explain (?:your|why|how you)|your (?:reasoning|thought process)"
    r"|think (?:first|carefully|it through)|justify your|<think>|<answer>|\\boxed",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Sample:
    """Holds rows from all over the data, since a file may be sorted by its gold values."""

    size: int  # of the whole training set
    rows: list[Row]
    columns: list[str]
    answer_column: str
    golds: list[str]  # one for each row that has one, of far more rows than `rows`
    labels: list[str]
    adds_options: bool  # a run puts them in the prompts unasked

    @classmethod
    def of(cls, rows: Rows) -> Self:
        read = []
        stride = math.ceil(len(rows) / _ROWS_READ)
        for prompt_id in rows.ids[::stride].tolist():
            try:
                read.append(rows[prompt_id])
            except BadRow as problem:
                raise InputError(f"{rows.location(prompt_id)}: {problem}.") from None
        counts = count_answers(rows.answers())
        labels = _without_stray_spellings(labels_among(counts), counts, rows.name)
        golds = list(counts.elements())
        return cls(len(rows), read, rows.columns, rows.answer_column, golds, labels, rows.adds_options)

    @property
    def answer_key(self) -> str:
        """Returns the name of the gold values' column as names are compared, without any key inside it."""
        return normalize_name(self.answer_column).partition(".")[0]

    @property
    def prompts(self) -> list[str]:
        """Returns all of each row's text that the model is shown."""
        return list(map(_shown_text, self.rows))

    @property
    def has_own_system_prompts(self) -> bool:
        chats = [row.content for row in self.rows if not isinstance(row.content, str)]
        return any(row.shown.system for row in self.rows) or any(chat[0]["role"] == "system" for chat in chats)

    def asks_for_reasoning(self, instructions: str) -> bool:
        """Says whether the user's instructions, or many of the prompts, want more than the bare answer."""
        asking = sum(bool(_ASKS_FOR_REASONING.search(prompt)) for prompt in self.prompts)
        return bool(_ASKS_FOR_REASONING.search(instructions)) or asking > len(self.rows) / 4


def _without_stray_spellings(labels: list[str], counts: Counter[str], file: str) -> list[str]:
    """Leaves out a rare label that differs from a common one only as typing makes it, such as `Spam.` beside `spam`."""
    usual: dict[str, str] = {}
    strays = set()
    for label in sorted(labels, key=lambda label: -counts[label]):
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        other = usual.setdefault(plain, label)
        if counts[label] <= _STRAY_SHARE * counts[other]:
            strays.add(label)
            message = "%s: the gold value %r is in %d rows, and %r in %d. If they are one label, spell it one way."
            log.warning(message, file, label, counts[label], other, counts[other])
    return [label for label in labels if label not in strays]


def _shown_text(row: Row) -> str:
    texts = [row.content] if isinstance(row.content, str) else map(content_of, row.content)
    return "\n".join([row.shown.system, *texts]).strip()
