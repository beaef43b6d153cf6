"""Writes the grammar of a model's calls of tools.

No format is known here by name. The chat template writes a few calls with placeholders, and the text between the
placeholders is what every call must have.
"""

import os
import re
from dataclasses import dataclass
from typing import Any, Self

from grpo.envs.argument_types import listed
from grpo.envs.forms import schemas
from grpo.envs.forms.lark import ANY_TEXT, BadForm, Lark, either, quoted
from grpo.envs.forms.schemas import Schema
from grpo.envs.step import Call
from grpo.envs.template import PLACEHOLDER
from grpo.envs.tool_calls import ToolCalls

_KEYS = ("grpo0key1", "grpo0key2")
_TEXT = "grpo0text"
_NUMBER = 7070707
_AS_JSON = re.compile(rf'\{{\s*"{_KEYS[0]}":\s*"{_TEXT}",\s*"{_KEYS[1]}":\s*"{_TEXT}"\s*}}')
_HALF_A_TAG = re.compile(r"<[^<>]*\Z")
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+]")


@dataclass(frozen=True)
class _Listing:
    """Holds the text around the arguments of a call that lists them one by one, as XML does."""

    before: str  # from the tool's name to the first key
    value_start: str  # from a key to its value
    value_end: str
    separator: str
    after: str

    @classmethod
    def of(cls, written: str, value: object) -> Self:
        """Takes a call from its name on, with this value under both keys."""
        placeholders = (_KEYS[0], str(value), _KEYS[1], str(value))
        parts = re.fullmatch(f"(?s)(.*){'(.*)'.join(placeholders)}(.*)", written)
        if not parts:
            raise BadForm(f"The model writes calls as {written!r}, which can't be enforced. Let it choose its tools")
        before, value_start, to_next_key, _, to_the_end = parts.groups()
        value_end = _HALF_A_TAG.sub("", os.path.commonprefix([to_next_key, to_the_end]))
        return cls(before, value_start, value_end, to_next_key[len(value_end) :], to_the_end[len(value_end) :])


class CallGrammar:
    """Matches calls of some tools, each with arguments that fit its schema."""

    def __init__(self, lark: Lark, tool_calls: ToolCalls, names: list[str], one_call: bool) -> None:
        self._lark = lark
        self._tool_calls = tool_calls
        call = Call(PLACEHOLDER, dict.fromkeys(_KEYS, _TEXT))
        written = tool_calls.written([call])
        self._head = written.partition(PLACEHOLDER)[0]  # all before the first tool's name
        self._with_texts = written.removeprefix(self._head)
        one = lark.rule(either([self._call_of(name) for name in names]))
        self._after_head = one

        # Where a second call goes inside the first one's brackets, a reply is held to one call.
        twice = "" if one_call or not tool_calls.takes_several else tool_calls.written([call, call])
        if twice.startswith(written) and twice.removeprefix(written).endswith(self._with_texts):
            between = twice.removeprefix(written).removesuffix(self._with_texts)
            self._after_head = f"{one} ({lark.literal(between)} {one})*"

    def calls(self) -> str:
        """Matches a reply that has only calls."""
        # An answer in JSON may begin with a brace too. It must end a lexeme in both, or the longer one would win.
        before, brace, rest = self._head.partition("{")
        return " ".join([*map(self._lark.literal, (before, brace, rest)), self._after_head])

    def text_or_calls(self, text_start: str) -> str:
        """Matches a reply that has any text, or calls, or both where the format allows that."""
        lark = self._lark
        head = self._head.lstrip()
        tag = _TAG.match(head)
        if text_start:
            return either([f"{lark.literal(text_start)} {ANY_TEXT}", self.calls()])
        if not tag:
            text = lark.lexeme(f"{ANY_TEXT} & ~(/\\s*/ {quoted(head.partition(' ')[0])} {ANY_TEXT})")
            return either([text, f"{lark.literal(head)} {self._after_head}"])
        calls = f"{lark.text_until(tag[0])} {lark.literal(head[tag.end() :])} {self._after_head}"
        return either([lark.text_without(tag[0]), calls])

    def _call_of(self, name: str) -> str:
        """Matches one call, from its tool's name on."""
        lark = self._lark
        schema = schemas.of_arguments(self._tool_calls.parameters[name])
        written = self._with_texts.replace(PLACEHOLDER, name)
        if arguments := _AS_JSON.search(written):
            before = lark.literal(written[: arguments.start()])
            return f"{before} {lark.json(schema)} {lark.literal(written[arguments.end() :])}"
        return self._listed_call_of(name, schema, _Listing.of(written, _TEXT))

    def _listed_call_of(self, name: str, schema: Schema, of_texts: _Listing) -> str:
        """Matches a call with the properties in their order. It has each that is required, and any of the others."""
        lark = self._lark
        of_others = _Listing.of(self._from_the_name(name, dict.fromkeys(_KEYS, _NUMBER)), _NUMBER)
        whole = next(schemas.alternatives(schema, schema), {})
        required = schemas.required(whole)
        properties = whole.get("properties") or {}
        if not isinstance(properties, dict):
            raise BadForm(f"The `properties` of the tool {name} must be an object, with a schema for each argument")
        properties = properties | {key: {} for key in required if key not in properties}

        # Both are built from the last property backwards.
        rest = lark.literal(of_others.after)  # what may follow an argument
        starts: list[str] = []  # the ways to write all arguments, by the first one that is written
        for key in reversed(properties):
            kinds = schemas.alternatives(properties[key], schema)
            argument = lark.rule(either([self._argument(key, kind, of_texts, of_others) for kind in kinds]))
            later = f"{lark.literal(of_others.separator)} {argument}"
            if key in required:
                starts = [f"{argument} {rest}"]
                rest = lark.rule(f"{later} {rest}")
            else:
                starts = [f"{argument} {rest}", *starts]
                rest = lark.rule(f"({later})? {rest}")
        ways = [f"{lark.literal(of_others.before)} {either(starts)}"] if starts else []
        if not required:
            ways.append(self._without_arguments(name, of_others.before))
        return either(ways)

    def _without_arguments(self, name: str, before_a_key: str) -> str:
        """Matches a call without arguments. Its lexemes end where those of a call with arguments do."""
        written = self._from_the_name(name, {})
        shared = before_a_key if written.startswith(before_a_key) else ""
        return f"{self._lark.literal(shared)} {self._lark.literal(written.removeprefix(shared))}"

    def _argument(self, key: str, kind: Schema, of_texts: _Listing, of_others: _Listing) -> str:
        """Matches a key with a value of one type. A text that stands between tags has no quotes and no escapes."""
        lark = self._lark
        members = [kind["const"]] if "const" in kind else listed(kind.get("enum"))
        texts = [member for member in members if isinstance(member, str)]
        is_a_text = kind.get("type", "string") == "string" and (texts or not members)
        if not (is_a_text and _TAG.search(of_texts.value_end)):
            return f"{lark.literal(key + of_others.value_start)} {lark.json(kind)} {lark.literal(of_others.value_end)}"
        shape = either(list(map(quoted, texts))) if texts else _shape_of(kind)
        return f"{lark.literal(key + of_texts.value_start)} {lark.text_until(of_texts.value_end, shape)}"

    def _from_the_name(self, name: str, arguments: dict[str, Any]) -> str:
        written = self._tool_calls.written([Call(PLACEHOLDER, arguments)])
        return written.removeprefix(self._head).replace(PLACEHOLDER, name)


def _shape_of(schema: Schema) -> str:
    """Returns an expression for the texts that have the schema's length and pattern."""
    shape = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    pattern = schema.get("pattern")
    if not isinstance(pattern, str):
        return shape
    # A schema's pattern may match anywhere in the text, unless it is anchored.
    start = "" if pattern.startswith("^") else "(?s:.*)"
    end = "" if pattern.endswith("$") else "(?s:.*)"
    body = re.sub(r"\\?/", r"\\/", pattern.removeprefix("^").removesuffix("$"))
    return f"{shape} & /{start}(?:{body}){end}/"
