"""A mix of many more tasks than a step has groups."""

import json

import pytest

from tests.support.project import reward

TASKS = 30


def test_a_line_and_the_console_stay_short_and_the_log_has_the_rest(project, capsys):
    tasks = {}
    for number in range(TASKS):
        rows = (json.dumps({"prompt": f"Task {number}, row {row}."}) for row in range(4))
        (project.folder / f"{number}.jsonl").write_text("\n".join(rows))
        tasks[f"t{number}"] = {"data": {"train": f"{number}.jsonl", "holdout": 2}}
    settings = {"data.train": None, "tasks": tasks, "rewards": [reward("low_ids")], "rollout.max_new_tokens": 2}
    project.train(settings | {"learner.steps": 3, "learner.groups_per_step": 6, "rollout.drop_flat_groups": False})

    latest = {}
    for line in project.metrics:
        episodes = [episode for episode in project.episodes if episode["step"] == line["step"]]
        assert line["tasks"].keys() == {episode["task"] for episode in episodes}
        latest |= {name: task["reward"] for name, task in line["tasks"].items()}
        assert line["reward"] == pytest.approx(sum(latest.values()) / len(latest))

    printed = "".join(capsys.readouterr())
    assert len(printed.splitlines()) < 45
    assert "lowest of 6 tasks" in printed
    last = {line["set"]: line["score"] for line in project.evaluations if line["step"] == 3}
    assert f"{TASKS} sets: mean score {sum(last.values()) / TASKS:.3f}" in printed
    assert f"  {min(last, key=last.get)}: reward" in printed
    assert f"Results on {TASKS} sets" in printed
    logged = (project.run_dir / "logs" / "run.log").read_text()
    for start in ("Data: 4 rows", "eval at step 3  t", "Results on the 2 prompts"):
        assert logged.count(start) == TASKS


def test_one_failed_prompt_of_a_task_that_was_only_evaluated_does_not_fail_the_run(project):
    (project.folder / "own.py").write_text("def broken(completions, **_):\n    raise ValueError('no')\n")
    (project.folder / "rare.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}')
    rare = {"weight": 0.001, "data": {"train": "rare.jsonl", "holdout": 1}, "rewards": ["own.py:broken"]}
    tasks = {"usual": {"data": {"train": "train.jsonl"}}, "rare": rare}
    assert project.train({"data.train": None, "tasks": tasks, "learner.steps": 1}).state == "finished"
    assert project.evaluations[-1]["unscored"]


def test_a_check_shows_the_first_tasks_in_full_and_the_warnings_of_the_others(project):
    tasks = {f"t{number:02}": {"data": {"train": "train.jsonl"}} for number in range(11)}
    settings = {"data.train": None, "tasks": tasks, "rewards": [reward("constant", args={"value": 0})]}
    project.grpo("check", "--config", project.configure(settings))
    project.expect(0, "The task t09:", "Warning: tasks.t10: constant gives the gold value no more", seconds=300)
    assert "The task t10:" not in project.output
    assert project.output.count("The model reads row") == 10
    assert "Nothing stops the run" in project.output


def test_a_forecast_has_a_section_for_the_first_tasks_and_sums_up_the_others(project):
    well = {"data": {"train": "train.jsonl"}}
    ill = well | {"rewards": [reward("constant", args={"value": 0})]}
    tasks = {f"t{number:02}": well if number < 11 else ill for number in range(14)}
    settings = {"data.train": None, "tasks": tasks, "rollout.max_new_tokens": 2, "rollout.group_size": 2}
    project.grpo("check", "--sample", "--config", project.configure(settings))
    project.expect(0, "1 of 4 tasks have a group with a signal", "flat in t11, t12, t13.", "How long?", seconds=300)
    assert project.output.count("Will the task") == 10
    assert project.output.count("is always 0") == 1
    assert "The same goes for t12, t13." in project.output
    assert project.output.count("tasks.t10.rollout.max_new_tokens=4") == 1
    assert "tasks.t11.rollout.max_new_tokens" not in project.output
