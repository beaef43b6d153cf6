"""Finds the prompt and the gold value among a table's columns."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from grpo.data import template as templates
from grpo.data.chats import CHAT_AS_TEXT, BadRow, parse_cell, read_chat
from grpo.data.record import Record, composed, folded
from grpo.errors import InputError, did_you_mean
from grpo.types import Chat

log = logging.getLogger(__name__)

_VERL_ANSWER = "reward_model.ground_truth"
# The first of each wins over the others, since data is converted by adding it. Among the others, none does.
_PROMPTS = ("prompt", "messages", "conversations", "conversation", "question", "problem")
_ANSWERS = ("answer", "solution", "ground_truth")
_LAYOUT_NAMES = {"prompt": "TRL", "messages": "chat", "conversations": "ShareGPT", "conversation": "chat"}

Column = tuple[str, ...]  # a column's name, then the keys inside its values


@dataclass(frozen=True)
class Wanted:
    """What the config says of one set's columns."""

    key: str
    prompt: str | None
    answer: str | None
    template: str | None
    usual_prompt: str | None = None  # the training set's, which an evaluation set may or may not share
    usual_answer: str | None = None

    def expected_names(self) -> set[str]:
        given = [self.prompt, self.answer, self.usual_prompt, self.usual_answer, *templates.fields(self.template)]
        names = {folded(name) for name in [*given, *_PROMPTS, *_ANSWERS, _VERL_ANSWER] if name}
        return names | {name.partition(".")[0] for name in names}


class Layout:
    def __init__(self, wanted: Wanted, names: list[str], source: str) -> None:
        self._wanted, self._names, self._source = wanted, names, source
        fields = templates.fields(wanted.template)
        if wanted.template and not fields:
            raise InputError("data.template: names no column, so all prompts would be the same. Add {prompt} to it.")
        self._fields = {name: self._field(name) for name in fields if name != "prompt"}
        self.prompt: Column | None = None
        if not fields or "prompt" in fields:
            self.prompt = self._column("prompt", wanted.prompt, [wanted.usual_prompt], _PROMPTS)
            if not self.prompt:
                raise InputError(
                    f"{source}: no column looks like the prompt. Set {wanted.key}.prompt to one of: {', '.join(names)}."
                )
        self.answer = self._column("answer", wanted.answer, [wanted.usual_answer, _VERL_ANSWER], _ANSWERS)
        if self.answer in self._fields.values():
            log.warning(
                "data.template puts `%s` in the prompt, which shows the model the answer.", _dotted(self.answer)
            )
        self._as_stored = folded(_dotted(self.answer)) == _VERL_ANSWER
        self._is_worked = folded(_dotted(self.answer)) != "answer"
        self._system = self._find("system") if folded(_dotted(self.prompt)) == "conversations" else None
        self.derivations: set[str] = set()  # how answers were cut out of their text so far

    def read(self, record: Record) -> tuple[str | Chat, Any]:
        """The prompt and the gold value."""
        content, reply = self._content(record) if self.prompt else ("", None)
        if template := self._wanted.template:
            values = {name: _value(record, column) for name, column in self._fields.items()}
            if isinstance(content, str):
                content = templates.fill(template, values | {"prompt": content})
            else:
                last = next((message for message in reversed(content) if message["role"] == "user"), content[-1])
                last["content"] = templates.fill(template, values | {"prompt": last["content"]})
        if isinstance(content, str) and not content.strip():
            raise BadRow("the columns of data.template are empty. Fill them, or remove the row")
        answer = _value(record, self.answer) if self.answer else reply
        if isinstance(answer, str) and not self._as_stored:
            answer = self._gold(composed(answer))
        return content, None if answer != answer else answer  # NaN is how pandas writes a missing value

    def describe(self, has_answers: bool) -> str:
        prompt = f"`{_dotted(self.prompt)}`" if self.prompt else "data.template"
        name = _LAYOUT_NAMES.get(folded(_dotted(self.prompt)))
        if self._as_stored:
            name = "verl"
        elif not name and self.derivations:
            name = "GSM8K" if "what follows ####" in self.derivations else "MATH"
        answer = f"`{_dotted(self.answer)}`" if self.answer else "the final assistant's turn"
        if self.derivations:
            answer = f"{' or '.join(sorted(self.derivations))} in {answer}"
        gold = f"the answer is {answer}" if has_answers else "there is no answer"
        return f"{f'{name} layout: ' if name else ''}the prompt is {prompt}, and {gold}"

    def _content(self, record: Record) -> tuple[str | Chat, str | None]:
        assert self.prompt
        value, column = _value(record, self.prompt), self.prompt[-1]
        if value in (None, "", []) or (isinstance(value, str) and value.isspace()):
            raise BadRow(f"`{column}` is missing or empty. Give the row a prompt, or remove it")
        if isinstance(value, str) and not CHAT_AS_TEXT.match(value):
            return composed(value), None
        chat, reply = read_chat(value, column)
        system = self._system and _value(record, self._system)
        if system and isinstance(system, str) and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": system})
        return chat, reply

    def _gold(self, text: str) -> str:
        head, mark, tail = text.rstrip().rpartition("####")
        if mark and not head.endswith("#") and tail.strip() and "\n" not in tail:
            self.derivations.add("what follows ####")
            return tail.strip()
        if self._is_worked and (boxed := _last_boxed(text)):
            self.derivations.add("the last \\boxed{}")
            return boxed
        return text

    def _column(self, role: str, chosen: str | None, first: list[str | None], usual: tuple[str, ...]) -> Column | None:
        key = f"{self._wanted.key}.{role}"
        if chosen:
            if column := self._find(chosen):
                return column
            raise InputError(f"{key}: {self._source} has no column {chosen}. {did_you_mean(chosen, self._names)}")
        if column := next(filter(None, (self._find(name) for name in [*first, usual[0]] if name)), None):
            return column
        found = list(filter(None, map(self._find, usual)))
        if len(found) > 1:
            raise InputError(
                f"{self._source}: {' and '.join(map(_dotted, found))} could each be the {role}. "
                f"Set {key} to one of its columns: {', '.join(self._names)}."
            )
        return found[0] if found else None

    def _field(self, name: str) -> Column:
        if column := self._find(name):
            return column
        raise InputError(
            f"data.template: {self._source} has no column {name}. {did_you_mean(name, self._names)} "
            f"For braces that are text, write {{{{{name}}}}}."
        )

    def _find(self, name: str) -> Column | None:
        if name in self._names:
            return (name,)
        for column, *inner in ([name], name.split(".")):
            for known in self._names:
                if folded(known) == folded(column):
                    return (known, *inner)
        return None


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
