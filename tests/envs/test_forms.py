"""Whatever a grammar allows is read back as the form, and what the model's template writes is allowed."""

import functools
import json
import random

import jsonschema
import llguidance.hf
import numpy as np
import pytest
from llguidance import LLMatcher
from trl.chat_template_utils import add_response_schema

from grpo.data.rendering import Encoder
from grpo.envs.forms import BadForm, Form, Grammars
from grpo.envs.step import Call
from grpo.envs.template import PLACEHOLDER, Template
from grpo.envs.tool_calls import ToolCalls
from grpo.rewards.thinking import after_thinking
from tests.support import templates

SAVE = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[a-c]/[0-9]$"},
        "colour": {"$ref": "#/$defs/Colour"},
        "count": {"type": "integer", "minimum": 1, "maximum": 30},
        "place": {"$ref": "#/$defs/Place"},
        "urgent": {"type": "boolean"},
    },
    "required": ["code", "count"],
    "$defs": {
        "Colour": {"enum": ["red", "red wine"], "type": "string"},
        "Place": {"type": "object", "properties": {"x": {"type": "array", "items": {"enum": ["y"]}, "maxItems": 2}}},
    },
}
PARAMETERS = {"save": SAVE, "save_all": {"type": "object", "properties": {"quietly": {"type": "boolean"}}}, "wait": {}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": {"properties": {}} | parameters}}
    for name, parameters in PARAMETERS.items()
]
ANSWER = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
BY_RESPONSE_TEMPLATE = ["gptoss", "gemma4", "lfm2_2_5", "olmo3_instruct"]
FAMILIES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "glm4moe", "llama3_1", "mistral_nemo"]
FAMILIES += ["mistral_medium_3_5", *BY_RESPONSE_TEMPLATE]
STOPS = ("</s>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|observation|>", "<|user|>", "<turn|>", "<|tool_response>")
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]


class Model:
    """Has a family's chat template, and samples any token that a grammar allows."""

    def __init__(self, family, tags_are_tokens=False):
        self.tokenizer = templates.tokenizer(family)
        if family == "gemma4":
            self.tokenizer.add_tokens(['<|"|>'], special_tokens=True)
        if tags_are_tokens:
            self.tokenizer.add_tokens(TAGS)
        if family in BY_RESPONSE_TEMPLATE:
            add_response_schema(self.tokenizer)
        stops = frozenset(number for text, number in self.tokenizer.get_added_vocab().items() if text in STOPS)
        encoder = Encoder(self.tokenizer, stops)
        template = Template(encoder, {"tools": TOOLS})
        self.calls = ToolCalls(TOOLS, template, self.tokenizer, "agent")
        self.prompt = template.conversation([{"role": "user", "content": "a"}]).token_ids
        self.thinking_end = "</think>" * self.tokenizer.decode(self.prompt).rstrip().endswith("<think>")
        self.thinking = "<think></think>" if family in ("qwen3", "glm4moe") else self.thinking_end
        self.grammars = Grammars(encoder)
        self.vocabulary = llguidance.hf.from_tokenizer(self.tokenizer)

    def matcher(self, form):
        return LLMatcher(self.vocabulary, self.grammars.of(form, self.prompt, self.calls), log_level=0)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def allows(self, form, text):
        matcher = self.matcher(form)
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def replies(self, form, count=25):
        """Returns the tokens of those random replies that come to an end. Open thinking seldom does."""
        rng = random.Random(0)
        matcher = self.matcher(form)
        replies = []
        for _ in range(count):
            matcher.reset()
            tokens = self.encode(self.thinking)
            assert matcher.consume_tokens(tokens)
            while len(tokens) < 500 and tokens[-1:] != [self.tokenizer.eos_token_id]:
                allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0]
                tokens.append(int(rng.choice(allowed)))
                assert matcher.consume_token(tokens[-1]), matcher.get_error()
            if tokens[-1] == self.tokenizer.eos_token_id:
                replies.append(tokens)
        assert len(replies) >= 5
        return replies

    def text(self, tokens):
        return after_thinking(self.tokenizer.decode(tokens[:-1])).strip()

    def writes(self, *calls):
        """Returns the template's own text for the calls."""
        first, *others = calls
        written = self.calls.written([Call(PLACEHOLDER, first.arguments), *others])
        return self.thinking_end + written.replace(PLACEHOLDER, first.name)


model_of = functools.cache(Model)
MODELS = [(family, False) for family in FAMILIES] + [(family, True) for family in ("qwen3", "qwen3_5_think", "glm4moe")]


@pytest.fixture(params=MODELS, ids=str)
def model(request):
    return model_of(*request.param)


def test_every_forced_reply_is_read_as_calls_that_fit_their_tools(model):
    called = set()
    for tokens in model.replies(Form(must_call=True)):
        calls = model.calls.parse(tokens).calls
        assert calls, model.tokenizer.decode(tokens)
        for call in calls:
            assert not call.fault, model.tokenizer.decode(tokens)
            jsonschema.validate(call.arguments, PARAMETERS[call.name])
            assert call.arguments.keys() <= PARAMETERS[call.name].get("properties", {}).keys()
            called.add(call.name)
    assert called == PARAMETERS.keys()


def test_a_named_tool_is_called_once(model):
    for tokens in model.replies(Form(tools=("save_all",), must_call=True, one_call=True)):
        assert [call.name for call in model.calls.parse(tokens).calls] == ["save_all"]


def test_the_templates_own_calls_are_allowed_if_they_fit(model):
    forced = Form(must_call=True)
    for call in (Call("wait", {}), Call("save_all", {})):
        assert model.allows(forced, model.writes(call))
    written = model.writes(Call("save", {"code": "a/1", "count": 30})).replace("'", '"')
    assert model.allows(forced, written)
    assert model.allows(forced, written.replace('": ', '":').replace('", "', '","'))
    assert not model.allows(forced, written.replace("30", "31"))
    assert not model.allows(forced, written.replace("a/1", "d/1"))
    assert not model.allows(Form(tools=("wait",), must_call=True), written)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "glm4moe", "mistral_medium_3_5", "gemma4"])
def test_several_calls_are_allowed_unless_one_is_asked_for(family):
    model = model_of(family, False)
    written = model.writes(Call("wait", {}), Call("save", {"code": "a/1", "count": 3}))
    assert model.allows(Form(must_call=True), written)
    assert not model.allows(Form(must_call=True, one_call=True), written)


def test_with_tools_and_a_schema_a_reply_is_a_call_or_the_json(model):
    kinds = set()
    for tokens in model.replies(Form(schema=ANSWER), count=40):
        calls = model.calls.parse(tokens).calls
        kinds.add(bool(calls))
        if not calls:
            assert json.loads(model.text(tokens)) in ({"sure": True}, {"sure": False})
    assert kinds == {True, False}


def test_allowed_tools_leave_the_text_free(model):
    form = Form(tools=("wait",))
    answer_start = "<|channel|>final<|message|>" * ("<|channel|>" in model.tokenizer.get_added_vocab())
    assert model.allows(form, f"{model.thinking_end}{answer_start}I would rather not, as 1 < 2.")
    assert model.allows(form, model.writes(Call("wait", {})))
    assert not model.allows(form, model.writes(Call("save_all", {})))


def test_a_reply_is_one_of_the_choices(model):
    choices = ("no", "not sure", 'a "b" \\ é/😀')
    assert {model.text(tokens) for tokens in model.replies(Form(choices, tools=()), count=40)} == set(choices)


@pytest.mark.parametrize("tags_are_tokens", [False, True])
def test_thinking_is_free_and_comes_first(tags_are_tokens):
    form = Form(("yes", "no"), tools=())
    may_think = model_of("qwen3", tags_are_tokens)
    assert may_think.allows(form, "<think>\nyes, or a < b?\n</think>\n\nno")
    assert may_think.allows(form, "no")
    assert not may_think.allows(form, "<think>\n</think>\n\nperhaps")
    has_begun = model_of("qwen3_5_think", tags_are_tokens)
    assert has_begun.allows(form, "Hm.\n</think>\n\nno")
    assert not has_begun.allows(form, "no")
    assert not model_of("qwen2_5", False).allows(form, "<think></think>no")


def test_what_cannot_be_enforced_is_refused_unless_the_form_is_lenient():
    model = model_of("qwen2_5", False)
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    with pytest.raises(BadForm, match="uniqueItems"):
        model.matcher(Form(schema=schema))
    assert model.allows(Form(schema=schema, lenient=True), "[1, 1]")
    with pytest.raises(BadForm, match=r"safe.*save"):
        model.matcher(Form(tools=("safe",), must_call=True))
    with pytest.raises(BadForm, match="tools"):
        model.grammars.of(Form(must_call=True), model.prompt)
    assert model.grammars.of(Form(), model.prompt, model.calls) is None


@pytest.mark.parametrize(
    ("schema", "takes_other_keys"),
    [(ANSWER, False), (ANSWER | {"additionalProperties": True}, True), ({"type": "object"}, True)],
)
def test_an_object_has_only_its_listed_keys_unless_it_asks_for_more(schema, takes_other_keys):
    assert model_of("qwen2_5", False).allows(Form(schema=schema), '{"sure": true, "why": 1}') == takes_other_keys
