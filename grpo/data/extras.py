"""Reads the columns that have a place of their own in a prompt: its system message, tools and template arguments."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from grpo.config import DataConfig
from grpo.data.doubts import OnDoubt
from grpo.data.layout import Parsed
from grpo.data.record import BadRow, Record, is_empty, normalize_name, parse_cell, without_nulls
from grpo.data.rendering import has_system
from grpo.errors import shorten
from grpo.types import Chat

log = logging.getLogger(__name__)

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
    """Adds a row's system message, tools and template arguments to its prompt."""

    def __init__(self, config: DataConfig, names: list[str], on_doubt: OnDoubt) -> None:
        """Chooses among the columns that have no other use."""
        self._free = {normalize_name(name): name for name in names}
        self._config = config
        self._on_doubt = on_doubt
        self._has_none = self._free.keys().isdisjoint(_OWN)
        self._reported: set[str] = set()
        self.used: set[str] = set()

    def read(self, record: Record, parsed: Parsed, is_parquet: bool, location: Callable[[], str]) -> Shown:
        content = parsed.content
        if is_parquet and not isinstance(content, str) and max(map(len, content)) > 2:  # more than role and content
            content = without_nulls(content)
        if self._has_none:
            return Shown(content, "", {}, parsed.reply_start)

        system = self._system_message(record, content, location)
        arguments = self._template_args(record, is_parquet, location)
        if system:
            self.used.add("system")
        for key in arguments:
            self.used.add("tools" if key == "tools" else "chat_template_kwargs")
        return Shown(content, system, arguments, parsed.reply_start)

    def _cell(self, record: Record, name: str) -> Any:
        """Returns the row's value in a free column, or None if that is empty or NaN."""
        value = record.get(self._free.get(name, ""))
        return None if is_empty(value) else value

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
        if self._config.system_prompt and "system_prompt" not in self._reported:
            self._reported.add("system_prompt")
            log.warning(
                "%s: the row's `system` takes the place of data.system_prompt. If that column is no system message, "
                "list it in data.ignore_columns.",
                location(),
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
        if name not in self._reported:
            self._reported.add(name)
            column = self._free.get(name) or self._free["system_prompt"]
            cure = f"Mend it, or keep the column out of the prompts with data.ignore_columns=[{column}]."
            self._on_doubt(f"{location()}: `{column}` {why}. {cure}")
