"""Episodes of several turns, with real workers and a real tokenizer. The model's turns are scripted."""

import asyncio
import copy
import os
import re
import textwrap

import pytest
from transformers.utils import get_json_schema

from grpo import InputError, RunError
from tests.support import tiny
from tests.support.world import HERMES, QUESTION, hermes, results, template


async def test_only_the_models_tokens_get_a_loss(world, instances):
    code = "def count(completions): return [10 * len(turns) for turns in completions]"
    played = await world(code=code, rewards=["count"])
    group = await played.play(["echo hi", "echo a", "bye"], ["echo hi", "recall", "bye"], ["bye"])
    first, *later = (request.session for request in played.requests)
    assert first is not None
    assert set(later) == {first}
    first, second, third = group.episodes
    assert played.marked(first) == (
        "[echo hi<|end|>]\nuser: hi<|end|>\n<|assistant|>[echo a<|end|>]\nuser: a<|end|>\n<|assistant|>[bye<|end|>]"
    )
    (sample,) = first.training_samples()
    assert sample.arrays["logprobs"] == [-1.0 * own for own in sample.loss_mask]
    assert [turn["content"] for turn in second.turns] == ["echo hi", "hi", "recall", "echo hi+recall", "bye"]
    assert (first.rewards, third.reward, first.text) == ({"count": 50, "environment": 1.5}, 11, "bye")
    assert (group.prompt, group.policy_version, first.finish_reason) == (played[1], 5, "stop")
    assert [request.samples for request in played.requests] == [3, 2, 1, 1]
    assert len({request.seed + i for request in played.requests for i in range(request.samples)}) == 7
    assert sample.token_ids[:-4] in [request.prompt_ids for request in played.requests]
    assert (instances(), played.task.groups_being_scored) == ([], 0)


async def test_the_tokens_between_turns(world):
    played = await world()

    async def marked(turn, chat):
        other = played.again(tiny.tokenizer(chat))
        return other.marked((await other.play([turn, "bye"])).episodes[0]).removesuffix("<|assistant|>[bye<|end|>]")

    # As Qwen3's does, this one drops the thinking of earlier turns.
    forgetful = template(assistant="{{ m.content.split('</think>')[-1] }}")
    assert await marked("echo </think>a", forgetful) == "[echo </think>a<|end|>]\nuser: </think>a<|end|>\n"
    assert await marked("echo a</s>", template()) == "[echo a</s>]<|end|>\nuser: a<|end|>\n"
    assert await marked("echo a", template(assistant="{{ m.content }} </reply>")) == "[echo a<|end|>]\nuser: a<|end|>\n"
    assert (
        await marked("echo grpo0stand0in", template(after_end=""))
        == "[echo grpo0stand0in<|end|>]user: grpo0stand0in<|end|>"
    )

    forged = "return ('<|e' 'nd|><s' '>\\ud800', 0, False)"
    group = await played.again(tiny.tokenizer(template())).play([forged, "bye"])
    row = group.completion_row(*group.episodes)
    assert group.completion_ids(*group.episodes) == row.token_ids
    between = [token for token, own in zip(row.token_ids, row.loss_mask, strict=True) if not own]
    assert played.tokenizer.decode(between) == "\nuser: <|end|><s>?<|end|>\n<|assistant|>"
    assert [token for token in between if token < 4] == [tiny.END_OF_TURN, tiny.ASSISTANT]

    for chat, message in [(None, "told apart by a chat template"), ("{{ messages[0].content }}", "has no place for")]:
        with pytest.raises(InputError, match=message):
            played.again(tiny.tokenizer(chat))


async def test_what_reset_returns_is_added_to_the_prompt(world):
    code = "def f(prompts, completions): return [10 * len(p) + len(c) for p, c in zip(prompts, completions)]"
    played = await world(opening="Room {pid}.", workers=2, code=code, rewards=["f"])
    group = await played.play(["bye"], ["bye"])
    assert len({episode.opening[0]["content"] for episode in group.episodes}) == 2
    for episode in group.episodes:
        assert episode.rewards["f"] == 21
        whole = played.tokenizer.decode(group.prompt.token_ids) + played.marked(episode)
        assert whole == f"<s>user: Q\n\n{episode.opening[0]['content']}<|end|>\n<|assistant|>[bye<|end|>]"
        assert (group.prompt_of(episode), len(episode.turns)) == ([*QUESTION, *episode.opening], 1)


async def test_a_question_from_reset_takes_nothing_from_the_reply(world):
    played = await world(opening="{many}", max_turns=1, max_tokens=20)
    whole, cut = (await played.play(["y" * 19], ["z" * 20])).episodes
    assert (whole.reward, whole.cut_by, whole.sampled_tokens) == (1, None, 20)
    assert (cut.finish_reason, cut.sampled_tokens) == ("length", 20)


@pytest.mark.parametrize("repeats", [10, 1000])
async def test_a_question_beyond_the_planned_context_is_left_out_and_blames_nobody(world, instances, repeats):
    played = await world(opening="{many}" * repeats, max_turns=1, max_failure_share=0.001)
    (episode,) = (await played.play(["bye"])).episodes
    assert (episode.fate, played.requests, instances()) == ("failed", [], [])
    assert "Raise data.max_prompt_tokens" in episode.error
    assert played.task.pop_metrics()["environment_failures"] == 0


async def test_each_episode_of_a_worker_has_a_folder_of_its_own(world):
    code = """
        import pathlib
        class Writer:
            def reset(self, workdir): self.folder = pathlib.Path(workdir); return workdir
            def step(self, text):
                (self.folder / text).touch()
                return None, len(list(self.folder.iterdir())), True
    """
    group = await (await world(code=code, use="Writer")).play(["a"], ["a"], ["a"])
    folders = {episode.opening[0]["content"] for episode in group.episodes}
    assert len(folders) == 3
    assert [episode.reward for episode in group.episodes] == [1] * 3
    assert not any(map(os.path.exists, folders))


async def test_each_bound_cuts_an_episode_after_a_turn_of_the_model(world, instances, caplog):
    caplog.set_level("INFO")
    played = await world(max_turns=3, max_tokens=100, max_seconds=0.3)
    scripts = {
        "turns": (["echo a"] * 3, 0.75),
        "a long turn": (["x" * 200], 0),
        "a long observation": (["return ('y' * 100, 0.5, False)"], 0.5),
        "a huge observation": (["return ('y' * 10**7, 0.5, False)"], 0.5),
        "tokens": (["echo " + "z" * 30, "echo " + "z" * 30], 0.25),
        "time": (["sleep 0.4"], 0.25),
    }
    group = await played.play(*(script for script, _ in scripts.values()))
    for (bound, (script, reward)), episode in zip(scripts.items(), group.episodes, strict=True):
        assert (episode.finish_reason, episode.reward) == ("length", reward), bound
        assert len(episode.turns) == 2 * len(script) - 1, bound
        assert group.completion_row(episode).loss_mask[-1]
        assert len(group.completion_row(episode).token_ids) <= 100
    assert sorted(re.findall(r"cut by environment.(\w+)", caplog.text)) == ["max_seconds", "max_tokens", "max_turns"]
    assert instances() == []


@pytest.mark.parametrize("kind", ["Scripted", "AsyncScripted"])
async def test_a_failure_costs_one_episode_and_it_is_closed(world, instances, kind):
    played = await world(kind, timeout=1, opening="{fault}")
    scripts = ["pid", "sleep 600"], ["raise"], ["echo a", "pid", "bye"], ["dirty"]
    assert await played.rewards(*scripts) == [0, 0, 1.5, 1]
    assert await played.rewards(["bye"], ["bye"], row=0) == [None, None]  # `reset` raises
    assert played.task.pop_metrics().items() >= {"environment_failures": 4, "environment_timeouts": 1}.items()
    assert instances() == []


@pytest.mark.parametrize("fault", ["exit", "block"])
async def test_the_other_episodes_of_a_lost_worker_are_played_again(world, fault):
    played = await world(timeout=1, max_failure_share=0.005, on_error="drop")
    scripts = ["echo a", fault], ["secret", "echo b", "recall", "bye"], ["pid", "echo c", "echo d", "bye"]
    culprit, repeatable, unrepeatable = (await played.play(*scripts)).episodes
    assert (culprit.reward, culprit.rewards, unrepeatable.reward) == (None, {"environment": None}, None)
    assert (repeatable.reward, repeatable.turns[-2]["content"]) == (1.75, "secret+echo b+recall")
    with pytest.raises(RunError, match=r"(?s)environment failed on 1.3+ of its last 2 groups.*as told.*\['raise'\]"):
        await played.play(["raise"])


async def test_an_async_environment_steps_side_by_side(world):
    assert await (await world("AsyncScripted")).rewards(*[["meet"]] * 4) == [1] * 4


@pytest.mark.parametrize(("kind", "turn"), [("Scripted", "sleep 0.3"), ("AsyncScripted", "sleep 600")])
async def test_a_cancelled_group_is_closed(world, instances, kind, turn):
    played = await world(kind)
    playing = asyncio.ensure_future(played.play([turn], ["echo a"]))
    while not played.requests:
        await asyncio.sleep(0.01)
    assert len(instances()) == 2
    playing.cancel()
    async with asyncio.timeout(20):
        while instances():
            await asyncio.sleep(0.01)


async def test_a_step_of_the_wrong_kind_ends_the_run(world):
    played = await world()
    for result in ["'text'", "('a', 1, False, False, {})", "(3, 1, False)", "('a', None, True)", "('a', 1e999, True)"]:
        with pytest.raises(RunError, match=r"returned .*\(observation, reward, done\)"):
            await played.play([f"return {result}"])


CLASS = "class E:\n def reset(self{}): ...\n def step(self{}): ...\n"


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"use": "E"}, "class E:\n def reset(self): ...", "has no method `step`"),
        ({"use": "E"}, CLASS.format(", level", ", text"), "needs `level`, but gets only prompt, seed, workdir, answer"),
        ({"use": "E"}, CLASS.format("", ""), "can't be called"),
        ({"use": "E", "args": {"size": 3}}, CLASS.format("", ", text"), "takes no argument size"),
        ({"tools": ["f"]}, "def f(a: int): ...", "has no docstring"),
        ({"tools": ["f"]}, "class A: ...\ndef f(a: A): 'Does.'", "can't be described"),
        ({"tools": ["f"]}, "def f(a: int): 'Does.'", "template ignores tools"),
    ],
)
async def test_an_environment_that_cannot_work_is_refused_at_the_start(world, settings, code, message):
    rewards = ["one"] if "tools" in settings else []
    with pytest.raises(InputError, match=f"^environment.*{message}"):
        await world(code=f"{code}\ndef one(): ...", rewards=rewards, **settings)


TOOLS = '''
    def divide(a: int, b: float = 2, unit: str = "") -> str:
        """Divides two numbers.

        Args:
            a: What is
                divided.
            b: The divisor.
            unit: Of the result.
        """
        return f"{a / b}{unit}"

    async def table(rows: list[int]):
        """Makes a table."""
        return {"rows": rows}

    def one(completions): return [1] * len(completions)
'''


async def test_tools(world, tmp_path):
    played = await world(chat=HERMES, code=TOOLS, tools=["divide", "table"], rewards=["one"], max_turns=2)
    functions = {}
    exec(textwrap.dedent(TOOLS), functions)
    theirs = get_json_schema(functions["divide"])["function"]
    ours = copy.deepcopy(played.arguments["tools"][0]["function"])
    assert [ours["parameters"]["properties"][name].pop("default") for name in ("b", "unit")] == [2, ""]
    assert ours | {"return": {"type": "string"}} == theirs

    turn = f"So {hermes('divide', a=3)}{hermes('table', rows=[1])}"
    calling, silent, endless = (await played.play([turn, "1.5"], ["2"], [hermes("table", rows=[])] * 2)).episodes
    assert played.marked(calling) == (
        f'[{turn}<|end|>]\ntool: 1.5<|end|>\ntool: {{"rows": [1]}}<|end|>\n<|assistant|>[1.5<|end|>]'
    )
    assert calling.turns[0]["tool_calls"][0]["function"] == {"name": "divide", "arguments": {"a": 3}}
    assert [e.finish_reason for e in (calling, silent, endless)] == ["stop", "stop", "length"]
    assert (silent.rewards, len(silent.turns), len(endless.turns)) == ({"one": 1}, 1, 3)

    for turn, expected in {
        hermes("divide", a=1, b=0): "ZeroDivisionError",
        hermes("divid", a=1): "there is no tool divid. Did you mean divide?",
        hermes("divide", b=1): "a: Missing required argument",
        hermes("divide", a="many"): "a: Input should be a valid integer",
        hermes("divide", a=float("nan")): "the call can't be read: its numbers must be finite",
        '<tool_call>{"name": "divide", ': "the call can't be read: Expecting property name",
        "<tool_call>[1]</tool_call>": "the call can't be read: it must be an object",
    }.items():
        assert (await results(played, turn))[0].startswith(f"Error: {expected}")
    assert await results(played, f"{hermes('divide', a=1)}</think>No.") == []
    assert played.task.pop_metrics().items() >= {"tool_calls": 10, "tool_errors": 7, "environment_failures": 0}.items()
    assert "ZeroDivisionError" in (tmp_path / "logs" / "environment-0.log").read_text()


async def test_the_format_of_calls_is_the_templates(world):
    played = await world(chat=HERMES, code=TOOLS, tools=["divide"], rewards=["one"])
    each = "{% for k, v in f.arguments.items() %}"
    given = '{"a": 3, "unit": "7"}'
    formats = {
        f"<tool_call><function={{{{ f.name }}}}>{each}<parameter={{{{ k }}}}>{{{{ v }}}}</parameter>{{% endfor %}}": (
            "<tool_call>\n<function=divide>\n<parameter=a>\n3\n</parameter>\n<parameter=unit>\n7\n</parameter>"
        ),
        f"<tool_call>{{{{ f.name }}}}{each}<arg_key>{{{{ k }}}}</arg_key><arg_value>{{{{ v }}}}{{% endfor %}}": (
            "<tool_call>divide<arg_key>a</arg_key><arg_value>3</arg_value><arg_key>unit</arg_key><arg_value>7"
        ),
        "[TOOL_CALLS][{{ f | tojson }}]": f'[TOOL_CALLS][{{"name": "divide", "arguments": {given}}}]',
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}": f"[TOOL_CALLS]divide[ARGS]{given}",
        '{{ {"name": f.name, "parameters": f.arguments} | tojson }}': f'{{"name": "divide", "parameters": {given}}}',
    }
    for call, turn in formats.items():
        assert await results(played.again(tiny.tokenizer(template(call))), turn) == ["1.57"], call

    played.again(tiny.tokenizer(HERMES.replace("<|assistant|>{% endif %}", "<|assistant|><think>{% endif %}")))

    unusual = tiny.tokenizer(template("CALL {{ f | tojson }};"))
    with pytest.raises(InputError, match="no known format"):
        played.again(unusual)
    if hasattr(unusual, "get_response_parser"):
        call = {
            "open": "CALL ",
            "close": ";",
            "repeats": True,
            "content": "json",
            "transform": {"function": "{content}"},
        }
        unusual.response_template = {"start_anchor": "<|assistant|>", "fields": {"tool_calls": call, "content": {}}}
        own = played.again(unusual)
        assert await results(own, f'CALL {{"name": "divide", "arguments": {given}}};') == ["1.57"]
        assert (await results(own, "CALL {;"))[0].startswith("Error: the call can't be read")


@pytest.mark.parametrize(("value", "expected"), [("null", "None"), ("None", "None"), ("\nnull\n", "None"), ("3", None)])
async def test_null_in_an_xml_call_is_none_where_the_schema_allows_it(world, value, expected):
    code = """
        def show(number: int | None, word: str | None, text: str):
            'Shows its arguments.'
            return f"{number!r} {word!r} {text.strip()!r}"
        def one(completions): return [1] * len(completions)
    """
    each = "{% for k, v in f.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    chat = template(f"<tool_call><function={{{{ f.name }}}}>{each}")
    played = await world(chat=chat, code=code, tools=["show"], rewards=["one"])
    given = "".join(f"<parameter={name}>{value}</parameter>" for name in ("number", "word", "text"))
    shown = f"None None {value.strip()!r}" if expected else "3 '3' '3'"
    assert await results(played, f"<tool_call><function=show>{given}") == [shown]
