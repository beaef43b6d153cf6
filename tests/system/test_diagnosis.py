"""Real runs that are sick, each in its own way, and what `grpo check --sample` says of them beforehand."""

import json

import pytest
import transformers

from tests.support import tiny

REWARDS = """
def low(completion_ids): return [float(ids[0] < 100) for ids in completion_ids]
def high(completion_ids): return [float(ids[0] >= 100) for ids in completion_ids]
def low_unless_held_out(completion_ids, held): return [float((ids[0] < 100) != bool(held[0])) for ids in completion_ids]
def never(completion_ids): return [0.0] * len(completion_ids)
def always(completion_ids): return [1.0] * len(completion_ids)
def rarely(completion_ids): return [float(ids[0] in (7, 8, 9)) for ids in completion_ids]
def long(completion_ids): return [len(ids) for ids in completion_ids]
def short(completion_ids): return [-len(ids) for ids in completion_ids]
"""


def rewards(**weights):
    return {"rewards": [{"use": f"own.py:{name}", "weight": weight, "workers": 1} for name, weight in weights.items()]}


STILL = {"learner.lr": 1e-6, "learner.steps": 10}
# Sick from the first step on: the settings, the warning, and what the check says.
FROM_THE_START = {
    "all cut": (STILL | {"rollout.max_new_tokens": 1, "model.name": "wordy"}, "truncation", "rollout.max_new_tokens=2"),
    "a dead reward": (STILL | rewards(always=1, never=1), "constant_reward", "reward never is always 0"),
    "loops": (STILL | {"rollout.temperature": 0.01, "model.name": "wordy"}, "repetition", "end in a loop"),
    "too easy": (STILL | rewards(always=1), "mastered", "are mastered"),
    "too hard": (STILL | rewards(rarely=1), "flat_groups", "rollout.group_size=16"),
}
HELD_OUT = {"data.eval": "held.jsonl", "eval.every": 10, "eval.samples": 4}
LEARNED = {
    "a hacked reward": (rewards(low=1, high=0.2) | HELD_OUT, {"reward_conflict", "evaluation"}),
    "overfitting": (rewards(low_unless_held_out=1) | HELD_OUT, {"evaluation"}),
    "rambling": (rewards(long=1) | {"learner.lr": 0.02}, {"length_runaway"}),
    "silence": (rewards(short=1) | {"learner.lr": 0.02}, {"length_collapse"}),
}


@pytest.fixture
def project(project):
    """About a sixth of the model's tokens end a turn. Of the one that is called wordy, hardly any does."""
    tiny.save(project.folder / "wordy", initializer_range=0.02)
    folder = tiny.save(project.folder / "model")
    transformers.GenerationConfig(eos_token_id=[tiny.END_OF_TURN, *range(220, 260)]).save_pretrained(folder)
    (project.folder / "own.py").write_text(REWARDS)
    (project.folder / "held.jsonl").write_text(
        "\n".join(json.dumps({"prompt": f"Say {n}!", "held": 1}) for n in range(24))
    )
    project.settings |= {"model.name": str(folder), "rollout.max_new_tokens": 40, "rollout.group_size": 8}
    project.settings |= {"rollout.max_staleness": 0, "rollout.drop_flat_groups": False, "learner.groups_per_step": 4}
    project.settings |= {"learner.steps": 20, "learner.lr": 3e-3} | rewards(low=1)
    return project


def assert_warned(project, names):
    """Each run has 20 steps at most, so that is the longest that a warning can have taken."""
    warnings = {warning["name"]: warning for warning in project.status["warnings"]}
    assert names <= warnings.keys()
    for name in names:
        shown = {(group["step"], group["group_id"]) for group in warnings[name]["episodes"]}
        assert shown
        assert shown <= {(episode["step"], episode["group_id"]) for episode in project.episodes}


@pytest.mark.parametrize(("settings", "name", "advice"), FROM_THE_START.values(), ids=FROM_THE_START)
def test_a_run_that_is_sick_from_the_start_is_told_so_and_the_check_foretells_it(project, settings, name, advice):
    project.grpo("check", "--sample", "--config", project.configure(settings))
    project.expect(0, advice, "Will it learn?", "How long? About")
    assert not project.run_dir.exists()
    project.train()
    assert_warned(project, {name})


@pytest.mark.parametrize(("settings", "names"), LEARNED.values(), ids=LEARNED)
def test_a_run_that_learns_something_bad_is_told_so(project, settings, names):
    project.train(settings)
    assert_warned(project, names)


def test_a_healthy_run_gets_no_warning_and_in_a_mix_only_the_sick_task_does(project, caplog):
    tasks = {
        "well": {"data": {"train": "train.jsonl"}},
        "ill": {"data": {"train": "train.jsonl"}} | rewards(low=1, never=1),
    }
    del project.settings["data.train"]
    project.train({"tasks": tasks, "learner.lr": 3e-4})
    assert [(warning["name"], warning["task"]) for warning in project.status["warnings"]] == [
        ("constant_reward", "ill")
    ]
    assert (project.run_dir / "logs" / "run.log").read_text().count(" Step ") == 1
