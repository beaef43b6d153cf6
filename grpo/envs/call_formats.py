"""Reads the formats in which models write their calls of tools.

A turn is read from left to right, one call at a time. So a tag inside an argument is only text, and a call that can't
be read does not spoil the others.
"""

import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from grpo.envs.argument_types import typed
from grpo.envs.step import Call
from grpo.errors import shorten
from grpo.rewards.thinking import MARKERS

UNKNOWN = "unknown"  # the name of a call that can't be read
_DEEPEST = 32
_LONGEST_FAULT = 300
_MOST_TAGS = 256  # inside one value; it bounds the search for that value's end
_UNREADABLE = (ValueError, RecursionError)
_DECODER = json.JSONDecoder(strict=False)  # models break lines inside strings
_SPACE = re.compile(r"\s*")
_THINKING_END = re.compile("|".join(re.escape(closing) for _, closing in MARKERS))


@dataclass
class Reading:
    """Holds what a turn says after its thinking."""

    text: str  # before the first call
    calls: list[Call] = field(default_factory=list)  # one that can't be read has its `fault` set
    unread: list[str] = field(default_factory=list)  # the text of those


class Format:
    """Finds the calls in a turn. A subclass says how a call opens, and reads it."""

    opening: re.Pattern[str]
    closing: re.Pattern[str] | None = None
    thinking_ends: tuple[re.Pattern[str], ...] = (_THINKING_END,)

    def __init__(self, schemas: dict[str, Any]) -> None:
        """Takes the schema of each tool's arguments, by the tool's name."""
        self._schemas = schemas

    def read(self, text: str) -> Reading:
        """Returns the calls that follow the last end of thinking, since any earlier ones are drafts."""
        reading = Reading(text)
        position = 0
        while True:
            opening = self.opening.search(text, position)
            gap_end = opening.start() if opening else len(text)
            if thinking_end := self._thinking_end(text, position, gap_end):
                text = text[thinking_end.end() :]
                reading = Reading(text)
                position = 0
            elif opening:
                position = self._add_calls(reading, opening)
            else:
                return reading

    def _calls_at(self, opening: re.Match[str]) -> tuple[list[Call], int]:
        """Returns the calls that the opening starts, and where they end. Raises ValueError if they can't be read."""
        raise NotImplementedError

    def _add_calls(self, reading: Reading, opening: re.Match[str]) -> int:
        """Adds what the opening starts to the reading, and returns where that ends."""
        text = opening.string
        if not reading.calls:
            reading.text = text[: opening.start()]
        try:
            calls, end = self._calls_at(opening)
        except _UNREADABLE as error:
            calls = [_faulty(error)]
            end = self._end_of_unreadable(opening)
        reading.calls += calls
        if any(call.fault for call in calls):
            reading.unread.append(text[opening.start() : end])
        return max(end, opening.start() + 1)

    def _end_of_unreadable(self, opening: re.Match[str]) -> int:
        """Returns the end of its closing tag, or else where the thinking ends or the next call starts."""
        text = opening.string
        following = self.opening.search(text, max(opening.end(), opening.start() + 1))
        limit = following.start() if following else len(text)
        if closing := self.closing and self.closing.search(text, opening.end(), limit):
            return closing.end()
        thinking_end = self._thinking_end(text, opening.end(), limit)
        return thinking_end.start() if thinking_end else limit

    def _thinking_end(self, text: str, start: int, end: int) -> re.Match[str] | None:
        found = (pattern.search(text, start, end) for pattern in self.thinking_ends)
        return next((match for match in found if match and match[0]), None)

    def _typed(self, call: Call) -> Call:
        return _checked(call.name, typed(call.arguments, self._schemas.get(call.name)))


class _XmlValues:
    """Finds where the values of one XML dialect end. Nothing in a value is escaped, so it may hold any tag."""

    _NEXT_CALL = re.compile(r"<tool_call>\s*(?:<function=|[\w.-]+\s*<arg_key>)")
    _CALL_END = re.compile(r"(?:</function>\s*)?</tool_call>|</function>\s*\Z")

    def __init__(self, opening: str, closing: str) -> None:
        self._tag = re.compile(rf"{opening}|(?P<closes>{closing})")
        self._sequel = re.compile(rf"\s*(?:{opening}|</function>|</tool_call>|<tool_call>|\Z)")
        self.argument_or_end = re.compile(rf"{opening}|</function>|</tool_call>|(?=<tool_call>)|\Z")

    def end(self, text: str, start: int) -> tuple[int, int]:
        """Returns where the value that begins at `start` ends, and where its closing tag does."""
        depth = 0
        for tag, is_last_closing in self._tags(text, start, len(text)):
            if not tag["closes"]:
                depth += 1
            elif depth:
                depth -= 1
            elif is_last_closing and self._sequel.match(text, tag.end()):
                return tag.span()
        return self._end_if_unbalanced(text, start)

    def _end_if_unbalanced(self, text: str, start: int) -> tuple[int, int]:
        next_call = self._NEXT_CALL.search(text, start)
        limit = next_call.start() if next_call else len(text)
        for tag, is_last_closing in self._tags(text, start, limit):
            if is_last_closing:
                return tag.span()
        call_end = self._CALL_END.search(text, start, limit)
        end = call_end.start() if call_end else limit
        return end, end

    def _tags(self, text: str, start: int, end: int) -> Iterator[tuple[re.Match[str], bool]]:
        """Yields each tag, and whether it is a closing one that no other closing one follows."""
        tags = itertools.chain(self._tag.finditer(text, start, end), [None])
        for tag, following in itertools.islice(itertools.pairwise(tags), _MOST_TAGS):
            assert tag
            yield tag, bool(tag["closes"]) and not (following and following["closes"])


class Tagged(Format):
    """Reads Hermes's and Qwen's JSON, and the XML of Qwen3-Coder and GLM, each inside <tool_call>."""

    opening = re.compile(r"<tool_call>|(?<=</function>)\s*(?=<function=)")
    closing = re.compile("</tool_call>")
    _JSON_END = re.compile(r"\s*(?:</tool_call>|(?=<tool_call>)|\Z)")
    _QWEN_NAME = re.compile(r"\s*<function=([^<>]+)>")
    _GLM_NAME = re.compile(r"\s*([\w.-]+)\s*(?=<arg_key>|</tool_call>|\Z)")
    _QWEN = _XmlValues(r"<parameter=(?P<key>[^<>]+)>", "</parameter>")
    _GLM = _XmlValues(r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>", "</arg_value>")

    def _calls_at(self, opening: re.Match[str]) -> tuple[list[Call], int]:
        text = opening.string
        if name := self._QWEN_NAME.match(text, opening.end()):
            return self._xml_call(name, self._QWEN)
        if name := self._GLM_NAME.match(text, opening.end()):
            return self._xml_call(name, self._GLM)
        written, end = _json_at(text, opening.end())
        closing = self._JSON_END.match(text, end)
        if not closing:
            raise ValueError("</tool_call> must follow its JSON")
        return [_call(written)], closing.end()

    def _xml_call(self, name: re.Match[str], values: _XmlValues) -> tuple[list[Call], int]:
        text = name.string
        arguments = {}
        position = name.end()
        while True:
            found = values.argument_or_end.search(text, position)
            assert found  # the text's end matches too
            if not found["key"]:
                break
            value_end, position = values.end(text, found.end())
            value = text[found.end() : value_end]
            if values is self._QWEN:  # which puts each value on lines of its own
                value = value.removeprefix("\n").removesuffix("\n")
            arguments[found["key"]] = value
        # The end of thinking may follow a draft that was never closed.
        end = found.end() if found[0] else position
        return [self._typed(Call(name[1], arguments))], end


class Mistral(Format):
    """Reads what follows [TOOL_CALLS]: a name and its arguments, or a list of calls."""

    opening = re.compile(r"\[TOOL_CALLS]")
    _NAME = re.compile(r"([^\[{]*)(?:\[CALL_ID][^\[]*)?\[ARGS]")
    _LIST = re.compile(r"\s*\[(?=\s*\{)")
    _AFTER_AN_ITEM = re.compile(r"\s*(?:(?P<comma>,)|]|\Z)")
    _NEXT_ITEM = re.compile(r'(?P<comma>,)(?=\s*\{\s*"name":\s*"[^"]*",\s*"arguments")|(?=\[TOOL_CALLS])|\Z')

    def _calls_at(self, opening: re.Match[str]) -> tuple[list[Call], int]:
        text = opening.string
        if name := self._NAME.match(text, opening.end()):
            arguments, end = _json_at(text, name.end())
            return [_call({"name": name[1].strip(), "arguments": arguments})], end
        if bracket := self._LIST.match(text, opening.end()):
            return self._items(text, bracket.end())
        written, end = _json_at(text, opening.end())
        return [_call(written)], end

    def _items(self, text: str, position: int) -> tuple[list[Call], int]:
        calls = []
        while True:
            try:
                written, end = _json_at(text, position)
                after = self._AFTER_AN_ITEM.match(text, end)
                if not after:
                    raise ValueError("a comma or ] must follow its JSON")
                calls.append(_call(written))
            except _UNREADABLE as error:
                calls.append(_faulty(error))
                after = self._NEXT_ITEM.search(text, position)
                assert after  # the text's end matches too
            position = after.end()
            if not after["comma"]:
                return calls, position


class Bare(Format):
    """Reads Llama's format, in which the whole turn is the call."""

    opening = re.compile(r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")')

    def _calls_at(self, opening: re.Match[str]) -> tuple[list[Call], int]:
        text = opening.string
        return [_call(_DECODER.decode(text[opening.end() :]))], len(text)


class ByResponseTemplate(Format):
    """Reads the calls as the tokenizer's `response_template` describes them.

    transformers' own parser ends a call at the first closing tag, and gives up on a whole turn for one bad call.
    """

    def __init__(self, schemas: dict[str, Any], response_template: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        super().__init__(schemas)
        fields = load_response_template(response_template).fields
        self._field = fields["tool_calls"]
        self.opening = self._field.open_re or re.compile(r"\A")
        self.closing = self._field.close_re
        thinking = [fields[name] for name in ("thinking", "reasoning", "reasoning_content") if name in fields]
        self.thinking_ends += tuple(one.close_re for one in thinking if one.close_re)

    def _calls_at(self, opening: re.Match[str]) -> tuple[list[Call], int]:
        """Ends the call at the first closing tag up to which it can be read."""
        text = opening.string
        closings = self.closing.finditer(text, opening.end()) if self.closing else ()
        spans = [closing.span() for closing in itertools.islice(closings, _MOST_TAGS)]
        errors = []
        for body_end, end in [*spans, (len(text), len(text))]:
            try:
                return self._calls_in(text[opening.end() : body_end], opening), end
            except Exception as error:  # noqa: BLE001 (a response template is a program, and may raise anything)
                errors.append(str(error))
        raise ValueError(errors[0])

    def _calls_in(self, body: str, opening: re.Match[str]) -> list[Call]:
        from transformers.utils.chat_parsing.content_parsers import process_field

        captures = {name: value for name, value in opening.groupdict().items() if value is not None}
        written = process_field(body, self._field, captures)
        calls = written if isinstance(written, list) else [written]
        return [self._typed(_call(call["function"])) for call in calls]


def _json_at(text: str, position: int) -> tuple[Any, int]:
    """Returns the JSON value that starts there, after any space, and where it ends."""
    space = _SPACE.match(text, position)
    assert space
    try:
        return _DECODER.raw_decode(text, space.end())
    except json.JSONDecodeError as error:  # whose own message counts from the start of the turn
        raise ValueError(f"{error.msg} (character {error.pos - space.end() + 1} of its JSON)") from error


def _call(written: Any) -> Call:
    if isinstance(written, dict) and isinstance(written.get("name"), str):
        arguments = written.get("arguments", written.get("parameters")) or {}
        arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return _checked(written["name"], arguments)
    raise ValueError('it must be an object with "name" and "arguments"')


def _checked(name: str, arguments: dict[str, Any]) -> Call:
    """Refuses arguments that could not be sent to a worker, or stored with the episode."""
    if _is_plain(arguments):
        return Call(name, arguments)
    return _faulty(f"its numbers must be finite, and it may nest {_DEEPEST} levels at most")


def _is_plain(value: Any, depth: int = 1) -> bool:
    if depth > _DEEPEST:
        return False
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return all(_is_plain(part, depth + 1) for part in parts)
    return not isinstance(value, float) or math.isfinite(value)


def _faulty(cause: Exception | str) -> Call:
    return Call(UNKNOWN, fault=f"the call can't be read: {shorten(str(cause), _LONGEST_FAULT)}")
