"""Finds what else in a row belongs in its prompt, and warns of whatever would be left out of it."""

import json
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from grpo.config import DataConfig
from grpo.data.layout import Layout, Parsed
from grpo.data.record import BadRow, Record, normalize_name, parse_cell, without_nulls
from grpo.data.rendering import has_system
from grpo.errors import shorten
from grpo.types import Chat

log = logging.getLogger(__name__)

# Columns that public data sets keep apart from the question, by where they go in a prompt.
_BEFORE = ("instruction", "context", "body", "passage", "paragraph", "story", "article", "table")
_AFTER = ("input", "starter_code", "options", "choices")
_OWN = ("system", "system_prompt", "tools", "chat_template_kwargs")


class Shown(NamedTuple):
    """Holds all that the model is shown of a row."""

    content: str | Chat
    system: str = ""
    template_args: dict[str, Any] = {}  # noqa: RUF012 (nothing changes it)
    reply_start: str = ""
    text: str | None = None  # the row's plain text, if its images have made a chat of that text
    is_on_disk: bool = False  # the row's images are still on the disk, so `content` lacks them


class Extras:
    """Adds a row's system message, tools and template arguments to its prompt, and notes the columns left out."""

    def __init__(self, config: DataConfig, layout: Layout, names: list[str], label: str) -> None:
        """Considers the columns that neither the layout nor data.ignore_columns has a use for."""
        taken = layout.columns_in_use | {normalize_name(name) for name in config.ignore_columns}
        self._free = {normalize_name(name): name for name in names if normalize_name(name) not in taken}
        self._config = config
        self._label = label
        self._unseen = [name for name in (*_BEFORE, *_AFTER) if name in self._free]
        self._has_none = not self._unseen and self._free.keys().isdisjoint(_OWN)
        self._left_out: dict[str, str] = {}  # for each column that prompts lack, its field for data.template
        self._warned: set[str] = set()
        self.used: set[str] = set()

    def read(self, record: Record, parsed: Parsed, is_parquet: bool, location: Callable[[], str]) -> Shown:
        content = parsed.content
        if is_parquet and not isinstance(content, str) and max(map(len, content)) > 2:  # more than role and content
            content = without_nulls(content)
        if self._has_none and not parsed.dropped_reply:
            return Shown(content, "", {}, parsed.reply_start)

        system = self._system_message(record, content, location)
        arguments = self._template_args(record, is_parquet, location)
        if system:
            self.used.add("system")
        for key in arguments:
            self.used.add("tools" if key == "tools" else "chat_template_kwargs")
        self._note_columns_left_out(record, content, parsed.answer)
        if parsed.dropped_reply and self._config.continue_final_message is None:
            self._warn_once(
                "reply",
                location,
                "ends with an assistant's message, which the model is not shown. If the model should continue such "
                "messages, set data.continue_final_message=true; if they are reference answers, set it to false.",
            )
        return Shown(content, system, arguments, parsed.reply_start)

    def _cell(self, record: Record, name: str) -> Any:
        """Returns the row's value in a free column, or None if that is empty or NaN."""
        value = record.get(self._free.get(name, ""))
        return None if value in ("", [], {}, "[]", "{}") or value != value else value

    def _system_message(self, record: Record, content: str | Chat, location: Callable[[], str]) -> str:
        system = self._cell(record, "system") or self._cell(record, "system_prompt")
        if not system:
            return ""
        if not isinstance(system, str):
            self._leave_out("system", location, f"is {shorten(repr(system), 40)}, which is not text")
            return ""
        if not isinstance(content, str) and has_system(content):
            if content[0]["content"].strip() != system.strip():
                self._leave_out("system", location, "differs from the chat's own system message, which is used")
            return ""
        if self._config.system_prompt:
            self._warn_once(
                "system_prompt",
                location,
                "the row's `system` takes the place of data.system_prompt. If that column is no system message, "
                "list it in data.ignore_columns.",
            )
        return system

    def _template_args(self, record: Record, is_parquet: bool, location: Callable[[], str]) -> dict[str, Any]:
        arguments = dict(self._structured(record, "chat_template_kwargs", dict, location) or {})
        if tools := self._structured(record, "tools", list, location):
            arguments["tools"] = tools
        if is_parquet:
            arguments = without_nulls(arguments)
        for key in ("continue_final_message", "add_generation_prompt", "tokenize"):  # the run decides these
            arguments.pop(key, None)
        return arguments

    def _note_columns_left_out(self, record: Record, content: str | Chat, answer: Any) -> None:
        """Judges each column once, by the first row that has a value in it."""
        for name in list(self._unseen):
            value = self._cell(record, name)
            if value is None:
                continue
            self._unseen.remove(name)
            if not _is_within(value, content):
                self._left_out[name] = _field(self._free[name], value, answer)

    @property
    def fuller_template(self) -> str | None:
        """Returns a data.template that adds the columns which the prompts leave out, if there are any."""
        if not self._left_out:
            return None
        before = [self._left_out[name] for name in _BEFORE if name in self._left_out]
        after = [self._left_out[name] for name in _AFTER if name in self._left_out]
        return "\n\n".join([*before, self._config.template or "{prompt}", *after])

    def warn_of_columns_left_out(self) -> None:
        if not self._left_out:
            return
        template = json.dumps(self.fuller_template, ensure_ascii=False)
        names = ", ".join(self._free[name] for name in self._left_out)
        noun, pronoun = ("columns", "them") if len(self._left_out) > 1 else ("column", "it")
        log.warning(
            f"{self._label}: the model is not shown the {noun} {names}. "
            f"To show {pronoun}, put this under `data:` in the config:\n"
            f"  template: {template}\nOr else set data.ignore_columns=[{names}]."
        )

    def _structured(self, record: Record, name: str, kind: type, location: Callable[[], str]) -> Any:
        """Returns a column's object or list of objects, which a cell may hold as JSON text, or else None."""
        value = self._cell(record, name)
        try:
            parsed = parse_cell(value, name) if isinstance(value, str) else value
            if kind is list and isinstance(parsed, dict):
                parsed = [parsed]
            if isinstance(parsed, list):
                parsed = [parse_cell(item, name) if isinstance(item, str) else item for item in parsed]
        except BadRow:
            parsed = value
        objects = parsed if isinstance(parsed, list) else [parsed]
        if parsed is None or (type(parsed) is kind and all(isinstance(item, dict) for item in objects)):
            return parsed
        wanted = "no list of tools' schemas" if kind is list else "no object"
        self._leave_out(name, location, f"is {shorten(repr(value), 40)}, which is {wanted}")
        return None

    def _leave_out(self, name: str, location: Callable[[], str], why: str) -> None:
        cure = f"Such values are left out of the prompt; data.ignore_columns=[{name}] ends this warning."
        self._warn_once(name, location, f"`{name}` {why}. {cure}")

    def _warn_once(self, topic: str, location: Callable[[], str], message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s: %s", location(), message)


def _is_within(value: Any, content: str | Chat) -> bool:
    """Says whether the prompt already holds all of the value's text, as it does in many converted data sets."""
    if isinstance(value, dict):
        return _is_within(value.get("text") or list(value.values()), content)
    if isinstance(value, list):
        return all(_is_within(item, content) for item in value if item is not None)
    text = content if isinstance(content, str) else "\n".join(message["content"] for message in content)
    whole = rf"(?<!\w){re.escape(str(value).strip())}(?!\w)"  # the option 1 is not in "12"
    return bool(re.search(whole, text, re.ASCII))


def _field(name: str, value: Any, answer: Any) -> str:
    """Returns the column's field for data.template. Options get letters if the gold value is one."""
    is_letter = re.fullmatch(r"\(?[A-Z]\)?", str(answer))
    is_listed = isinstance(value, list | dict) or str(value).startswith(("[", "{"))
    has_letters = re.match(r"\W*A[.):]", str(value))
    wants_letters = normalize_name(name) in ("options", "choices") and is_letter and is_listed and not has_letters
    return f"{{{name}:lettered}}" if wants_letters else f"{{{name}}}"
