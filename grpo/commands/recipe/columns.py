"""Guesses the columns of the prompts and the gold values, where a run would not detect them by their names.

A run never guesses. `grpo init` may, because it writes each guess into the config, where the user reads it.
"""

import re
from dataclasses import dataclass
from statistics import median
from typing import Any

from grpo.commands.recipe.choices import Choice
from grpo.config import DataConfig
from grpo.data.labels import count_answers, labels_among
from grpo.data.layout import DETECTED_ANSWERS, DETECTED_PROMPTS, expected_names
from grpo.data.record import normalize_name
from grpo.data.sources import DataSource, find_files
from grpo.data.table import Table

_ROWS_READ = 5000
# Each list is in the order of preference.
_PROMPTS = ("instruction", "text", "sentence", "utterance", "query", "input", "review", "content", "message", "sms")
LABEL_COLUMNS = (
    *("label_text", "label_name", "intent", "label", "labels", "category", "class", "sentiment", "emotion", "topic"),
    *("rating", "stars"),
)
ANSWER_COLUMNS = ("answers", "gold", "expected", "expected_output", "target", "output", "completion", "response")
TEST_COLUMNS = ("tests", "test_list", "test")
_BOOKKEEPING = re.compile(
    r"(?:.*[_ ])?(?:id|idx|index|key|uuid|split|source|dataset|task|ability|url|language|lang|difficulty|level)"
    r"|unnamed: \d+|system|system_prompt|tools|images?|chat_template_kwargs|metadata|extra_info"
    r"|context|passage|options|choices|explanation|rationale|reasoning"
)


@dataclass(frozen=True)
class _Column:
    """Holds what the first rows show of one column."""

    name: str
    values: list[Any]

    @property
    def key(self) -> str:
        return normalize_name(self.name)

    @property
    def holds_labels(self) -> bool:
        return bool(labels_among(count_answers(self.values)))

    @property
    def holds_sentences(self) -> bool:
        words = [len(value.split()) for value in self.values if isinstance(value, str)]
        return bool(words) and median(words) >= 3 and not self.holds_labels


def guess_columns(config: DataConfig) -> list[Choice]:
    """Returns the settings that the data needs beside the user's. Where columns are ambiguous, it sets none."""
    columns = _read_columns(config)
    keys = {column.key for column in columns}
    if {"input", "target"} <= keys or keys & {"messages", "conversations", "conversation"}:  # a run detects both
        return []
    prompt = _named(columns, (normalize_name(config.prompt),) if config.prompt else DETECTED_PROMPTS)
    has_prompt = bool(prompt or config.prompt or config.template)
    answer = _named(columns, (normalize_name(config.answer),) if config.answer else DETECTED_ANSWERS)
    needs_answer = not (answer or config.answer or keys & {*TEST_COLUMNS, "instruction_id_list"})

    prompt = prompt or (None if has_prompt else _named(columns, _PROMPTS))
    free = [column for column in columns if column not in (prompt, answer) and not _BOOKKEEPING.fullmatch(column.key)]
    choices = []
    if needs_answer and (answer := _guess_answer(free, has_prompt or bool(prompt))):
        free.remove(answer)
        is_squad = isinstance(answer.values[0], dict) and answer.values[0].keys() == {"text", "answer_start"}
        name = answer.name + ".text" * is_squad
        choices.append(Choice("data.answer", name, "This column looks like the gold values. Check that it is."))
    if not has_prompt:
        choices[:0] = _guess_prompt([prompt] if prompt else free)
    return choices


def _read_columns(config: DataConfig) -> list[_Column]:
    source = DataSource("data", config.train or "", config.subset, config.split, config.prompt, config.answer)
    expected = expected_names(source, config) | {*_PROMPTS, *LABEL_COLUMNS}
    table = Table(find_files(source)[0], expected, _ROWS_READ)
    records = list(table.records)
    columns = [_Column(name, [r[name] for r in records if r.get(name) not in (None, "")]) for name in table.names]
    return [column for column in columns if column.values]


def _named(columns: list[_Column], keys: tuple[str, ...]) -> _Column | None:
    return next((column for key in keys for column in columns if column.key == key), None)


def _guess_answer(free: list[_Column], has_prompt: bool) -> _Column | None:
    if named := _named(free, (*LABEL_COLUMNS, *ANSWER_COLUMNS)):
        return named
    with_labels = [column for column in free if column.holds_labels]
    if len(with_labels) == 1 and (has_prompt or len(free) > 1):
        return with_labels[0]
    is_the_last_one_left = len(free) == (1 if has_prompt else 2)
    return free[-1] if is_the_last_one_left else None


def _guess_prompt(candidates: list[_Column]) -> list[Choice]:
    if len(candidates) > 1:
        candidates = [column for column in candidates if column.holds_sentences]
    if len(candidates) == 1:
        return [Choice("data.prompt", candidates[0].name, "This column looks like the prompts. Check that it is.")]
    if not candidates or not all(re.fullmatch(r"[^\W\d][\w -]*", column.name) for column in candidates):
        return []
    template = "\n".join(f"{column.name}: {{{column.name}}}" for column in candidates)
    return [Choice("data.template", template, "Several columns hold text. Remove any that gives the answer away.")]
