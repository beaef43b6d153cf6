"""Each format of calls, read by the parser that its chat template leads to."""

import json

import pytest

from grpo.data.rendering import Encoder
from grpo.envs.step import Call
from grpo.envs.template import Template
from grpo.envs.tool_calls import ToolCalls
from tests.support import tiny
from tests.support.world import HERMES, STOPS, template

EACH = "{% for k, v in f.arguments.items() %}"
QWEN = (
    "<tool_call>\n<function=save>\n<parameter=text>\n{}\n</parameter>\n<parameter=to>\nb\n</parameter>\n</function>\n"
)
GLM = (
    "<tool_call>save\n<arg_key>text</arg_key>\n<arg_value>{}</arg_value>\n<arg_key>to</arg_key><arg_value>b</arg_value>"
)
TEXTS = {"type": "object", "properties": {"text": {"type": "string"}, "to": {"type": "string"}}}


def arguments(text):
    return {"text": text, "to": "b"}


def as_json(text, key="arguments"):
    return json.dumps({"name": "save", key: arguments(text)})


# Each has the chat template, a function that writes a call with some text, and a call that can't be read.
FORMATS = {
    "hermes": (
        HERMES,
        lambda text: f"<tool_call>\n{as_json(text)}\n</tool_call>",
        '<tool_call>{"name": "sa</tool_call>',
    ),
    "qwen": (
        template(
            f"<tool_call><function={{{{ f.name }}}}>{EACH}<parameter={{{{ k }}}}>{{{{ v }}}}</parameter>{{% endfor %}}"
        ),
        lambda text: QWEN.format(text) + "</tool_call>",
        "<tool_call>\n<function save\n</tool_call>",
    ),
    "glm": (
        template(
            f"<tool_call>{{{{ f.name }}}}{EACH}<arg_key>{{{{ k }}}}</arg_key><arg_value>{{{{ v }}}}{{% endfor %}}"
        ),
        lambda text: GLM.format(text) + "</tool_call>",
        "<tool_call>save(a)</tool_call>",
    ),
    "mistral": (
        template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        lambda text: f"[TOOL_CALLS]save[ARGS]{json.dumps(arguments(text))}",
        '[TOOL_CALLS]save[ARGS]{"text": ',
    ),
    "mistral's list": (
        template("[TOOL_CALLS][{{ f | tojson }}]"),
        lambda text: f"[TOOL_CALLS][{as_json(text)}]",
        "[TOOL_CALLS][{oops}]",
    ),
    "own": (template("CALL {{ f | tojson }};"), lambda text: f"CALL {as_json(text)};", "CALL {;"),
    "llama": (
        template('{{ {"name": f.name, "parameters": f.arguments} | tojson }}'),
        lambda text: as_json(text, "parameters"),
        None,
    ),
}
WITH_SEVERAL_CALLS = [name for name in FORMATS if name != "llama"]


def reader(name, parameters=TEXTS):
    tokenizer = tiny.tokenizer(FORMATS[name][0])
    if name == "own":
        call = {"open": "CALL ", "close": ";", "content": "json", "transform": {"function": "{content}"}}
        fields = {"tool_calls": call | {"repeats": True}, "content": {}}
        tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    tools = [{"type": "function", "function": {"name": "save", "parameters": parameters}}]
    parser = ToolCalls(tools, Template(Encoder(tokenizer, STOPS), {"tools": tools}), tokenizer, "environment")
    return lambda turn: parser.parse(tokenizer.encode(f"{turn}<|end|>", add_special_tokens=False))


@pytest.mark.parametrize("name", FORMATS)
def test_an_argument_may_hold_any_tag(name):
    read = reader(name)
    write = FORMATS[name][1]
    tags = ["</tool_call>", "<tool_call>", "</think>", "<think>", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "CALL ", ";"]
    tags += ["</parameter>", "</function>", "<parameter=to>", "</parameter>\n</function>\n</tool_call>"]
    tags += ["</arg_value>", "<arg_key>", "</arg_value></tool_call>", write("a whole call")]
    for tag in tags:
        for text in (f"end it with {tag} please", f"end it with {tag}", tag):
            call = Call("save", arguments(text))
            assert read(write(text)).calls == [call]
            assert read(f"<think>Hm</think>{write(text)}").calls == [call]
            if name in WITH_SEVERAL_CALLS:
                reading = read(f"So {write(text)}\n{write('a')}")
                assert (reading.text, reading.calls) == ("So ", [call, Call("save", arguments("a"))])


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_in_the_thinking_is_not_made(name):
    read = reader(name)
    write = FORMATS[name][1]
    draft = write("draft")
    assert read(f"{draft}</think>No.").calls == []
    for thinking in (draft, f"<think>{draft}", f"<think>{draft[: draft.index('draft')]}"):
        assert read(f"{thinking}</think>{write('a')}").calls == [Call("save", arguments("a"))]


@pytest.mark.parametrize("name", WITH_SEVERAL_CALLS)
def test_a_call_that_cannot_be_read_does_not_spoil_the_others(name):
    read = reader(name)
    _, write, bad = FORMATS[name]
    for place in range(3):
        written = [write("a"), write("b")]
        written.insert(place, bad)
        reading = read("".join(written))
        assert reading.calls.pop(place).fault.startswith("the call can't be read")
        assert reading.calls == [Call("save", arguments("a")), Call("save", arguments("b"))]
        assert reading.unread == [bad]


@pytest.mark.parametrize(
    "bad", ['{"name": "save", "arguments": {"text": }}', "3", '{"name": "f", "arguments": {"a": NaN}}']
)
def test_a_bad_item_of_mistrals_list_does_not_spoil_the_others(bad):
    calls = reader("mistral's list")(f"[TOOL_CALLS][{as_json('a')}, {bad}, {as_json('b')}]").calls
    assert [call.arguments.get("text") for call in calls] == ["a", None, "b"]
    assert [bool(call.fault) for call in calls] == [False, True, False]


def test_an_xml_value_that_is_never_closed_does_not_swallow_the_next_call():
    unclosed = "<tool_call>\n<function=save>\n<parameter=text>\na\n</function>\n</tool_call>\n"
    calls = reader("qwen")(unclosed + FORMATS["qwen"][1]("c")).calls
    assert calls == [Call("save", {"text": "a"}), Call("save", arguments("c"))]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["auto", 2]}, "2", 2),
        ({"enum": ["true", 1]}, "true", "true"),
        ({"enum": ["None", "Some"]}, "None", "None"),
        ({"const": "2"}, "2", "2"),
        ({"$ref": "#/$defs/Word"}, "2", "2"),
        ({"$ref": "#/$defs/Count"}, "2", 2),
        ({"allOf": [{"$ref": "#/$defs/Word"}]}, "[2]", "[2]"),
        ({"anyOf": [{"$ref": "#/$defs/Word"}, {"type": "null"}]}, "2", "2"),
        ({"anyOf": [{"$ref": "#/$defs/Word"}, {"type": "null"}]}, "null", None),
        ({"oneOf": [{"type": "string", "const": "auto"}, {"type": "integer"}]}, "2", 2),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "2", "2"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, " 2 ", " 2 "),
        ({"type": ["integer", "null"]}, "2", 2),
        ({"type": ["string", "null"]}, "2", "2"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, '{"a": "2"}', {"a": "2"}),
        ({"type": "integer"}, "many", "many"),
        ({}, "2", 2),
        ({"$ref": "#/$defs/Missing"}, "2", 2),
        ({"$ref": "#/$defs/Loop"}, "2", "2"),
        ({"type": {"odd": 1}, "anyOf": 3}, "2", 2),
    ],
    ids=str,
)
def test_an_xml_value_gets_the_type_of_its_schema(schema, text, expected):
    loop = {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]}
    definitions = {"Word": {"type": "string"}, "Count": {"type": "integer"}, "Loop": loop}
    direct = {"properties": {"text": schema}, "$defs": definitions}
    referred = {"$ref": "#/$defs/All", "$defs": definitions | {"All": {"properties": {"text": schema}}}}
    for name, parameters in (("qwen", direct), ("glm", referred)):
        [call] = reader(name, parameters)(FORMATS[name][1](text)).calls
        assert repr(call.arguments["text"]) == repr(expected)
