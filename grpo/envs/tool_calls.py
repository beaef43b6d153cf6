"""Reads the calls of tools out of a turn, in the format that the model's own template writes them in."""

import contextlib
from dataclasses import replace
from typing import Any

from grpo.envs.call_formats import UNKNOWN, Bare, ByResponseTemplate, Format, Mistral, Reading, Tagged
from grpo.envs.step import Call
from grpo.envs.template import PLACEHOLDER, Template
from grpo.errors import InputError
from grpo.rewards.thinking import MARKERS
from grpo.types import Chat, Tokenizer

_QUESTION = [{"role": "user", "content": "a"}]


class ToolCalls:
    """Finds out how one model writes its calls of tools, and parses its turns accordingly."""

    def __init__(self, tools: list[dict[str, Any]], template: Template, tokenizer: Tokenizer, key: str) -> None:
        """Takes in `key` the setting that the tools come from, for errors."""
        self._tokenizer = tokenizer
        self._template = template
        self._key = key
        self.parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        self._prefix = template.render(_QUESTION)
        if self._prefix == template.render(_QUESTION, tools=None):
            raise InputError(
                f"{key}: the model's chat template ignores tools, so the model would never learn of them. "
                "Set model.name to a model that calls tools, or model.chat_template to a template that has them. Or "
                "describe them in the prompt, and hold the reply to a JSON schema."
            )
        call = Call(next(iter(self.parameters)), {"a": PLACEHOLDER})
        turn, results = self.messages("", [call], ["b"])
        template.check(turn, results[0])
        self._format = self._find_format(call, self.written([call]))
        self.opening = self._format.opening  # of a call; a stream holds back what follows it
        self.takes_several = False
        with contextlib.suppress(InputError):  # Llama's template takes one call a turn
            turn, results = self.messages("", [Call(UNKNOWN)] * 2, ["a", "b"])
            self.takes_several = bool(template.between_turns(-1, turn, results))

    def parse(self, token_ids: list[int]) -> Reading:
        """Returns the calls in a turn that ends with its stop token, and the text before them."""
        reading = self._format.read(self._without_thinking(self._template.turn_text(token_ids)))
        return reading if self.takes_several else replace(reading, calls=reading.calls[:1])

    def messages(self, text: str, calls: list[Call], results: list[str]) -> tuple[dict[str, Any], Chat]:
        """Returns the model's turn and the tools' answers, in transformers' layout."""
        # A template prints the names as they are, so none of the model's own making goes in.
        names = [call.name if call.name in self.parameters else UNKNOWN for call in calls]
        return _messages(text, [replace(call, name=name) for call, name in zip(calls, names, strict=True)], results)

    def written(self, calls: list[Call]) -> str:
        """Returns what the template writes after any thinking, for calls of which the first has the placeholder."""
        turn, results = _messages("", calls, ["b"] * len(calls))
        text = self._template.turn_in([*_QUESTION, turn, *results], self._prefix)
        reply = self._without_thinking(text)
        return text if reply == text else reply.lstrip()

    def _without_thinking(self, text: str) -> str:
        """Drops the thinking that the prompt or the turn opens, so that no half-written call in it is read."""
        for opening, closing in MARKERS:
            is_open = self._prefix.rstrip().endswith(opening) or text.lstrip().startswith(opening)
            if is_open and closing in text:
                return text.partition(closing)[2]
        return text

    def _find_format(self, call: Call, written: str) -> Format:
        """Returns the first format that can read back a call which the template has written."""
        formats: list[Format] = [known(self.parameters) for known in (Tagged, Mistral, Bare)]
        response_template = getattr(self._tokenizer, "response_template", None) or {}
        if "tool_calls" in response_template.get("fields", ()):
            formats.append(ByResponseTemplate(self.parameters, response_template))
        for candidate in formats:
            if candidate.read(written).calls == [call]:
                return candidate
        raise InputError(
            f"{self._key}: the model writes calls as {written!r}, which is no known format. "
            "Give its tokenizer a `response_template`, or describe the tools in the prompt and read the text yourself."
        )


def _messages(text: str, calls: list[Call], results: list[str]) -> tuple[dict[str, Any], Chat]:
    ids = [f"call{index:05}" for index in range(len(calls))]  # Mistral's template wants 9 characters
    made = [
        {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call_id, call in zip(ids, calls, strict=True)
    ]
    answers = [
        {"role": "tool", "tool_call_id": call_id, "name": call.name, "content": result}
        for call_id, call, result in zip(ids, calls, results, strict=False)
    ]
    return {"role": "assistant", "content": text, "tool_calls": made}, answers
