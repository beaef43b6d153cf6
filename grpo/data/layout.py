"""Finds the prompt and the gold value among a table's columns, and fills in data.template."""

import contextlib
import json
import logging
import re
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from grpo.config import DataConfig
from grpo.data.chats import CHAT_AS_TEXT, read_chat
from grpo.data.record import BadRow, Record, normalize_accents, normalize_name, parse_cell
from grpo.data.sources import DataSource
from grpo.errors import InputError, did_you_mean
from grpo.types import Chat

log = logging.getLogger(__name__)

_VERL_ANSWER = "reward_model.ground_truth"
# The first name of each wins, since converting a data set adds that column. Any other tie is an error.
DETECTED_PROMPTS = ("prompt", "messages", "conversations", "conversation", "question", "problem")
_ANSWERS = ("answer", "solution", "ground_truth")
_FINAL_ANSWERS = ("final_answer", "expected_answer")  # these win over a worked `solution`
DETECTED_ANSWERS = (*_ANSWERS, *_FINAL_ANSWERS, _VERL_ANSWER.partition(".")[0])
_LAYOUT_NAMES = {"prompt": "TRL", "messages": "chat", "conversations": "ShareGPT", "conversation": "chat"}
# Unlike in str.format, the braces of \boxed{}, of \boxed{answer} and of a JSON example are text.
_TEMPLATE_FIELD = re.compile(r"\{(\{[^{}]*\})\}|(?<!\\boxed)\{([^\W\d][\w. -]*)(:lettered)?\}")

Column = tuple[str, ...]  # a column's name, then the keys inside its values


class Parsed(NamedTuple):
    content: str | Chat  # with data.template applied
    answer: Any
    reply_start: str = ""  # a final assistant's message that the model is to continue
    dropped_reply: bool = False  # there is one that it is not shown


def expected_names(source: DataSource, config: DataConfig) -> set[str]:
    """Returns the names, in lower case, of the columns that a layout may look for."""
    given = [source.prompt, source.answer, config.prompt, config.answer, *_template_fields(config.template)]
    names = {
        normalize_name(name)
        for name in [*given, *DETECTED_PROMPTS, *_ANSWERS, *_FINAL_ANSWERS, _VERL_ANSWER, "input", "target"]
        if name
    }
    return names | {name.partition(".")[0] for name in names}


class Layout:
    def __init__(
        self, source: DataSource, config: DataConfig, names: list[str], label: str, records: Iterable[Record]
    ) -> None:
        """Chooses among the column `names`. An evaluation set tries the training set's settings first."""
        self._key, self._template, self._names, self._label = source.key, config.template, names, label
        self._records, self._continues = records, config.continue_final_message
        self._has_json_answers = config.json_answers
        fields = _template_fields(config.template)
        if config.template and not fields:
            raise InputError("data.template: names no column, so all prompts would be the same. Add {prompt} to it.")
        self._fields = {name: self._template_column(name) for name in fields if name != "prompt"}
        self.prompt: Column | None = None
        if not fields or "prompt" in fields:
            self.prompt = self._choose("prompt", source.prompt, [config.prompt], DETECTED_PROMPTS)
            self.prompt = self.prompt or (self._find("input") if self._find("target") else None)
            if not self.prompt:
                lacks_answers = not any(map(self._find, _ANSWERS))
                raise InputError(
                    f"{label}: no column looks like the prompt. Set {source.key}.prompt to one of: {', '.join(names)}."
                    + f" If one has the gold values, set {source.key}.answer too." * lacks_answers
                )
        final = next(filter(None, map(self._find, _FINAL_ANSWERS)), None)
        usual = tuple(name for name in _ANSWERS if name != "solution" or not final)
        self.answer = self._choose("answer", source.answer, [config.answer, _VERL_ANSWER], usual) or final
        if not self.answer and normalize_name(_dotted(self.prompt)) == "input":
            self.answer = self._find("target")
        if self.answer in self._fields.values():
            log.warning(
                "data.template puts `%s` in the prompt, which shows the model the answer.", _dotted(self.answer)
            )
        self._is_verl = normalize_name(_dotted(self.answer)) == _VERL_ANSWER
        self._may_be_boxed = normalize_name(_dotted(self.answer)) != "answer"
        self._is_final = bool(final) and self.answer == final
        self._worked = self._find("solution") if self._is_final and not (source.answer or config.answer) else None
        # ShareGPT's system message is read here, as it is part of the prompt's hash, which chooses data.holdout.
        is_sharegpt = normalize_name(_dotted(self.prompt)) == "conversations"
        self._system = self._find("system") if is_sharegpt and "system" not in config.ignore_columns else None
        self._row_options = self._find("chat_template_kwargs")
        used = (self.prompt, self.answer, *self._fields.values())
        self.columns_in_use = {normalize_name(column[0]) for column in used if column}
        self.extractions: set[str] = set()  # how gold values were extracted so far, for the log

    def read(self, record: Record) -> Parsed:
        content, replies = self._read_prompt(record) if self.prompt else ("", [])
        if self._template:
            values = {name: _value(record, column) for name, column in self._fields.items()}
            if isinstance(content, str):
                content = _fill_template(self._template, values | {"prompt": content})
            else:
                last = next((message for message in reversed(content) if message["role"] == "user"), content[-1])
                last["content"] = _fill_template(self._template, values | {"prompt": last["content"]})
        if isinstance(content, str) and not content.strip():
            raise BadRow("the columns of data.template are empty. Fill them, or remove the row")
        reply = replies[-1]["content"] if replies else None
        is_continued = bool(reply and reply.strip()) and self._is_continued(record, replies[-1])
        answer = _value(record, self.answer) if self.answer else None if is_continued else reply
        if self._has_json_answers and answer is not None:
            answer = _as_json_text(answer)
        if self._is_final and isinstance(answer, list):  # OlympiadBench lists an answer's parts
            answer = ", ".join(map(str, answer)) or None
        if isinstance(answer, str) and not self._is_verl:
            answer = self._extract_gold(normalize_accents(answer))
        answer = None if answer != answer else answer  # NaN is how pandas writes a missing value
        if answer in (None, "") and self._worked and isinstance(worked := _value(record, self._worked), str):
            answer = _last_boxed(normalize_accents(worked))
        if is_continued:
            return Parsed([*content, *replies[:-1]], answer, reply or "")
        return Parsed(content, answer, dropped_reply=any(message["content"].strip() for message in replies))

    def _is_continued(self, record: Record, message: dict[str, Any]) -> bool:
        """Follows data.continue_final_message, or else a row that says so as Mistral's API or transformers would."""
        if self._continues is not None:
            return self._continues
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
        return f"{f'{name} layout: ' if name else ''}the prompt is {prompt}, and {gold}"

    def _read_prompt(self, record: Record) -> tuple[str | Chat, Chat]:
        assert self.prompt
        value, column = _value(record, self.prompt), self.prompt[-1]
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

    def _find(self, name: str) -> Column | None:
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
        return match[1] or (_lettered if match[3] else _as_text)(values[normalize_name(match[2])])

    return _TEMPLATE_FIELD.sub(fill, template)


def _lettered(options: Any) -> str:
    """Puts each option on a line of its own, after its letter."""
    if isinstance(options, str):
        with contextlib.suppress(BadRow):  # then it is plain text, and stays so
            options = parse_cell(options, "")
    if isinstance(options, dict) and options.keys() == {"label", "text"}:  # as ARC has them
        options = dict(zip(options["label"], options["text"], strict=False))
    if isinstance(options, list):
        options = dict(zip(string.ascii_uppercase, options, strict=False)) if len(options) <= 26 else options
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
