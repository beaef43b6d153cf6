"""Rewards in their real worker processes."""

import asyncio
import contextlib
import textwrap

import psutil
import pytest

from grpo import InputError, RunError
from grpo.rollout.scorer import Scorer
from grpo.types import Completion, Episode, Group, Prompt, PromptRef
from tests.support.parts import executor_of, task_settings
from tests.support.project import reward, unless_gone, wait_until


@pytest.fixture
async def scorer(supervisor, tmp_path, paths):
    async with contextlib.AsyncExitStack() as stack:

        async def start(*settings, code="", columns=("answer",)):
            (tmp_path / "math.py").write_text(textwrap.dedent(code))
            configs = [
                {"workers": 1, **s, "use": s["use"].replace("FILE", str(tmp_path / "math.py"))} for s in settings
            ]
            task = task_settings(rewards=configs, teacher={"name": "any"})  # with a teacher, every weight may be 0
            return Scorer(task, await executor_of(task, list(columns), supervisor, stack, paths), supervisor, 9)

        yield start


async def episodes_of(scorer, *texts, content="Q", seed=0, **columns):
    episodes = [Episode([Completion([], [len(text)], [0.0], "stop", 5)], text) for text in texts]
    await scorer.score(Group(0, PromptRef(1, 0), Prompt(content, [], {"answer": 7, **columns}), 5, episodes), seed)
    return episodes


async def scored(scorer, *texts, **changes):
    return [episode.reward for episode in await episodes_of(scorer, *texts, **changes)]


async def test_weights_and_none(scorer):
    code = """
        import numpy
        def first(completions, **_): return [{"a": 1, "b": None, "c": None}[text] for text in completions]
        def second(completions, scale): return numpy.array([scale, 4, numpy.nan], dtype="float32")
    """
    rewards = {"use": "FILE:first"}, {"use": "FILE:second", "weight": 0.5, "args": {"scale": 3}}
    assert await scored(await scorer(*rewards, code=code), "a", "b", "c") == [2.5, 2.0, None]


async def test_the_calling_convention_is_trls(scorer):
    code = """
        import signal
        def check(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # only a main thread may
            print("stray output")
            chat = prompts[0] != "Q"
            assert completions == [[{"role": "assistant", "content": t}] if chat else t for t in ("a", "bb")]
            assert (completion_ids, columns, len(prompts)) == ([[1], [2]], {"answer": [7, 7]}, 2)
            assert (trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch) == (5, 9, 1)
            log_extra("note", [{"a": 1}, Mine()])
            log_metric("chat", chat)
            return [chat, 2]
        class Mine:
            def __str__(self): return "mine"
    """
    checking = await scorer({"use": "FILE:check"}, code=code)
    assert await scored(checking, "a", "bb") == [0, 2]
    assert await scored(checking, "a", "bb", content=[{"role": "user", "content": "Q"}]) == [1, 2]
    assert checking.pop_metrics()["logged"] == {"chat": 0.5}
    assert [e.extra for e in await episodes_of(checking, "a", "bb")] == [{"note": {"a": 1}}, {"note": "mine"}]


async def test_verls_compute_score(scorer):
    code = """
        def full(data_source, solution_str, ground_truth, extra_info=None, bonus=0, **kwargs):
            assert (data_source, extra_info.pop("split"), kwargs) == ("gsm8k", "train", {})
            right = solution_str == str(ground_truth)
            return {"score": right + bonus, "acc": right, "pred": solution_str}
        async def short(solution_str, ground_truth, method="strict"): return 10 * len(solution_str)
    """
    columns = {"data_source": "gsm8k", "extra_info": {"split": "train"}}
    rewards = {"use": "FILE:full", "args": {"bonus": 2}}, {"use": "FILE:short"}
    both = await scorer(*rewards, code=code, columns=["answer", *columns])
    right, wrong = await episodes_of(both, "7", "88", content=[{"role": "user", "content": "Q"}], **columns)
    assert (right.reward, wrong.reward, wrong.extra) == (13, 22, {"acc": False, "pred": "88"})
    assert both.pop_metrics()["logged"] == {"acc": 0.5}


async def test_built_in_and_module_rewards(scorer):
    both = await scorer({"use": "math_answer"}, {"use": "grpo.rewards:exact_match"})
    assert await scored(both, "7", "\\boxed{7.0}", "8") == [2, 1, 0]


async def test_a_reward_that_uses_random_repeats_with_its_seed(scorer):
    noisy = await scorer({"use": "FILE:f"}, code="import random\ndef f(completions): return [random.random()]")
    assert await scored(noisy, "a") == await scored(noisy, "a") != await scored(noisy, "a", seed=1)


async def test_async_rewards_run_side_by_side_in_one_worker(scorer, tmp_path):
    folder = tmp_path / "meeting"
    folder.mkdir()
    meeting = await scorer(reward("meeting", args={"folder": str(folder), "party": 20}))
    assert await asyncio.gather(*(scored(meeting, "a") for _ in range(20))) == [[1]] * 20


TOUCHY = """
    import asyncio, os, subprocess, time
    def touchy(completions):
        if "hang" in completions:
            subprocess.Popen(["sleep", "601"], start_new_session=True)
            5**5**5**5
        if "exit" in completions: os._exit(1)
        if "raise" in completions: raise ValueError
        return [1] * len(completions)
    async def touchy_async(completions):
        await asyncio.sleep(600 if "sleep" in completions else 0.2 * ("ok" in completions))
        return touchy(completions)
    def other(completions): return [10] * len(completions)
"""


@pytest.mark.parametrize("text", ["hang", "exit", "raise"])
@pytest.mark.parametrize(("per", "expected"), [("group", [None, None]), ("episode", [11, None])])
async def test_a_failed_call_costs_its_episodes_and_the_worker_is_replaced(scorer, text, per, expected):
    touchy = await scorer({"use": "FILE:touchy", "per": per, "timeout": 1.5}, {"use": "FILE:other"}, code=TOUCHY)
    assert await scored(touchy, "ok", text) == expected
    assert await scored(touchy, "ok") == [11]
    assert touchy.pop_metrics() == {"reward_failures": 1, "reward_timeouts": int(text == "hang")}
    wait_until(lambda: not any(unless_gone(p.name) == "sleep" for p in psutil.Process().children(recursive=True)), 10)


@pytest.mark.parametrize(
    ("function", "text"), [("touchy", "hang"), ("touchy_async", "sleep"), ("touchy_async", "hang")]
)
async def test_on_timeout_gives_a_score(scorer, function, text):
    touchy = await scorer({"use": f"FILE:{function}", "timeout": 1.5, "on_timeout": -1}, code=TOUCHY)
    [slow] = await episodes_of(touchy, text)
    assert (slow.reward, slow.fate) == (-1, None)
    assert f"{function} timed out after 1.5 s" in slow.error
    [quick] = await episodes_of(touchy, "ok")
    assert (quick.reward, quick.error) == (1, "")
    assert touchy.pop_metrics() == {"reward_failures": 0, "reward_timeouts": 1}


async def test_a_bystander_of_a_blocked_async_worker_is_tried_again(scorer):
    touchy = await scorer({"use": "FILE:touchy_async", "timeout": 2}, code=TOUCHY)
    culprit = asyncio.ensure_future(scored(touchy, "hang"))
    await asyncio.sleep(1.5)
    assert await asyncio.gather(culprit, scored(touchy, "ok")) == [[None], [1]]


async def test_quick_failures_do_not_pass_for_the_first_calls(scorer):
    touchy = await scorer({"use": "FILE:touchy_async", "per": "episode"}, code=TOUCHY)
    results = await asyncio.gather(*(scored(touchy, *[text] * 4) for text in ["ok"] + ["raise"] * 5))
    assert results == [[1] * 4] + [[None] * 4] * 5


async def test_the_error_budget(scorer):
    touchy = await scorer({"use": "FILE:touchy", "max_failure_share": 0.02}, code=TOUCHY)
    for text in ["raise"] * 2 + ["ok"] * 100 + ["raise"] * 2:
        await scored(touchy, text)
    with pytest.raises(RunError, match="failed on 3 of its last 100 groups"):
        await scored(touchy, "raise")


@pytest.mark.parametrize("result", ["1.0", "None", "[float('inf')]", "[[1]]", "{'score': 1}"])
async def test_a_result_of_the_wrong_kind_names_the_reward(scorer, result):
    wrong = await scorer({"use": "FILE:f", "name": "mine"}, code=f"def f(completions): return {result}")
    with pytest.raises(RunError, match="The reward mine returned"):
        await scored(wrong, "a")


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"use": "maths_answer"}, "", "Did you mean math_answer?"),
        ({"use": "exact_match", "args": {"ignorecase": True}}, "", "Did you mean ignore_case?"),
        ({"use": "length_penalty"}, "", "it needs `max_tokens`. Give it in `args`."),
        ({"use": "matches_format", "args": {"pattern": "("}}, "", "matches_format: `pattern` is no regular expression"),
        ({"use": "llm_judge", "args": {"url": "http://127.0.0.1:1", "model": "m", "api_key_env": "?"}}, "", "Export"),
        ({"use": "python_tests"}, "", "no column `tests`"),
        ({"use": "no_such_module:f"}, "", "No module named 'no_such_module'"),
        ({"use": "FILE:f"}, "def f(:", "SyntaxError.*line 1"),
        ({"use": "FILE:f"}, "\nimport gone", r"math.py, line 2.*Install it"),
        ({"use": "FILE:f"}, "import os; os._exit(4)", "exited with code 4 while importing"),
        ({"use": "FILE:f"}, "def f(completions, solution): ...", "it needs `solution`, but gets only"),
    ],
)
async def test_a_reward_that_cannot_work_is_refused_at_the_start(scorer, settings, code, message):
    with pytest.raises(InputError, match=message):
        await scorer(settings, code=code)


@pytest.mark.parametrize(
    ("expression", "is_refused", "as_text"),
    [
        ("'yes' in c", True, [1, 0]),
        ("c == 'yes'", True, [1, 0]),
        ("c != 'yes'", True, [0, 1]),
        ("c.count('y')", True, [1, 0]),
        ("len(c)", True, [3, 2]),
        ("c in ('yes', 'y')", True, [1, 0]),
        ("'yes' in c[0]['content']", False, None),
        ("len(c) and len(c[-1]['content'])", False, None),
        ("sum(len(m['content']) for m in c)", False, None),
        ("isinstance(c, list) and 'yes' in str(c)", False, None),
    ],
)
async def test_a_reward_that_takes_messages_for_text(scorer, expression, is_refused, as_text):
    code = f"def f(completions): return [{expression} for c in completions]"
    chat = [{"role": "user", "content": "Q"}]
    if as_text:
        assert (
            await scored(await scorer({"use": "FILE:f", "as_text": True}, code=code), "yes", "no", content=chat)
            == as_text
        )
    with pytest.raises(InputError, match="set `as_text: true`") if is_refused else contextlib.nullcontext():
        await scored(await scorer({"use": "FILE:f"}, code=code), "yes", "no", content=chat)


@pytest.mark.parametrize("expression", ["c.strip() == 'a'", "bool(__import__('re').search('a', c))"])
async def test_a_reward_that_raises_on_messages_is_told_the_cure(scorer, caplog, expression):
    failing = await scorer({"use": "FILE:f"}, code=f"def f(completions): return [{expression} for c in completions]")
    assert await scored(failing, "a", content=[{"role": "user", "content": "Q"}]) == [None]
    assert "as_text: true" in caplog.text
