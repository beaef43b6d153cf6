"""Scores that would mislead are corrected, or get a warning."""

import json
from collections import Counter

import pytest

import grpo
from tests.support.project import reward

FOR_STRINGS = "def f(completions, **_): return [float('y' in c) for c in completions]"


@pytest.mark.parametrize(("bonus", "arguments"), [("format_bonus", ""), ("tidy", ", answer")])
def test_pass_at_k_and_the_best_step_go_by_accuracy_unless_a_reward_is_chosen(project, capsys, bonus, arguments):
    """The bonus is known by its name, or because only the other reward reads the row."""
    (project.folder / "mine.py").write_text(
        f"def accuracy(completions, trainer_state{arguments}):\n"
        "    return [float(trainer_state.global_step == 2)] * len(completions)\n"
        f"def {bonus}(completion_ids, trainer_state):\n"
        "    return [1 + 5 * trainer_state.global_step + sum(ids) / 1e6 for ids in completion_ids]"
    )
    rewards = [{"use": f"mine.py:{name}", "workers": 1} for name in (bonus, "accuracy")]
    project.train({"rewards": rewards, "data.holdout": 2, "eval.every": 2, "learner.steps": 4})
    assert f"{bonus}:  pass@1 1.000  accuracy:  pass@1 0.000" in capsys.readouterr().out
    assert [(line["score"], line["pass@1"]) for line in project.evaluations] == [(0, 0), (1, 1), (0, 0)]
    assert project.status["best_step"] == 2
    project.train({"eval.metric": bonus, "run.dir": str(project.folder / "runs" / "other")})
    project.run_dir = project.folder / "runs" / "other"
    assert project.status["best_step"] == 4
    with pytest.raises(grpo.InputError, match=r"eval\.metric: .*acuracy.*mean accuracy"):
        project.config({"eval.metric": "acuracy"})


def test_scores_under_other_rewards_are_not_compared(project):
    project.train({"rewards": [reward("low_ids", weight=100)], "data.holdout": 2, "learner.steps": 2})
    project.train({"rewards": [reward("low_ids")], "run.allow_changes": ["rewards"], "learner.steps": 4})
    assert project.status["best_step"] == 4


def test_ending_a_warning_about_the_data_does_not_hinder_a_resume(project):
    project.train({"learner.steps": 1})
    project.train({"learner.steps": 2, "data.ignore_columns": ["context"], "data.continue_final_message": False})
    assert len({episode["prompt_id"] for episode in project.episodes}) == 4


def test_a_reward_for_strings_is_refused_in_a_run_and_in_check(project):
    (project.folder / "mine.py").write_text(FOR_STRINGS)
    settings = {"rewards": [{"use": "mine.py:f", "workers": 1}], "rollout.drop_flat_groups": False}
    project.start(settings | {"learner.steps": 2})
    project.expect(2, "rewards.f: treats a completion as a string", "as_text: true")
    project.grpo("check", "--config", "tiny.yaml")
    project.expect(2, "rewards.f: treats a completion as a string")
    project.grpo("check", "--config", "tiny.yaml", "rewards.f.as_text=true")
    project.expect(0)
    assert "treats a completion" not in project.output


def test_a_prompt_that_is_always_slow_is_dropped_once_and_then_trained(project):
    slow = reward("slow_for_some", args={"seconds": 1}, workers=4)
    project.train({"rewards": [slow], "rollout.on_stale": "drop", "rollout.max_staleness": 1, "learner.steps": 10})
    groups = {(e["epoch"], e["prompt_id"], e["group_id"]): e["fate"] for e in project.episodes}
    dropped = Counter(key[:2] for key, fate in groups.items() if fate == "stale")
    assert set(dropped.values()) == {1}
    assert any(key[:2] in dropped for key, fate in groups.items() if fate == "trained")
    assert max(project.staleness()) == 1


def test_a_reward_that_fails_on_all_of_a_small_task_ends_the_run(project):
    rows = [{"prompt": f"Say {n}.", "answer": n, "data_source": "code" if n >= 38 else "math"} for n in range(40)]
    (project.folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    project.start({"rewards": [reward("misbehaving", args={"how": "raise", "from_row": 38})], "learner.steps": 30})
    project.expect(1, "2 prompts", "data_source=code", "ZeroDivisionError")


def test_a_reward_that_fails_on_all_of_a_short_run_ends_it(project):
    logged_only = reward("misbehaving", args={"how": "raise"}, weight=0)
    project.start({"rewards": [reward("low_ids"), logged_only], "learner.steps": 1})
    project.expect(1, "reward misbehaving", "every group", "ZeroDivisionError")
