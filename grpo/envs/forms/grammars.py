"""Puts a whole reply's grammar together: the model's thinking, which stays free, and then the form."""

import functools
import json
import re
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

from grpo.data.rendering import Encoder
from grpo.envs.decoding import TAIL_TOKENS
from grpo.envs.forms import schemas
from grpo.envs.forms.calls import CallGrammar
from grpo.envs.forms.lark import BadForm, Lark, either, quoted
from grpo.envs.tool_calls import ToolCalls
from grpo.errors import did_you_mean, shorten
from grpo.rewards.thinking import MARKERS

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CACHED_GRAMMARS = 256
_AFTER_THINKING = r"/[ \n]{1,2}/?"
_PLACE_IN_THE_GRAMMAR = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")  # which the user never sees
# gpt-oss thinks in one message, and then begins another, for its answer or for a call.
_ANALYSIS = "<|channel|>analysis<|message|>"
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_FINAL = "<|channel|>final<|message|>"


@dataclass(frozen=True)
class Form:
    """Says what a reply must be, after any thinking. With both tools and a schema, it is calls or else such JSON."""

    choices: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    tools: tuple[str, ...] | None = None  # the names of those that may be called; None for all
    must_call: bool = False
    one_call: bool = False
    lenient: bool = False  # a schema's keyword that can't be enforced is passed over, and not refused

    @property
    def is_free(self) -> bool:
        return not (self.choices or self.schema is not None or self.tools or self.must_call)


class Grammars:
    """Writes the grammars for one model, and remembers them."""

    def __init__(self, encoder: Encoder) -> None:
        self._tokenizer = encoder.tokenizer
        template = str(encoder.tokenizer.chat_template)
        self._has_channels = "<|channel|>analysis" in template
        self._markers = next((pair for pair in MARKERS if pair[1] in template), None)  # of its thinking
        self._remembered = functools.lru_cache(_CACHED_GRAMMARS)(self._write)

    def of(self, form: Form, prompt_ids: list[int], tool_calls: ToolCalls | None = None) -> str | None:
        """Returns the grammar of a reply to this prompt, or None if any reply will do. It blocks."""
        if form.is_free:
            return None
        tail = str(self._tokenizer.decode(prompt_ids[-TAIL_TOKENS:])).rstrip()
        last_marker = next((marker for pair in MARKERS for marker in pair if tail.endswith(marker)), None)
        return self._remembered(json.dumps(astuple(form)), last_marker, tool_calls)

    @functools.cached_property
    def _vocabulary(self) -> "LLTokenizer":
        import llguidance.hf

        return llguidance.hf.from_tokenizer(self._tokenizer)  # type: ignore[arg-type]

    @functools.cached_property
    def _special_ids(self) -> dict[str, int]:
        added = self._tokenizer.get_added_vocab()
        return {text: number for text, number in added.items() if self._vocabulary.is_special_token(number)}

    def _write(self, form_as_json: str, last_marker: str | None, tool_calls: ToolCalls | None) -> str:
        from llguidance import LLMatcher

        form = Form(*json.loads(form_as_json))  # a schema can't be the key of a cache
        lark = Lark(self._special_ids, form.lenient)
        grammar = lark.grammar(f"{self._thinking(lark, last_marker)} {self._reply(lark, form, tool_calls)}")
        if problem := LLMatcher.validate_grammar(grammar, self._vocabulary):
            cause = _PLACE_IN_THE_GRAMMAR.sub("", problem.splitlines()[0])
            raise BadForm(f"The schema can't be enforced: {shorten(cause, 300)}")
        return grammar

    def _thinking(self, lark: Lark, last_marker: str | None) -> str:
        """Matches the rest of a thinking that the prompt has opened, or else any that the model may open."""
        if last_marker:
            closing = dict(MARKERS).get(last_marker)
            return f"{lark.text_until(closing)} {_AFTER_THINKING}" if closing else ""
        if self._has_channels:
            return f"({lark.literal(_ANALYSIS)} {lark.text_until(_NEXT_MESSAGE)})?"
        if self._markers:
            opening, closing = self._markers
            return rf'("\n"? {lark.literal(opening)} {lark.text_until(closing)} {_AFTER_THINKING})?'
        return ""

    def _reply(self, lark: Lark, form: Form, tool_calls: ToolCalls | None) -> str:
        answer_start = _FINAL if self._has_channels else ""
        answers = []
        if form.choices:
            lark.refuse_special_tokens(form.choices)
            answers.append(lark.lexeme(either(list(map(quoted, form.choices)))))
        elif form.schema is not None:
            answers.append(lark.json(schemas.without_undeclared_keys(form.schema)))
        answers = [f"{lark.literal(answer_start)} {answer}" for answer in answers]

        names = _callable(form, tool_calls)
        if not (tool_calls and names):
            return either(answers)
        calls = CallGrammar(lark, tool_calls, names, form.one_call)
        if form.must_call:
            return calls.calls()
        return either([*answers, calls.calls()]) if answers else calls.text_or_calls(answer_start)


def _callable(form: Form, tool_calls: ToolCalls | None) -> list[str]:
    offered = list(tool_calls.parameters) if tool_calls else []
    names = offered if form.tools is None else list(form.tools)
    for name in names:
        if name not in offered:
            raise BadForm(f"No tool is called {shorten(name, 80)}. {did_you_mean(name, offered)}")
    if form.must_call and not names:
        raise BadForm("A tool must be called, but none is offered. Add `tools`")
    return names
