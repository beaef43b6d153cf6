"""A run keeps its place in the data, though its prompts gain their options or an evaluation takes some of its rows."""

import pytest

from grpo import InputError
from grpo.config import DataConfig
from grpo.data.doubts import go_on
from grpo.data.rows import read_data
from grpo.orchestrator.inputs import read_inputs
from grpo.rollout.prompt_source import Order, PromptSource
from grpo.types import PromptRef, TaskPosition
from tests.data.samples import save

ROWS = [{"question": f"Say {n}.", "options": ["x" * (n % 4 == 0) * 200 + "y", "z"], "answer": "B"} for n in range(24)]


def test_the_rows_have_the_fingerprint_and_the_holdout_that_the_last_release_gave_them(tmp_path):
    train = save(tmp_path / "train.jsonl", [row | {"context": "C."} for row in ROWS])
    config = DataConfig(train=train, holdout=3, eval=save(tmp_path / "test.jsonl", ROWS[:4]))
    data = read_data(config, on_doubt=go_on)
    assert list(data.evals["holdout"].ids) == [1, 14, 21]
    assert data.train.fingerprint[:16] == "a7348f6dc42406a1"
    assert len(data.train.withheld) > 0


def test_a_resume_goes_on_in_the_same_order_without_the_rows_that_it_may_no_longer_train_on(project, capsys):
    rows = [row | {"context": "C."} for row in ROWS]
    save(project.folder / "train.jsonl", rows)
    save(project.folder / "test.jsonl", [rows[n] for n in (1, 2, 3, 5, 6)])
    settings = {"data.max_prompt_tokens": 100, "rollout.drop_flat_groups": False, "rollout.group_size": 2}
    with pytest.raises(InputError, match="leave out context"):
        project.train(settings | {"learner.steps": 2})
    project.train({"data.ignore_columns": ["options", "context"]})
    before = {episode["prompt_id"] for episode in project.episodes}
    rest = set(range(24)) - before - {1, 2, 3, 5, 6} - set(range(0, 24, 4))

    project.train({"data.ignore_columns": [], "data.eval": "test.jsonl", "learner.steps": 10})
    said = capsys.readouterr().err
    assert "a new one would be refused" in said
    assert "starts again" not in said
    after = project.episodes[8:]
    assert sorted(e["prompt_id"] for e in after if e["epoch"] == 0) == sorted([*rest] * 2)
    assert all(e["prompt"][0]["content"].endswith("A. y\nB. z") for e in after)


def test_a_prompt_that_is_passed_over_is_not_tried_again_and_does_not_hold_up_the_curriculum():
    position = TaskPosition(drawn=3, unsettled=(PromptRef(0, 1),), put_off={0: (1, 5), 1: (1, 2), 2: (1, 5)})
    source = PromptSource(Order(range(3), 0, shuffle=False), position, curriculum=True, passed_over=frozenset([1]))
    taken = [source.take(group_id) for group_id in range(4)]
    assert [(ref.epoch, ref.prompt_id) for ref in taken if ref] == [(5, 0), (5, 2)]


def test_one_task_does_not_train_on_what_another_evaluates(project):
    train = project.settings.pop("data.train")
    tasks = {"a": {"data": {"train": train, "holdout": 4}}, "b": {"data": {"train": train}}}
    inputs = read_inputs(project.config({"tasks": tasks}))
    assert list(inputs.by_task["b"].train.ids) == list(inputs.by_task["a"].train.ids)
    assert len(inputs.by_task["b"].train) == 20
