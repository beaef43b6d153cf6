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
from grpo.rewards import code_cases

_ROWS_READ = 5000
# Each list is in the order of preference.
_PROMPTS = ("instruction", "text", "sentence", "utterance", "query", "input", "review", "content", "message", "sms")
_PROBLEMS = ("question_content", "description")  # as LiveCodeBench and CodeContests have them, beside their tests
LABEL_COLUMNS = ("label_text", "label_name", "intent", "label", "labels", "sentiment", "emotion", "rating", "stars")
ANSWER_COLUMNS = ("answers", "gold", "expected", "expected_output", "target", "output", "completion", "response")
OTHER_LABEL_COLUMNS = ("category", "class", "topic")  # beside a column of answers, these only describe a row
_TEST_COLUMNS = ("tests", "test_list", "test", *code_cases.COLUMNS)
_NEVER_GOLD = ("split", "source", "data_source", "dataset", "task", "ability", "system", "system_prompt")
_BOOKKEEPING = re.compile(
    r"(?:.*[_ ])?(?:id|idx|index|key|uuid|split|source|dataset|task|ability|url|language|lang|difficulty|level)"
    r"|unnamed: \d+|system|system_prompt|tools|images?|chat_template_kwargs|metadata|extra_info"
    r"|context|passage|options|choices|explanation|rationale|reasoning"
)
# A date, such as 2026-03-01, 01.03.2026 or 3/1/26, with or without a time of day.
DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?([./])\d\d?\1(?:\d{4}|\d\d)(?: \d\d?:.*)?")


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
    def holds_dates(self) -> bool:
        return all(DATE.fullmatch(str(value)) for value in self.values)

    @property
    def holds_messages(self) -> bool:
        first = self.values[0]
        return isinstance(first, list) and any(isinstance(member, dict) and "role" in member for member in first)

    @property
    def holds_sentences(self) -> bool:
        words = [len(value.split()) for value in self.values if isinstance(value, str)]
        return bool(words) and median(words) >= 3 and not self.holds_labels


def guess_columns(config: DataConfig) -> list[Choice]:
    """Returns the settings that the data needs beside the user's. Where columns are ambiguous, it sets none."""
    columns = _read_columns(config)
    keys = {column.key for column in columns}
    if keys & {"messages", "conversations", "conversation"}:  # a run detects both parts of a chat
        return []
    prompt = _named(columns, (normalize_name(config.prompt),) if config.prompt else DETECTED_PROMPTS)
    answer = _named(columns, (normalize_name(config.answer),) if config.answer else DETECTED_ANSWERS)
    if {"input", "target"} <= keys and not prompt:
        prompt = _named(columns, ("input",))
        answer = answer or _named(columns, ("target",))
    has_prompt = bool(prompt or config.prompt or config.template)
    has_tests = any(holds_tests(column.key, column.values) for column in columns)
    if not has_prompt:
        prompt = _named(columns, (*_PROMPTS, *_PROBLEMS) if has_tests else _PROMPTS)
    others = [column for column in columns if column not in (prompt, answer)]

    choices = []
    has_a_checker = "instruction_id_list" in keys or has_tests
    if not (answer or config.answer or has_a_checker):
        answer = _guess_answer(others, prompt)
        if answer:
            others.remove(answer)
            choices.append(_answer_choice(answer))
    if answer and not config.json_answers and _needs_json(answer):
        why = "Each list or object is one answer. If a list offers several right answers, remove this."
        choices.append(Choice("data.json_answers", True, why))
    if not has_prompt:
        return _guess_prompt(prompt, _free(others), answer) + choices
    return choices


def holds_tests(name: str, values: list[Any]) -> bool:
    """A column called `test` may also mark a split."""
    return name in _TEST_COLUMNS and (name != "test" or any("assert" in str(value) for value in values))


def _read_columns(config: DataConfig) -> list[_Column]:
    source = DataSource("data", config.train or "", config.subset, config.split, config.prompt, config.answer)
    expected = expected_names(source, config) | {*_PROMPTS, *LABEL_COLUMNS, *OTHER_LABEL_COLUMNS}
    table = Table(find_files(source)[0], expected, _ROWS_READ)
    records = list(table.records)
    columns = []
    for name in table.names:
        values = [record[name] for record in records if record.get(name) not in (None, "")]
        if values:
            columns.append(_Column(name, values))
    return columns


def _named(columns: list[_Column], keys: tuple[str, ...]) -> _Column | None:
    """Returns the column with the first of these keys that any column has."""
    return next((column for key in keys for column in columns if column.key == key), None)


def _free(columns: list[_Column]) -> list[_Column]:
    """Returns the columns whose names don't give them another purpose."""
    return [column for column in columns if not _BOOKKEEPING.fullmatch(column.key)]


def _guess_answer(others: list[_Column], prompt: _Column | None) -> _Column | None:
    free = [column for column in _free(others) if not column.holds_messages]
    if named := _named(free, (*LABEL_COLUMNS, *ANSWER_COLUMNS)):
        return named
    if prompt and prompt.key in DETECTED_PROMPTS:  # such data often has no gold values, but columns that describe it
        return free[0] if len(free) == 1 and prompt.key != "prompt" else None
    if named := _named(free, OTHER_LABEL_COLUMNS):
        return named
    with_labels = [column for column in others if column.holds_labels and column.key not in _NEVER_GOLD]
    if without_dates := [column for column in with_labels if not column.holds_dates]:  # days repeat as labels do
        with_labels = without_dates
    if len(_free(with_labels)) == 1:
        return _free(with_labels)[0]
    if len(with_labels) == 1 and (not prompt or not free):  # such as `language`, or `Class Index`
        return with_labels[0]
    is_the_last_one_left = len(free) == (1 if prompt else 2)
    return free[-1] if is_the_last_one_left else None


def _answer_choice(answer: _Column) -> Choice:
    first = answer.values[0]
    is_squad = isinstance(first, dict) and first.keys() == {"text", "answer_start"}
    name = f"{answer.name}.text" if is_squad else answer.name
    return Choice("data.answer", name, "This column looks like the gold values. Check that it is.")


def _needs_json(answer: _Column) -> bool:
    """Says whether the gold values are lists to extract, or objects in Python's notation, as pandas writes them."""
    offers_alternatives = answer.key in (*DETECTED_ANSWERS, "answers", "gold", "target")
    if not offers_alternatives and any(isinstance(value, list) and len(value) > 1 for value in answer.values):
        return True
    in_pythons_notation = [
        value for value in answer.values if isinstance(value, str) and value.startswith(("{'", "['"))
    ]
    return len(in_pythons_notation) > len(answer.values) / 2


def _guess_prompt(named: _Column | None, free: list[_Column], answer: _Column | None) -> list[Choice]:
    if named and named.key != "instruction" and answer and answer.holds_labels:  # a label may judge a pair of texts
        parts = [named, *(column for column in free if column.holds_sentences)]
    elif named:
        parts = [named]
    else:
        parts = [column for column in free if column.holds_sentences or len(free) == 1]
    if len(parts) == 1:
        return [Choice("data.prompt", parts[0].name, "This column looks like the prompts. Check that it is.")]
    if not parts or not all(re.fullmatch(r"[^\W\d][\w -]*", column.name) for column in parts):
        return []
    template = "\n".join(f"{column.name}: {{{column.name}}}" for column in parts)
    return [Choice("data.template", template, "Several columns hold text. Remove any that gives the answer away.")]
