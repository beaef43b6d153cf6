"""Reads the calls of tools out of a turn, in the format that the model's own template writes them in."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from typing import Any

from grpo.envs.step import Call
from grpo.envs.template import PLACEHOLDER, Template
from grpo.errors import InputError
from grpo.rewards.thinking import split_thinking
from grpo.types import Chat, Tokenizer

_UNKNOWN = "unknown"
_DEEPEST = 32
_OPENING = re.compile(r"<[^<>]+>|\[[A-Z_]+]|\{")  # the first such mark in a written call
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_XML_NAME = re.compile(r"\s*(?:<function=([^>]+)>|([\w.-]+)\s*(?:<arg_key>|\Z))")
_XML_ARGUMENT = re.compile(
    r"<parameter=([^<>]+)>\n?(.*?)\n?(?:</parameter>|\Z)|<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\Z)",
    re.DOTALL,
)


class ToolCalls:
    """Finds out how one model writes its calls of tools, and parses its turns accordingly."""

    def __init__(self, tools: list[dict[str, Any]], template: Template, tokenizer: Tokenizer, key: str) -> None:
        """Takes in `key` the setting that the tools come from, for errors."""
        self._tokenizer = tokenizer
        self._template = template
        self._key = key
        self._arguments = {tool["function"]["name"]: _properties(tool["function"]) for tool in tools}
        question = [{"role": "user", "content": "a"}]
        self._prefix = template.render(question)
        if self._prefix == template.render(question, tools=None):
            raise InputError(
                f"{key}: the model's chat template ignores tools, so the model would never learn of them. "
                "Set model.name to a model that calls tools, or describe them in the prompt and read the text yourself."
            )
        call = Call(next(iter(self._arguments)), {"a": PLACEHOLDER})
        written = self._as_written(call, question)
        mark = _OPENING.search(_after_thinking(written))
        self._opening = mark[0] if mark else "{"
        self._read = self._find_parser(call, written)
        self._several = False
        with contextlib.suppress(InputError):  # Llama's template takes one call a turn
            turn, results = self.messages("", [Call(_UNKNOWN)] * 2, ["a", "b"])
            self._several = bool(template.between_turns(-1, turn, results))

    def parse(self, token_ids: list[int]) -> list[Call]:
        """Returns the calls in a turn that ends with its stop token. One that can't be read has its `fault` set."""
        try:
            calls = self._read(self._template.turn_text(token_ids))
            _check_plain([call.arguments for call in calls])
        except (ValueError, RecursionError) as error:
            calls = [Call(_UNKNOWN, fault=f"the call can't be read: {error}")]
        return calls if self._several else calls[:1]

    def text_before_calls(self, token_ids: list[int]) -> str:
        """Returns what a turn with calls says between its thinking and the first of them."""
        _, reply = split_thinking(self._template.turn_text(token_ids))
        return _after_thinking(reply).partition(self._opening)[0].strip()

    def messages(self, text: str, calls: list[Call], results: list[str]) -> tuple[dict[str, Any], Chat]:
        """Returns the model's turn and the tools' answers, in transformers' layout."""
        # A template prints the names as they are, so none of the model's own making goes in.
        names = [call.name if call.name in self._arguments else _UNKNOWN for call in calls]
        ids = [f"call{index:05}" for index in range(len(calls))]  # Mistral's template wants 9 characters
        made = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": call.arguments}}
            for call_id, name, call in zip(ids, names, calls, strict=True)
        ]
        answers = [
            {"role": "tool", "tool_call_id": call_id, "name": name, "content": result}
            for call_id, name, result in zip(ids, names, results, strict=False)
        ]
        return {"role": "assistant", "content": text, "tool_calls": made}, answers

    def _as_written(self, call: Call, question: Chat) -> str:
        """Returns the text that the template writes for a turn with this call."""
        turn, results = self.messages("", [call], ["b"])
        self._template.check(turn, results[0])
        return self._template.turn_in([*question, turn, *results], self._prefix)

    def _find_parser(self, call: Call, written: str) -> Callable[[str], list[Call]]:
        """Returns the first parser that can read back a call which the template has written."""
        own = [self._by_response_template] if getattr(self._tokenizer, "response_template", None) else []
        for read in [*own, self._tagged, _mistrals, _bare]:
            with contextlib.suppress(ValueError):
                if read(written) == [call]:
                    return read
        raise InputError(
            f"{self._key}: the model writes calls as {written!r}, which is no known format. "
            "Give its tokenizer a `response_template`, or describe the tools in the prompt and read the text yourself."
        )

    def _by_response_template(self, text: str) -> list[Call]:
        try:
            message: Any = self._tokenizer.parse_response(text, prefix=self._prefix)
            calls = [_call(call["function"]) for call in message.get("tool_calls") or []]
        except Exception as error:  # a response template is a program too, and the model may write anything
            raise ValueError(str(error)) from error
        return [Call(call.name, self._typed(call.name, call.arguments)) for call in calls]

    def _tagged(self, text: str) -> list[Call]:
        """Parses Hermes's and Qwen's JSON, and the XML of Qwen3-Coder and GLM, each inside <tool_call>."""
        calls = []
        for body in _TAGGED.findall(_after_thinking(text)):
            if named := _XML_NAME.match(body):
                name = named[1] or named[2]
                calls.append(Call(name, self._typed(name, _xml_arguments(body))))
            else:
                calls.append(_call(_json(body)))
        return calls

    def _typed(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Gives each argument the type that its schema has, since XML has only text."""
        typed = dict(arguments)
        for key, schema in self._arguments.get(name, {}).items():
            if not isinstance(typed.get(key), str):
                continue
            kinds = _types(schema)
            if "null" in kinds and typed[key].strip() in ("null", "None"):
                typed[key] = None
            elif "string" not in kinds:
                with contextlib.suppress(ValueError):  # the tool's own check will report it
                    typed[key] = _json(typed[key])
        return typed


def _xml_arguments(body: str) -> dict[str, str]:
    arguments = {}
    for qwen_key, qwen_value, glm_key, glm_value in _XML_ARGUMENT.findall(body):
        arguments[qwen_key or glm_key] = qwen_value or glm_value
    return arguments


def _properties(function: dict[str, Any]) -> dict[str, Any]:
    properties = function.get("parameters", {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def _types(schema: Any) -> set[str]:
    """Returns the JSON types that a schema allows. An agent's or a server's schema may hold anything."""
    if isinstance(schema, dict):
        return _types(schema.get("type")) | _types(schema.get("anyOf"))
    if isinstance(schema, list):
        return {kind for choice in schema for kind in _types(choice)}
    return {schema} if isinstance(schema, str) else set()


def _mistrals(text: str) -> list[Call]:
    calls: list[Call] = []
    for body in text.split("[TOOL_CALLS]")[1:]:
        name, mark, arguments = body.partition("[ARGS]")
        if mark:
            calls.append(_call({"name": name.partition("[CALL_ID]")[0].strip(), "arguments": _json(arguments)}))
        else:
            written = _json(body)
            calls += map(_call, written if isinstance(written, list) else [written])
    return calls


def _bare(text: str) -> list[Call]:
    """Parses Llama's format, in which the whole turn is the call."""
    text = _after_thinking(text).strip().removeprefix("<|python_tag|>")
    return [_call(_json(text))] if re.match(r'\{\s*"(?:name|type)"', text) else []


def _after_thinking(text: str) -> str:
    return text.rpartition("</think>")[2]


def _json(text: str) -> Any:
    return json.loads(text, strict=False)  # models break lines inside strings


def _check_plain(value: Any, depth: int = 0) -> None:
    """Refuses arguments that could not be sent to a worker, or stored with the episode."""
    if depth > _DEEPEST or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"its numbers must be finite, and it may nest {_DEEPEST} levels at most")
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        for part in parts:
            _check_plain(part, depth + 1)


def _call(written: Any) -> Call:
    if isinstance(written, dict) and isinstance(written.get("name"), str):
        arguments = written.get("arguments", written.get("parameters")) or {}
        arguments = _json(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return Call(written["name"], arguments)
    raise ValueError('it must be an object with "name" and "arguments"')
