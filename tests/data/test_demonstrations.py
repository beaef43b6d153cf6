"""What a warm start learns from files with weights, loss flags and older kinds of tool call."""

import json

import pytest

from grpo import InputError
from grpo.config import DataConfig
from grpo.data.chats import read_chat
from grpo.data.rendering import Encoder
from grpo.orchestrator.inputs import read_inputs
from tests.learner.test_supervised_and_distilled import STOPS, marked, samples_of
from tests.support import tiny
from tests.support.world import hermes

CLOCK = {"name": "clock", "parameters": {"type": "object"}}
OSLO = {"name": "clock", "arguments": {"city": "Oslo"}}
ROME = {"name": "clock", "arguments": {"city": "Rome"}}
TO_OSLO = hermes("clock", city="Oslo").replace("\n", "")
TO_ROME = hermes("clock", city="Rome").replace("\n", "")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"weight": 0.0},
        {"weight": "0"},
        {"train": False},
        {"training": False},
        {"loss": False},
        {"loss_mask": 0},
        {"step_loss_mask": 0},
        {"trainable": False},
        {"masked": True},
    ],
)
def test_a_message_that_is_marked_so_is_context_and_is_not_learned(tmp_path, flag):
    chat = [
        user("Q"),
        assistant("bad", **flag),
        user("R"),
        assistant("good", weight=1),
        user("S"),
        assistant("x", **flag),
    ]
    assert marked(samples_of(tmp_path, {"messages": chat}, system_prompt="P")) == [
        "<s>system: P$user: Q$> bad$user: R$> [good$]"
    ]


@pytest.mark.parametrize("flag", [{"weight": None}, {"weight": 1.0}, {"train": True}, {"masked": False}])
def test_a_message_with_its_full_weight_is_learned(tmp_path, flag):
    row = {"messages": [user("Q") | {"weight": 0}, assistant("A", **flag)]}
    assert marked(samples_of(tmp_path, row)) == ["<s>user: Q$> [A$]"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": [user("Q"), assistant("A"), user("R")], "completion": [assistant("B")]},
            "<s>user: Q$> A$user: R$> [B$]",
        ),
        ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, "<s>user: Q$> [A$]user: R$> [B$]"),
        ({"prompt": "Q", "completion": "no", "label": 0}, "<s>user: Q$> [no$]"),
    ],
)
def test_earlier_turns_are_learned_as_their_layout_has_it(tmp_path, row, expected):
    assert marked(samples_of(tmp_path, row)) == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "line 1: has a message whose `weight` is 0.5"),
        ({"messages": [user("Q"), assistant("A", mask=True)]}, "line 1: has `mask` in a message"),
        ({"messages": [user("Q"), assistant("A", train_detail=[{"train": False}])]}, "line 1: has `train_detail`"),
        ({"messages": [user("Q"), assistant([{"text": "A", "train": False}])]}, "line 1: marks a part"),
        ({"messages": [user("Q"), assistant("A", weight=0)]}, "marks every reply as not to be learned"),
        ({"prompt": "Q", "completion": "A", "label": False}, "marks every reply"),
        ({"messages": [user("Q"), assistant("A")], "kto_tag": False}, "marks every reply"),
        ({"conversations": sharegpt(("human", "Q"), ("function_call", "clock()"))}, r"line 1: .* is clock\(\)"),
        ({"conversations": sharegpt(("human", "Q"), ("function_call", '{"a": 1}'))}, "line 1: .* has the call"),
    ],
)
def test_what_can_not_be_learned_as_it_is_marked_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        samples_of(tmp_path, row)


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": sharegpt(
                ("human", "Q"), ("function_call", json.dumps(OSLO)), ("observation", "noon"), ("gpt", "A")
            ),
            "tools": json.dumps([CLOCK]),
        },
        {
            "messages": [
                user("Q"),
                assistant(None, function_call={"name": "clock", "arguments": '{"city": "Oslo"}'}),
                {"role": "function", "name": "clock", "content": "noon"},
                assistant("A"),
            ],
            "functions": [CLOCK],
        },
        {
            "messages": [
                user("Q"),
                {"role": "tool_call", "content": json.dumps(OSLO)},
                {"role": "tool_response", "content": "noon"},
                assistant("A"),
            ],
            "tools": [CLOCK],
        },
        {
            "messages": [
                user("Q"),
                assistant("", tool_calls=json.dumps([OSLO])),
                {"role": "ipython", "content": "noon"},
                assistant("A"),
            ],
            "tools": [CLOCK],
        },
    ],
)
def test_a_call_is_learned_in_the_templates_form_however_it_is_stored(tmp_path, row):
    expected = [f"<s>clock;user: Q$> [{TO_OSLO}$]tool: noon$> [A$]"]
    assert marked(samples_of(tmp_path, row)) == expected
    other_tools = {"tools": [{"type": "function", "function": {"name": "other"}}]}
    assert marked(samples_of(tmp_path, row, chat_template_args=other_tools)) == expected


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([("function_call", json.dumps([OSLO, ROME]))], TO_OSLO + TO_ROME),
        ([("function_call", OSLO), ("function_call", ROME)], TO_OSLO + TO_ROME),
        ([("gpt", "Wait."), ("function_call", json.dumps(OSLO))], "Wait." + TO_OSLO),
        ([("function_call", f"<think>T</think>\n{json.dumps(OSLO)}")], "<think>T</think>" + TO_OSLO),
        ([("function_call", f"So. <tool_call>{json.dumps(OSLO)}</tool_call>")], "So." + TO_OSLO),
        ([("function_call", '{"name": "clock", "arguments": {"city": null}}')], TO_OSLO.replace('"Oslo"', "null")),
    ],
)
def test_calls_and_the_words_before_them_are_one_turn(tmp_path, turns, expected):
    row = {"conversations": sharegpt(("human", "Q"), *turns)}
    assert marked(samples_of(tmp_path, row)) == [f"<s>user: Q$> [{expected}$]"]


def test_each_reply_of_a_tool_names_its_call():
    turns = ("human", "Q"), ("function_call", [OSLO, ROME]), ("observation", "1"), ("observation", "2")
    (_, calls, *replies), _ = read_chat(sharegpt(*turns), "conversations")
    ids = [call["id"] for call in calls["tool_calls"]]
    assert [reply["tool_call_id"] for reply in replies] == ids
    assert len(set(ids)) == 2


def test_a_final_call_keeps_its_text_as_a_rows_gold_value():
    _, replies = read_chat(sharegpt(("human", "Q"), ("function_call", json.dumps(OSLO))), "conversations")
    assert replies == [assistant(json.dumps(OSLO))]


def test_a_call_is_refused_without_a_chat_template(tmp_path):
    with pytest.raises(InputError, match="only a chat template can write"):
        samples_of(tmp_path, {"conversations": sharegpt(("human", "Q"), ("function_call", OSLO))}, None)


def test_a_demonstration_of_an_evaluated_prompt_is_left_out(project):
    def demonstrations(*prompts):
        system = {"role": "system", "content": "Be brief."}
        rows = [{"messages": [system, user(prompt), assistant("ok")]} for prompt in prompts]
        (project.folder / "demos.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config = project.config({"data.eval": "test.jsonl", "warm_start.data": "demos.jsonl"})
        return read_inputs(config).demonstrations

    (project.folder / "test.jsonl").write_text('{"prompt": "Held out."}')
    rows = demonstrations("Held  out. ", "Another.")
    encoder = Encoder(tiny.tokenizer(), STOPS)
    assert [len(rows.samples(row, encoder, DataConfig())) for row in (0, 1)] == [0, 1]
    assert demonstrations("Held out.").samples(0, encoder, DataConfig())  # as for training rows, that is taken as meant
