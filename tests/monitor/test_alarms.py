import random
import re

import pytest

from grpo import migrations
from grpo.monitor.alarms import Alarms
from grpo.storage.run_folder import warnings_up_to


def steps(first, last, right=0.3, **changes):
    """Healthy steps, as noisy as real ones, but for the changes."""
    noise = random.Random(first)
    for step in range(first, last + 1):
        healthy = {"reward": 0.3, "entropy": 1.2, "logprob_gap": 0.03, "truncated_share": 0.1, "flat_share": 0.4}
        healthy["completion_tokens"] = 100
        figures = {name: value * noise.uniform(0.7, 1.3) for name, value in (healthy | changes).items()}
        line = {"step": step, "staleness_max": 1, "grad_norm": 1.0, "rewards": {"right": right, "form": 1}} | figures
        yield line | {"tasks": {"train": line | {"reward_max": None, "spreads": {}}}}


def evaluation(step, reward, name="test"):
    return {"step": step, "set": name, "task": "train", "reward": reward, "reward_stderr": 0.02, "rewards_stderr": {}}


def fed(alarms, lines):
    for line in lines:
        alarms.check(line)
    return {warning["name"]: warning["message"] for warning in alarms.active}


def test_a_healthy_run_gets_no_warning(caplog):
    alarms = Alarms()
    fed(alarms, steps(1, 500))
    assert fed(alarms, steps(501, 1000, reward=0.7, entropy=0.4, logprob_gap=0.06, truncated_share=0.2)) == {}
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("change", "name", "cure"),
    [
        ({"entropy": 0.05}, "entropy", "learner.clip_high"),
        ({"completion_tokens": 260}, "length_runaway", "length_penalty"),
        ({"completion_tokens": 10}, "length_collapse", "have shrunk"),
        ({"truncated_share": 0.6}, "truncation", "rollout.max_new_tokens"),
        ({"flat_share": 0.9}, "flat_groups", "rollout.group_size"),
        ({"right": None}, "silent_reward", "The reward right has given only None"),
        ({"grad_norm": 0}, "flat_groups", "no gradient"),
        ({"logprob_gap": 0.2}, "logprob_gap", "has grown"),
        ({"logprob_gap": 0.2, "staleness_max": 0}, "logprob_gap", "on the same weights"),
    ],
)
def test_a_warning_is_logged_once_and_lasts_as_long_as_its_cause(caplog, change, name, cure):
    alarms = Alarms()
    fed(alarms, steps(1, 40))
    active = fed(alarms, steps(41, 140, **change))
    assert list(active) == [name]
    assert cure in active[name]
    assert len(caplog.messages) == 1
    assert fed(alarms, steps(141, 170)) == {}


def test_a_warning_that_comes_and_goes_is_passed_on_once_in_twenty_steps():
    alarms = Alarms()
    lines = [line | {"staleness_max": 0, "logprob_gap": 0.12 * (line["step"] % 2)} for line in steps(1, 50)]
    assert [notice.warnings[0]["step"] for line in lines for notice in alarms.check(line)] == [1, 21, 41]


def test_a_sudden_gap_is_reported_at_once():
    alarms = Alarms()
    assert "has moved far" in fed(alarms, [*steps(1, 3), *steps(4, 4, logprob_gap=1.0)])["logprob_gap"]


@pytest.mark.parametrize("best_step", [0, 30])
@pytest.mark.parametrize(
    ("training", "evaluated", "warned"), [(0.6, 0.3, True), (0.6, 0.47, False), (0.3, 0.3, False), (0.6, 0.7, False)]
)
def test_training_up_and_evaluation_down_is_reported_only_beyond_their_noise(best_step, training, evaluated, warned):
    alarms = Alarms()
    alarms.check_evaluation([evaluation(0, 0.5), evaluation(0, None, "unscored")])
    fed(alarms, steps(1, 30))
    alarms.check_evaluation([evaluation(30, 0.5 if best_step else 0.49)])
    fed(alarms, steps(31, 60, reward=training))
    alarms.check_evaluation([evaluation(60, evaluated)])
    beginnings = [warning["message"].split(" the reward has")[0] for warning in alarms.active]
    assert beginnings == ([f"Since step {best_step}"] if warned else [])
    alarms.check_evaluation([evaluation(60, 0.8)])
    assert alarms.active == []


def test_a_resumed_run_remembers_how_it_began():
    lines = [*steps(1, 30), *steps(31, 90, entropy=0.05, reward=0.6)]
    alarms = Alarms()
    assert list(alarms.recalling(lines, [evaluation(0, 0.2), evaluation(30, 0.5)])) == lines
    alarms.check_evaluation([evaluation(90, 0.3)])
    assert list(fed(alarms, steps(91, 91, entropy=0.05, reward=0.6))) == ["entropy", "evaluation"]


def test_a_run_of_the_oldest_format_may_go_on_as_a_mix():
    """Its lines don't say how many groups its one task had."""
    stored = [{key: value for key, value in line.items() if key != "tasks"} for line in steps(1, 15)]
    alarms = Alarms()
    list(alarms.recalling([migrations.line(line | {"fates": {}}) for line in stored], []))
    mixed = []
    for line in steps(16, 30):
        well = line["tasks"]["train"] | {"share": 0.5, "groups": 4, "dropped_groups": 0}
        starved = well | {"groups": 0, "dropped_groups": 8, "flat_share": 1.0}
        mixed.append(line | {"tasks": {"train": well, "hard": starved}})
    active = fed(alarms, mixed)
    assert list(active) == ["task hard"]
    assert re.search(r"\b0 .*trained.* 30 .*due.* 120 .*dropped", active["task hard"])


def mix(first, last, count, at_once):
    """Every task's groups are flat. A step has only some of the tasks, in turn."""
    for line in steps(first, last):
        flat = line["tasks"]["train"] | {"share": 1 / count, "groups": 2, "dropped_groups": 0, "flat_share": 1.0}
        names = [f"t{(line['step'] * at_once + place) % count}" for place in range(at_once)]
        yield line | {"tasks": dict.fromkeys(names, flat)}


@pytest.mark.parametrize(("count", "at_once", "notices"), [(3, 3, 1), (30, 30, 1), (300, 20, 2)])
def test_a_kind_of_warning_is_told_once_for_all_of_its_tasks(caplog, count, at_once, notices):
    alarms = Alarms()
    told = [notice for line in mix(1, 90, count, at_once) for notice in alarms.check(line)]
    assert [notice.kind for notice in told] == ["flat_groups"] * notices
    assert sorted(task for notice in told for task in notice.tasks) == sorted(f"t{n}" for n in range(count))
    assert len(caplog.messages) == notices
    assert set(re.findall(r"\bt\d+", caplog.messages[0])) == set(told[0].tasks)
    assert max(map(len, caplog.messages)) < 600
    assert {warning["name"] for warning in alarms.active} == {f"task t{n}" for n in range(count)}


def test_tasks_that_fall_sick_in_the_last_steps_are_told_of_at_the_end():
    alarms = Alarms()
    lines = mix(1, 90, 300, 20)
    first = next(notices[0] for notices in map(alarms.check, lines) if notices)
    line = next(lines)
    assert alarms.check(line) == []
    [rest] = alarms.tell_the_rest(line["step"])
    assert sorted(first.tasks + rest.tasks) == sorted(warning["task"] for warning in alarms.active)
    assert alarms.tell_the_rest(line["step"]) == []


def test_a_task_that_a_resume_has_removed_loses_its_warning():
    alarms = Alarms({"t0": [], "t1": []})
    list(alarms.recalling(mix(1, 20, 3, 3), []))
    assert list(fed(alarms, mix(21, 21, 2, 2))) == ["task t0", "task t1"]


def test_a_resume_does_not_repeat_the_warning_of_a_task_that_it_has_removed(caplog):
    before = Alarms()
    fed(before, mix(1, 20, 3, 3))
    caplog.clear()
    after = Alarms({"t0": [], "t1": []})
    after.go_on_with(before.active, 20)
    assert [warning["task"] for warning in after.active] == ["t0", "t1"]
    assert set(re.findall(r"\bt\d+", caplog.messages[0])) == {"t0", "t1"}


def test_a_warning_keeps_its_date_through_a_resume_and_is_not_sent_again():
    lines = list(mix(1, 50, 3, 3))
    before = Alarms()
    fed(before, lines[:15])
    stored = [warning | {"time": "2020-01-01T00:00:00+00:00"} for warning in before.active]
    after = Alarms()
    after.go_on_with(warnings_up_to(12, {"warnings": stored}), 12)
    list(after.recalling(lines[:12], []))
    assert [notice for line in lines[12:] for notice in after.check(line)] == []
    assert {(warning["step"], warning["time"]) for warning in after.active} == {(10, "2020-01-01T00:00:00+00:00")}
    assert warnings_up_to(9, {"warnings": stored}) == []


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("90% of the groups of the task hard are flat, and teach nothing.", "flat_groups"),
        ("The task hard can't have its weight: ..., as 40 were dropped (95% flat).", "flat_groups"),
        ("The task hard can't have its weight: ..., as 40 were dropped (5% flat).", "dropped_groups"),
    ],
)
def test_a_stored_warning_about_a_task_gets_its_task_and_loses_the_groups_of_others(message, kind):
    stored = {"name": "task hard", "task": None, "message": message, "episodes": [{"step": 1, "group_id": 0}]}
    [warning] = migrations.status({"warnings": [stored]})["warnings"]
    assert (warning["task"], warning["kind"], warning["episodes"]) == ("hard", kind, [])
