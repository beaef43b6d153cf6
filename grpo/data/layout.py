"""Finds the prompt and the gold value among a table's columns, and fills in data.template."""

import json
import logging
import re
from typing import Any

from grpo.config import DataConfig
from grpo.data.chats import CHAT_AS_TEXT, BadRow, parse_cell, read_chat
from grpo.data.record import Record, normalize_accents, normalize_name
from grpo.data.sources import DataSource
from grpo.errors import InputError, did_you_mean
from grpo.types import Chat

log = logging.getLogger(__name__)

_VERL_ANSWER = "reward_model.ground_truth"
# The first name of each wins, since converting a data set adds that column. Any other tie is an error.
_PROMPTS = ("prompt", "messages", "conversations", "conversation", "question", "problem")
_ANSWERS = ("answer", "solution", "ground_truth")
_LAYOUT_NAMES = {"prompt": "TRL", "messages": "chat", "conversations": "ShareGPT", "conversation": "chat"}
# Unlike in str.format, the braces of \boxed{}, of \boxed{answer} and of a JSON example are text.
_TEMPLATE_FIELD = re.compile(r"\{(\{[^{}]*\})\}|(?<!\\boxed)\{([^\W\d][\w. -]*)\}")

Column = tuple[str, ...]  # a column's name, then the keys inside its values


def expected_names(source: DataSource, config: DataConfig) -> set[str]:
    """Returns the names, in lower case, of the columns that a layout may look for."""
    given = [source.prompt, source.answer, config.prompt, config.answer, *_template_fields(config.template)]
    names = {normalize_name(name) for name in [*given, *_PROMPTS, *_ANSWERS, _VERL_ANSWER] if name}
    return names | {name.partition(".")[0] for name in names}


class Layout:
    def __init__(self, source: DataSource, config: DataConfig, names: list[str], label: str) -> None:
        """Chooses among the column `names`. An evaluation set tries the training set's settings first."""
        self._key, self._template, self._names, self._label = source.key, config.template, names, label
        fields = _template_fields(config.template)
        if config.template and not fields:
            raise InputError("data.template: names no column, so all prompts would be the same. Add {prompt} to it.")
        self._fields = {name: self._template_column(name) for name in fields if name != "prompt"}
        self.prompt: Column | None = None
        if not fields or "prompt" in fields:
            self.prompt = self._choose("prompt", source.prompt, [config.prompt], _PROMPTS)
            if not self.prompt:
                raise InputError(
                    f"{label}: no column looks like the prompt. Set {source.key}.prompt to one of: {', '.join(names)}."
                )
        self.answer = self._choose("answer", source.answer, [config.answer, _VERL_ANSWER], _ANSWERS)
        if self.answer in self._fields.values():
            log.warning(
                "data.template puts `%s` in the prompt, which shows the model the answer.", _dotted(self.answer)
            )
        self._is_verl = normalize_name(_dotted(self.answer)) == _VERL_ANSWER
        self._may_be_boxed = normalize_name(_dotted(self.answer)) != "answer"
        self._system = self._find("system") if normalize_name(_dotted(self.prompt)) == "conversations" else None
        self.extractions: set[str] = set()  # how gold values were extracted so far, for the log

    def read(self, record: Record) -> tuple[str | Chat, Any]:
        """Returns the record's prompt, with data.template applied, and its gold value."""
        content, reply = self._read_prompt(record) if self.prompt else ("", None)
        if self._template:
            values = {name: _value(record, column) for name, column in self._fields.items()}
            if isinstance(content, str):
                content = _fill_template(self._template, values | {"prompt": content})
            else:
                last = next((message for message in reversed(content) if message["role"] == "user"), content[-1])
                last["content"] = _fill_template(self._template, values | {"prompt": last["content"]})
        if isinstance(content, str) and not content.strip():
            raise BadRow("the columns of data.template are empty. Fill them, or remove the row")
        answer = _value(record, self.answer) if self.answer else reply
        if isinstance(answer, str) and not self._is_verl:
            answer = self._extract_gold(normalize_accents(answer))
        return content, None if answer != answer else answer  # NaN is how pandas writes a missing value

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
        return f"{f'{name} layout: ' if name else ''}the prompt is {prompt}, and {gold}"

    def _read_prompt(self, record: Record) -> tuple[str | Chat, str | None]:
        assert self.prompt
        value, column = _value(record, self.prompt), self.prompt[-1]
        if value in (None, "", []) or (isinstance(value, str) and value.isspace()):
            raise BadRow(f"`{column}` is missing or empty. Give the row a prompt, or remove it")
        if isinstance(value, str) and not CHAT_AS_TEXT.match(value):
            return normalize_accents(value), None
        chat, reply = read_chat(value, column)
        system = self._system and _value(record, self._system)
        if system and isinstance(system, str) and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": system})
        return chat, reply

    def _extract_gold(self, text: str) -> str:
        head, mark, tail = text.rstrip().rpartition("####")
        if mark and not head.endswith("#") and tail.strip() and "\n" not in tail:
            self.extractions.add("what follows ####")
            return tail.strip()
        if self._may_be_boxed and (boxed := _last_boxed(text)):
            self.extractions.add("the last \\boxed{}")
            return boxed
        return text

    def _choose(self, role: str, chosen: str | None, first: list[str | None], usual: tuple[str, ...]) -> Column | None:
        """Returns the `chosen` column, or else one of `first`, or else the one that has a `usual` name."""
        key = f"{self._key}.{role}"
        if chosen:
            if column := self._find(chosen):
                return column
            raise InputError(f"{key}: {self._label} has no column {chosen}. {did_you_mean(chosen, self._names)}")
        if column := next(filter(None, (self._find(name) for name in [*first, usual[0]] if name)), None):
            return column
        found = list(filter(None, map(self._find, usual)))
        if len(found) > 1:
            raise InputError(
                f"{self._label}: {' and '.join(map(_dotted, found))} could each be the {role}. "
                f"Set {key} to one of its columns: {', '.join(self._names)}."
            )
        return found[0] if found else None

    def _template_column(self, name: str) -> Column:
        if column := self._find(name):
            return column
        raise InputError(
            f"data.template: {self._label} has no column {name}. {did_you_mean(name, self._names)} "
            f"For braces that are text, write {{{{{name}}}}}."
        )

    def _find(self, name: str) -> Column | None:
        if name in self._names:
            return (name,)
        for column, *inner in ([name], name.split(".")):
            for known in self._names:
                if normalize_name(known) == normalize_name(column):
                    return (known, *inner)
        return None


def _template_fields(template: str | None) -> list[str]:
    return [normalize_name(name) for _, name in _TEMPLATE_FIELD.findall(template or "") if name]


def _fill_template(template: str, values: dict[str, Any]) -> str:
    return _TEMPLATE_FIELD.sub(lambda match: match[1] or _as_text(values[normalize_name(match[2])]), template)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _dotted(column: Column | None) -> str:
    return ".".join(column or ())


def _value(record: Record, column: Column) -> Any:
    value = record.get(column[0])
    for key in column[1:]:
        if isinstance(value, str) and value.startswith("{"):
            value = parse_cell(value, column[0])
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _last_boxed(text: str) -> str | None:
    if (start := max(text.rfind("\\boxed"), text.rfind("\\fbox"))) < 0:
        return None
    if bare := re.match(r"\\boxed +([^\s${][^\s$]*)", text[start:]):
        return bare[1]
    if not (opening := re.match(r"\\\w+ *\{", text[start:])):
        return None
    inside, depth = text[start + opening.end() :], 1
    for brace in re.finditer(r"\\.|[{}]", inside):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return inside[: brace.start()].strip()
    return None
