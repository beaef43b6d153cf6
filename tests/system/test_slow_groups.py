"""Long tails: groups that are late, groups that never end, and the bound on those in flight."""

from collections import Counter

import pytest

import grpo
from tests.support.project import ENDLESS, reward
from tests.support.scripted_server import COMPLETE, Fault, ScriptedServer

KEEP = {"rollout.on_stale": "keep", "rollout.max_staleness": 1}


def test_a_late_group_is_trained_when_it_arrives(project):
    fifth_step = project.run_dir / "episodes" / "step-000005.jsonl"
    (project.folder / "late.py").write_text(
        "import asyncio, pathlib\n"
        "async def f(completion_ids, answer):\n"
        f"    while answer[0] == 0 and not pathlib.Path({str(fifth_step)!r}).exists():\n"
        "        await asyncio.sleep(0.01)\n"
        "    return [sum(ids) / 1e3 for ids in completion_ids]"
    )
    project.train(KEEP | {"rewards": ["late.py:f"], "data.shuffle": False, "learner.steps": 12})
    assert Counter(episode["prompt_id"] for episode in project.episodes) == dict.fromkeys(range(24), 4)
    assert {episode["fate"] for episode in project.episodes} == {"trained"}
    assert max(project.staleness()) == max(line["staleness_max"] for line in project.metrics) >= 5


def test_the_next_backward_pass_runs_beside_an_evaluation(project):
    """The evaluation of step 1 ends only once step 2 has computed its loss."""
    (project.folder / "both.py").write_text(
        "import itertools, pathlib, time\n"
        "calls, mark = itertools.count(), pathlib.Path(__file__).with_name('computed')\n"
        "def loss(tokens):\n"
        "    if next(calls) == 2:\n"  # the first call is a trial
        "        mark.touch()\n"
        "    time.sleep(0.5)\n"  # meanwhile the next batch is scored
        "    return -tokens.advantages * tokens.logprobs\n"
        "def reward(completion_ids, trainer_state):\n"
        "    while (trainer_state.global_step, trainer_state.epoch) == (1, -1) and not mark.exists():\n"
        "        time.sleep(0.01)\n"
        "    return [sum(ids) / 1e3 for ids in completion_ids]"
    )
    code = {"rewards": [{"use": "both.py:reward", "timeout": 5}], "learner.loss": "both.py:loss"}
    project.train(code | {"data.holdout": 2, "eval.every": 1, "rollout.max_new_tokens": 1, "learner.steps": 3})
    assert [(line["step"], line["unscored"]) for line in project.evaluations] == [(step, 0) for step in range(4)]


def test_a_group_that_never_ends_ends_the_run(project, tiny_model):
    with ScriptedServer(tiny_model, [Fault(COMPLETE, "hang", 2, times=1)]).running() as server:
        project.start(KEEP | ENDLESS | {"generator.urls": [server.url], "supervisor.stall_timeout": 6})
        project.expect(1, "generator", "1 requests open")
    assert len(project.metrics) == 63


def test_max_inflight_bounds_the_episodes_in_flight_whatever_the_staleness(project):
    (project.folder / "count.py").write_text(
        "import asyncio\n"
        "calls = set()\n"
        "async def f(completion_ids, answer, log_extra):\n"
        "    calls.add(answer[0])\n"
        "    await asyncio.sleep(0.3)\n"
        "    log_extra('open', [len(calls)] * len(answer))\n"
        "    calls.remove(answer[0])\n"
        "    return [sum(ids) / 1e3 for ids in completion_ids]"
    )
    rewards = [{"use": "count.py:f", "workers": 1}]
    project.train({"rewards": rewards, "rollout.max_staleness": 4, "rollout.max_inflight": 13, "learner.steps": 5})
    assert max(episode["extra"]["open"] for episode in project.episodes) == 3
    with pytest.raises(grpo.InputError, match=r"rollout\.max_inflight: counts episodes.*4 \(rollout\.group_size\)"):
        project.config({"rollout.max_inflight": 3})


@pytest.mark.parametrize("on_stale", ["wait", "keep"])
def test_the_advice_on_a_bottleneck_names_keep(project, capsys, on_stale):
    slow = reward("slow_for_some", args={"seconds": 2})
    project.train(KEEP | {"rewards": [slow], "rollout.on_stale": on_stale, "data.shuffle": False, "learner.steps": 2})
    assert ("set rollout.on_stale=keep" in capsys.readouterr().out) == (on_stale == "wait")
