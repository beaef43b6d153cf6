"""Each way to ask for a form gives the generator a grammar that takes the right answers, and only those."""

import json

import aiohttp
import llguidance
import llguidance.hf
import openai
import pytest

from grpo.errors import BadGrammar
from tests.support.agents.with_openai import PARAMETERS
from tests.support.world import HERMES, QUESTION, template

LOOK = {"name": "look", "parameters": PARAMETERS}
LEAP = {"name": "leap", "parameters": PARAMETERS}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def call(name, key="k"):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'key': key}})}</tool_call>"


ANSWERS = {
    "text": "yes",
    "other text": "maybe",
    "json": '{"n": 1}',
    "other json": '{"m": 1}',
    "look": call("look"),
    "leap": call("leap"),
    "both": call("look") + call("leap"),
    "twice": call("look") * 2,
    "bad argument": call("look", 7),
}
CALLS = {"look", "leap", "both", "twice"}
TEXTS = {"text", "other text", "json", "other json"}


def chat(strict=None, **body):
    tools = [{"type": "function", "function": tool | {"strict": strict}} for tool in (LOOK, LEAP)]
    return "chat/completions", {"messages": QUESTION, "tools": tools} | body


def responses(strict=None, **body):
    tools = [{"type": "function", "strict": strict, **tool} for tool in (LOOK, LEAP)]
    return "responses", {"input": "Q", "tools": tools} | body


def messages(strict=None, **body):
    tools = [{"name": name, "input_schema": PARAMETERS, "strict": strict} for name in ("look", "leap")]
    return "messages", {"messages": QUESTION, "tools": tools} | body


def completions(**body):
    return "completions", {"prompt": "Q"} | body


NESTED = {"type": "function", "function": {"name": "look"}}
FLAT = {"type": "function", "name": "look"}
TYPED = {"type": "json_schema", "name": "n", "schema": SCHEMA}
NESTED_TYPED = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA, "strict": True}}
ONLY_LOOK = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NESTED]}}
WAYS = [
    (chat(tool_choice="required"), CALLS),
    (chat(tool_choice="required", parallel_tool_calls=False), {"look", "leap"}),
    (chat(tool_choice=NESTED), {"look"}),
    (chat(tool_choice=ONLY_LOOK), TEXTS | {"look", "twice"}),
    (chat(strict=True), TEXTS | CALLS),
    (chat(response_format=NESTED_TYPED), CALLS | {"json"}),
    (chat(response_format=NESTED_TYPED, tool_choice="none"), {"json"}),
    (chat(tools=None, response_format={"type": "json_object"}), {"json", "other json"}),
    (chat(tools=None, guided_choice=["yes", "no"]), {"text"}),
    (chat(tools=None, guided_json=json.dumps(SCHEMA)), {"json"}),
    (responses(tool_choice="required"), CALLS),
    (responses(tool_choice=FLAT), {"look"}),
    (responses(tool_choice={"type": "allowed_tools", "mode": "required", "tools": [FLAT]}), {"look", "twice"}),
    (responses(strict=True, text={"format": TYPED}), CALLS | {"json"}),
    (messages(tool_choice={"type": "any"}), CALLS),
    (messages(tool_choice={"type": "any", "disable_parallel_tool_use": True}), {"look", "leap"}),
    (messages(tool_choice={"type": "tool", "name": "leap"}), {"leap"}),
    (messages(strict=True), TEXTS | CALLS),
    (messages(tools=None, output_config={"format": TYPED}), {"json"}),
    (messages(tools=None, output_format=TYPED), {"json"}),
    (completions(structured_outputs={"choice": ["yes", "no"]}), {"text"}),
    (completions(structured_outputs={"json": SCHEMA}), {"json"}),
    (completions(structured_outputs={"json_object": True}), {"json", "other json"}),
]


async def test_each_way_to_ask_for_a_form_allows_just_its_answers(episode):
    played = episode(*"A" * len(WAYS))
    vocabulary = llguidance.hf.from_tokenizer(played.tokenizer)

    def fits(answer):
        matcher = llguidance.LLMatcher(vocabulary, played.requests[-1].grammar, log_level=0)
        return matcher.consume_tokens(played.encode(answer)) and matcher.is_accepting()

    for (route, body), allowed in WAYS:
        await played.client.post(route, body=body, cast_to=object)
        assert {name for name, answer in ANSWERS.items() if fits(answer)} == allowed, body


async def test_a_call_that_asks_for_no_form_has_no_grammar(episode):
    free = [chat(), chat(tool_choice="none"), chat(response_format={"type": "text"}), responses(), messages()]
    played = episode(*"A" * len(free))
    for route, body in free:
        await played.client.post(route, body=body, cast_to=object)
    assert [request.grammar for request in played.requests] == [None] * len(free)


async def test_json_with_a_name_is_no_call_in_llamas_format(episode):
    llama = template('{{ {"name": f.name, "parameters": f.arguments} | tojson }}')
    played = episode('{"name": "Ann"}', '{"name": "look", "parameters": {"key": "k"}}', template=llama)
    _, body = chat(response_format={"type": "json_object"})
    assert (await played.chat(**body)).message.content == '{"name": "Ann"}'
    assert (await played.chat(**body)).finish_reason == "tool_calls"


async def test_a_keyword_that_cannot_be_enforced_is_refused_only_if_the_schema_is_strict(episode):
    played = episode("[]")
    schema = {"name": "list", "schema": {"type": "array", "uniqueItems": True}}
    await played.chat(response_format={"type": "json_schema", "json_schema": schema})
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        await played.chat(response_format={"type": "json_schema", "json_schema": schema | {"strict": True}})


async def test_a_form_that_makes_no_sense_is_refused_and_the_run_goes_on(episode):
    played = episode()
    schemas = [{"type": "wish"}, {"$ref": "#/none"}, {"properties": [1]}, {"enum": []}, {"required": 1, "items": 2}]
    bad = [
        *(chat(tools=None, guided_json=schema) for schema in schemas),
        chat(tools=[{"function": {"name": "look", "parameters": {"properties": 3}}}], tool_choice="required"),
        chat(tools=None, tool_choice="required"),
        chat(tool_choice="look"),
        chat(tool_choice={"type": "function", "function": {"name": "peek"}}),
        chat(tool_choice={"type": "allowed_tools", "mode": "required", "tools": []}),
        responses(tool_choice={"type": "web_search"}),
        chat(response_format={"type": "yaml"}),
        chat(guided_json="{"),
        chat(guided_choice=["a"], guided_json=SCHEMA),
        chat(structured_outputs={"regex": "a+"}),
    ]
    for route, body in bad:
        with pytest.raises(openai.BadRequestError):
            await played.client.post(route, body=body, cast_to=object)
    assert played.requests == []


async def test_a_grammar_that_the_generator_cannot_follow_costs_only_its_call(episode):
    played = episode("fine")
    usual = played.generate

    async def generate(request):
        if request.grammar:
            raise BadGrammar("It is too large.")
        return await usual(request)

    played.generate = generate
    with pytest.raises(openai.BadRequestError, match="too large"):
        await played.chat(extra_body={"guided_json": SCHEMA})
    with pytest.raises(aiohttp.ClientPayloadError):
        _ = [event async for event in played.events("chat/completions", messages=QUESTION, guided_json=SCHEMA)]
    assert (await played.chat()).message.content == "fine"
    assert len(played.samples()) == 1


async def test_a_tool_without_parameters_suits_a_template_that_lists_them(episode):
    lists_them = "{% for tool in tools or [] %}{{ tool.function.parameters.properties | list }}{% endfor %}"
    played = episode('<tool_call>{"name": "stop", "arguments": {}}</tool_call>', template=lists_them + HERMES)
    answer = await played.chat(tools=[{"type": "function", "function": {"name": "stop"}}], tool_choice="required")
    assert answer.message.tool_calls[0].function.name == "stop"
