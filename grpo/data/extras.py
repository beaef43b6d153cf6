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
    text: str | None = None  # the row's, if its images have made a chat of it
    is_on_disk: bool = False  # its images are, so `content` lacks them yet


class Extras:
    def __init__(self, config: DataConfig, layout: Layout, names: list[str], label: str) -> None:
        """Considers the columns that neither the layout nor data.ignore_columns has a use for."""
        taken = layout.columns_in_use | {normalize_name(name) for name in config.ignore_columns}
        self._free = {normalize_name(name): name for name in names if normalize_name(name) not in taken}
        self._config, self._label = config, label
        self._unseen = [name for name in (*_BEFORE, *_AFTER) if name in self._free]
        self._has_none = not self._unseen and self._free.keys().isdisjoint(_OWN)
        self._left_out: dict[str, str] = {}  # each one's field for data.template
        self._warned: set[str] = set()
        self.used: set[str] = set()

    def read(self, record: Record, parsed: Parsed, is_parquet: bool, location: Callable[[], str]) -> Shown:
        content = parsed.content
        if is_parquet and not isinstance(content, str) and max(map(len, content)) > 2:  # more than role and content
            content = without_nulls(content)
        if self._has_none and not parsed.dropped_reply:
            return Shown(content, "", {}, parsed.reply_start)

        def column(name: str) -> Any:
            value = record.get(self._free.get(name, ""))
            return None if value in ("", [], {}, "[]", "{}") or value != value else value

        system = column("system") or column("system_prompt") or ""
        if system and not isinstance(system, str):
            system = self._leave_out("system", location, f"is {shorten(repr(system), 40)}, which is not text")
        elif system and not isinstance(content, str) and has_system(content):
            own, system = system, ""
            if content[0]["content"].strip() != own.strip():
                self._leave_out("system", location, "differs from the chat's own system message, which is used")
        if system and self._config.system_prompt:
            self._warn_once(
                "system_prompt",
                location,
                "the row's `system` takes the place of data.system_prompt. If that column is no system message, "
                "list it in data.ignore_columns.",
            )
        arguments = self._structured(column("chat_template_kwargs"), "chat_template_kwargs", dict, location) or {}
        if tools := self._structured(column("tools"), "tools", list, location):
            arguments = arguments | {"tools": tools}
        arguments = without_nulls(arguments) if is_parquet else dict(arguments)
        for own in ("continue_final_message", "add_generation_prompt", "tokenize"):  # the run decides these
            arguments.pop(own, None)
        self.used |= {"system"} if system else set()
        self.used |= {"tools" if key == "tools" else "chat_template_kwargs" for key in arguments}
        for name in [name for name in self._unseen if column(name) is not None]:
            self._unseen.remove(name)
            if not _is_within(column(name), content):
                self._left_out[name] = _field(self._free[name], column(name), parsed.answer)
        if parsed.dropped_reply and self._config.continue_final_message is None:
            self._warn_once(
                "reply",
                location,
                "ends with an assistant's message, which the model is not shown. If the model should continue such "
                "messages, set data.continue_final_message=true; if they are reference answers, set it to false.",
            )
        return Shown(content, system, arguments, parsed.reply_start)

    @property
    def fuller_template(self) -> str | None:
        """Returns a data.template that adds the columns which the prompts leave out, if there are any."""
        if not self._left_out:
            return None
        before, after = ([self._left_out[n] for n in names if n in self._left_out] for names in (_BEFORE, _AFTER))
        return "\n\n".join([*before, self._config.template or "{prompt}", *after])

    def warn_of_columns_left_out(self) -> None:
        if not self._left_out:
            return
        template = json.dumps(self.fuller_template, ensure_ascii=False)
        names = ", ".join(self._free[name] for name in self._left_out)
        log.warning(
            "%s: the model is not shown the column%s %s. To show %s, put this under `data:` in the config:\n"
            "  template: %s\nOr else set data.ignore_columns=[%s].",
            *(self._label, *(("s", names, "them") if len(self._left_out) > 1 else ("", names, "it")), template, names),
        )

    def _structured(self, value: Any, name: str, kind: type, location: Callable[[], str]) -> Any:
        """Returns a column's object or list of objects, which a cell may hold as JSON text."""
        try:
            parsed = parse_cell(value, name) if isinstance(value, str) else value
            parsed = [parsed] if kind is list and isinstance(parsed, dict) else parsed
            if isinstance(parsed, list):
                parsed = [parse_cell(item, name) if isinstance(item, str) else item for item in parsed]
        except BadRow:
            parsed = value
        objects = parsed if isinstance(parsed, list) else [parsed]
        if parsed is None or (type(parsed) is kind and all(isinstance(item, dict) for item in objects)):
            return parsed
        wanted = "no list of tools' schemas" if kind is list else "no object"
        return self._leave_out(name, location, f"is {shorten(repr(value), 40)}, which is {wanted}")

    def _leave_out(self, name: str, location: Callable[[], str], why: str) -> str:
        cure = f"Such values are left out of the prompt; data.ignore_columns=[{name}] ends this warning."
        self._warn_once(name, location, f"`{name}` {why}. {cure}")
        return ""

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
