"""Finds the prompt and the gold value among a table's columns, and fills in data.template."""

import contextlib
import itertools
import json
import re
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from grpo.boxes import last_boxed
from grpo.config import DataConfig
from grpo.data.chats import CHAT_AS_TEXT, read_chat
from grpo.data.final_replies import FinalReplies, kind_of
from grpo.data.record import BadRow, Record, normalize_accents, normalize_name, parse_cell
from grpo.data.sources import DataSource
from grpo.errors import InputError, did_you_mean
from grpo.types import Chat

_VERL_ANSWER = "reward_model.ground_truth"
# The first name of each wins, since converting a data set adds that column. Any other tie is an error.
DETECTED_PROMPTS = ("prompt", "messages", "conversations", "conversation", "question", "problem")
_ANSWERS = ("answer", "solution", "ground_truth")
_FINAL_ANSWERS = ("final_answer", "expected_answer")  # these win over a worked `solution`
DETECTED_ANSWERS = (*_ANSWERS, *_FINAL_ANSWERS, _VERL_ANSWER.partition(".")[0])
_LAYOUT_NAMES = {"prompt": "TRL", "messages": "chat", "conversations": "ShareGPT", "conversation": "chat"}
# Unlike in str.format, the braces of \boxed{}, of \boxed{answer} and of a JSON example are text.
_TEMPLATE_FIELD = re.compile(r"\{(\{[^{}]*\})\}|(?<!\\boxed)\{([^\W\d][\w. -]*)(:lettered)?\}")
_REPLIES_LOOKED_AT = 500

Column = tuple[str, ...]  # a column's name, then the keys inside its values


class Parsed(NamedTuple):
    """Holds the prompt and the gold value of one row."""

    content: str | Chat  # with data.template applied
    answer: Any
    reply_start: str = ""  # a final assistant's message that the model is to continue


def expected_names(source: DataSource, config: DataConfig) -> set[str]:
    """Returns the names, in lower case, of the columns that a layout may look for."""
    given = [source.prompt, source.answer, config.prompt, config.answer, *_template_fields(config.template)]
    usual = [*DETECTED_PROMPTS, *_ANSWERS, *_FINAL_ANSWERS, _VERL_ANSWER, "input", "target"]
    names = {normalize_name(name) for name in [*given, *usual] if name}
    return names | {name.partition(".")[0] for name in names}


class Layout:
    """Knows which columns of a table hold the prompt and the gold value, and reads the two from each row."""

    def __init__(
        self, source: DataSource, config: DataConfig, names: list[str], label: str, records: Iterable[Record]
    ) -> None:
        """Chooses among the column `names`. An evaluation set tries the training set's settings first."""
        self._source = source
        self._config = config
        self._names = names
        self._label = label
        self._records = records
        self.extractions: set[str] = set()  # how gold values were extracted so far, for the log

        self._fields = self._template_columns()
        self.prompt = self._prompt_column()
        self._system = self._system_column()
        self._row_options = self._find("chat_template_kwargs")

        self._final_answer = self._find_first(_FINAL_ANSWERS)
        self.answer = self._answer_column()
        self._worked_solution = self._worked_solution_column()
        self._answer_name = normalize_name(_dotted(self.answer))

        self.final_replies = self._kind_of_final_replies()

    @property
    def columns_in_use(self) -> set[str]:
        """Returns their names in lower case."""
        used = (self.prompt, self.answer, *self._fields.values())
        return {normalize_name(column[0]) for column in used if column}

    @property
    def shows_the_answer(self) -> bool:
        return self.answer in self._fields.values()

    @property
    def is_answer_named(self) -> bool:
        """Says whether the config names the column of the gold values."""
        return bool(self._source.answer or self._config.answer)

    @property
    def _is_verl(self) -> bool:
        return self._answer_name == _VERL_ANSWER

    @property
    def _is_final(self) -> bool:
        return bool(self.answer) and self.answer == self._final_answer

    def _template_columns(self) -> dict[str, Column]:
        """Returns the column of each field of data.template but {prompt}."""
        fields = _template_fields(self._config.template)
        if self._config.template and not fields:
            raise InputError("data.template: names no column, so all prompts would be the same. Add {prompt} to it.")
        return {name: self._template_column(name) for name in fields if name != "prompt"}

    def _prompt_column(self) -> Column | None:
        """Returns None if data.template makes the whole prompt from other columns."""
        template = self._config.template
        if template and "prompt" not in _template_fields(template):
            return None
        column = self._choose("prompt", self._source.prompt, [self._config.prompt], DETECTED_PROMPTS)
        if not column and self._find("target"):  # as in BIG-Bench
            column = self._find("input")
        if column:
            return column
        key = self._source.key
        cure = f"Set {key}.prompt to one of: {', '.join(self._names)}."
        if not self._find_first(_ANSWERS):
            cure += f" If one has the gold values, set {key}.answer too."
        raise InputError(f"{self._label}: no column looks like the prompt. {cure}")

    def _system_column(self) -> Column | None:
        """Finds ShareGPT's system message. It is read here, as it is part of the hash that chooses data.holdout."""
        is_sharegpt = normalize_name(_dotted(self.prompt)) == "conversations"
        return self._find("system") if is_sharegpt and "system" not in self._config.ignore_columns else None

    def _answer_column(self) -> Column | None:
        usual = tuple(name for name in _ANSWERS if name != "solution" or not self._final_answer)
        column = self._choose("answer", self._source.answer, [self._config.answer, _VERL_ANSWER], usual)
        column = column or self._final_answer
        if not column and normalize_name(_dotted(self.prompt)) == "input":
            return self._find("target")
        return column

    def _worked_solution_column(self) -> Column | None:
        """Finds the column whose box gives the gold value of a row that has no final answer."""
        return self._find("solution") if self._is_final and not self.is_answer_named else None

    def _kind_of_final_replies(self) -> FinalReplies | None:
        """Judges by the first rows. Returns None where data.continue_final_message decides."""
        if self._config.continue_final_message is not None or not self.prompt:
            return None
        found = []
        for record in itertools.islice(self._records, _REPLIES_LOOKED_AT):
            with contextlib.suppress(BadRow):  # it is reported when all rows are checked
                _, replies = self._read_prompt(record)
                if replies and replies[-1]["content"].strip() and not self._is_told_to_continue(record, replies[-1]):
                    found.append((replies[-1]["content"], self._read_answer(record, None)))
        return kind_of(found, has_gold_column=bool(self.answer))

    def read(self, record: Record, addition: str = "") -> Parsed:
        """Reads a row. The `addition`, such as its options, goes right after its question."""
        return self._read(record, addition, continues=self.final_replies is FinalReplies.STARTS)

    def read_plainly(self, record: Record) -> Parsed:
        """Reads a row by the settings alone: nothing is added, and no message is continued unasked."""
        return self._read(record, "", continues=False)

    def _read(self, record: Record, addition: str, continues: bool) -> Parsed:
        content, replies = self._read_prompt(record) if self.prompt else ("", [])
        if self._config.template or addition:
            content = self._completed(content, record, addition)
        if isinstance(content, str) and not content.strip():
            raise BadRow("the columns of data.template are empty. Fill them, or remove the row")
        reply = replies[-1]["content"] if replies else None
        if reply and reply.strip() and (continues or self._is_told_to_continue(record, replies[-1])):
            return Parsed([*content, *replies[:-1]], self._read_answer(record, None), reply)
        return Parsed(content, self._read_answer(record, reply))

    def _completed(self, content: str | Chat, record: Record, addition: str) -> str | Chat:
        """Applies data.template and the addition to a text, or in place to a chat's last user's message."""
        if isinstance(content, str):
            return self._completed_text(content, record, addition)
        last = next((message for message in reversed(content) if message["role"] == "user"), content[-1])
        last["content"] = self._completed_text(last["content"], record, addition)
        return content

    def _completed_text(self, prompt: str, record: Record, addition: str) -> str:
        template = self._config.template or "{prompt}"
        values = {name: _value(record, column) for name, column in self._fields.items()}
        if self.prompt:
            values["prompt"] = prompt
        if not addition:
            return _fill_template(template, values)
        question = next((name for name in DETECTED_PROMPTS if name in values), None)
        if not question:
            return f"{_fill_template(template, values)}\n\n{addition}"
        return _fill_template(template, values | {question: f"{_as_text(values[question])}\n\n{addition}"})

    def _read_answer(self, record: Record, reply: str | None) -> Any:
        """Returns the row's gold value. In a table with no column for that, it comes from the chat's final `reply`."""
        answer = _value(record, self.answer) if self.answer else reply
        if self._config.json_answers and answer is not None:
            answer = _as_json_text(answer)
        if self._is_final and isinstance(answer, list):  # OlympiadBench lists an answer's parts
            answer = ", ".join(map(str, answer)) or None
        if isinstance(answer, str) and not self._is_verl:
            answer = self._extract_gold(normalize_accents(answer))
        if answer != answer:  # NaN is how pandas writes a missing value
            answer = None
        if answer in (None, "") and self._worked_solution:
            worked = _value(record, self._worked_solution)
            if isinstance(worked, str):
                answer = last_boxed(normalize_accents(worked))
        return answer

    def _is_told_to_continue(self, record: Record, message: dict[str, Any]) -> bool:
        """Follows data.continue_final_message, or else a row that says so as Mistral's API or transformers would."""
        if self._config.continue_final_message is not None:
            return self._config.continue_final_message
        own = _value(record, (*self._row_options, "continue_final_message")) if self._row_options else None
        return own is True or message.get("prefix") is True

    def describe(self, has_answers: bool) -> str:
        prompt = f"`{_dotted(self.prompt)}`" if self.prompt else "data.template"
        name = _LAYOUT_NAMES.get(normalize_name(_dotted(self.prompt)))
        if self._is_verl:
            name = "verl"
        elif not name and self.extractions:
            name = "GSM8K" if "what follows ####" in self.extractions else "MATH"
        answer = f"`{_dotted(self.answer)}`" if self.answer else "the final assistant's turn"
        if self.extractions:
            answer = f"{' or '.join(sorted(self.extractions))} in {answer}"
        gold = f"the answer is {answer}" if has_answers else "there is no answer"
        if self.final_replies is FinalReplies.STARTS:
            prompt += ", whose final assistant's message the model continues"
        description = f"the prompt is {prompt}, and {gold}"
        return f"{name} layout: {description}" if name else description

    def _read_prompt(self, record: Record) -> tuple[str | Chat, Chat]:
        assert self.prompt
        value = _value(record, self.prompt)
        column = self.prompt[-1]
        if value in (None, "", []) or (isinstance(value, str) and value.isspace()):
            raise BadRow(f"`{column}` is missing or empty. Give the row a prompt, or remove it")
        if isinstance(value, str) and not CHAT_AS_TEXT.match(value):
            return normalize_accents(value), []
        chat, replies = read_chat(value, column)
        system = self._system and _value(record, self._system)
        if system and isinstance(system, str) and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": system})
        return chat, replies

    def _extract_gold(self, text: str) -> str:
        head, mark, tail = text.rstrip().rpartition("####")
        if mark and not head.endswith("#") and tail.strip() and "\n" not in tail:
            self.extractions.add("what follows ####")
            return tail.strip()
        boxed = last_boxed(text) if self._answer_name != "answer" else None
        if boxed:
            self.extractions.add("the last \\boxed{}")
            return boxed
        return text

    def _choose(self, role: str, chosen: str | None, first: list[str | None], usual: tuple[str, ...]) -> Column | None:
        """Returns the `chosen` column, or else one of `first`, or else the one that has a `usual` name."""
        key = f"{self._source.key}.{role}"
        if chosen:
            if column := self._find(chosen):
                return column
            raise InputError(f"{key}: {self._label} has no column {chosen}. {did_you_mean(chosen, self._names)}")
        if column := self._find_first([*first, usual[0]]):
            return column
        found = list(filter(None, map(self._find, usual)))
        if len(found) > 1 and not all(self._agree(record, found) for record in self._records):
            raise InputError(
                f"{self._label}: {' and '.join(map(_dotted, found))} could each be the {role}. "
                f"Set {key} to one of its columns: {', '.join(self._names)}."
            )
        return found[0] if found else None

    def _agree(self, record: Record, columns: list[Column]) -> bool:
        first, *others = (_as_text(_value(record, column)).strip() for column in columns)
        return all(other == first for other in others)

    def _template_column(self, name: str) -> Column:
        if column := self._find(name):
            return column
        raise InputError(
            f"data.template: {self._label} has no column {name}. {did_you_mean(name, self._names)} "
            f"For braces that are text, write {{{{{name}}}}}."
        )

    def _find_first(self, names: Iterable[str | None]) -> Column | None:
        columns = (self._find(name) for name in names if name)
        return next(filter(None, columns), None)

    def _find(self, name: str) -> Column | None:
        """Returns the column of this name in any letter case. A dot may be part of the name, or lead to a key."""
        if name in self._names:
            return (name,)
        for column, *inner in ([name], name.split(".")):
            for known in self._names:
                if normalize_name(known) == normalize_name(column):
                    return (known, *inner)
        return None


def _template_fields(template: str | None) -> list[str]:
    return [normalize_name(name) for _, name, _ in _TEMPLATE_FIELD.findall(template or "") if name]


def _fill_template(template: str, values: dict[str, Any]) -> str:
    def fill(match: re.Match[str]) -> str:
        escaped, name, lettered = match.groups()
        if escaped:
            return escaped
        value = values[normalize_name(name)]
        return _lettered(value) if lettered else _as_text(value)

    return _TEMPLATE_FIELD.sub(fill, template)


def _lettered(options: Any) -> str:
    """Puts each option on a line of its own, after its letter."""
    if isinstance(options, str):
        with contextlib.suppress(BadRow):  # then it is plain text, and stays so
            options = parse_cell(options, "")
    if isinstance(options, dict) and options.keys() == {"label", "text"}:  # as ARC has them
        options = dict(zip(options["label"], options["text"], strict=False))
    if isinstance(options, list) and len(options) <= len(string.ascii_uppercase):
        options = dict(zip(string.ascii_uppercase, options, strict=False))
    if not isinstance(options, dict):
        return _as_text(options)
    return "\n".join(f"{letter}. {_as_text(text)}" for letter, text in options.items() if text is not None)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _as_json_text(value: Any) -> Any:
    """Writes a list or an object as JSON, also one that pandas has written as text. Any other value stays as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        value = parse_cell(value, "answer")
    return _as_text(value) if isinstance(value, dict | list) else value


def _dotted(column: Column | None) -> str:
    return ".".join(column or ())


def _value(record: Record, column: Column) -> Any:
    value = record.get(column[0])
    for key in column[1:]:
        if isinstance(value, str) and value.startswith("{"):
            value = parse_cell(value, column[0])
        value = value.get(key) if isinstance(value, dict) else None
    return value
