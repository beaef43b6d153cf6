"""`rollout.choices` and `rollout.json_schema`, from the config to the records."""

import json

import pytest

from grpo.errors import InputError
from tests.support.project import read_lines

SCHEMA = {
    "type": "object",
    "properties": {"é": {"enum": ["a", "b"]}, "n": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["é", "n"],
}


def test_each_task_has_its_own_form_in_training_and_evaluation(project):
    (project.folder / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding="utf-16")
    data = {"train": project.settings.pop("data.train"), "holdout": 2}
    tasks = {
        "choice": {"data": data, "rollout": {"choices": ["up", "upper", 7]}},
        "json": {"data": data, "rollout": {"json_schema": "schema.json"}},
        "free": {"data": data},
    }
    settings = {"tasks": tasks, "rollout.max_new_tokens": 24, "rollout.max_staleness": 0}
    project.train(settings | {"learner.steps": 2, "learner.groups_per_step": 3})

    files = [*project.run_dir.glob("episodes/*.jsonl"), *project.run_dir.glob("evaluations/*.jsonl")]
    episodes = [episode for file in files for episode in read_lines(file)]
    texts = {task: {episode["completion"] for episode in episodes if episode["task"] == task} for task in tasks}
    assert {"up", "7"} <= texts["choice"] <= {"up", "upper", "7"}
    assert len(texts["json"]) > 1
    for answer in map(json.loads, texts["json"]):
        assert list(answer) == ["é", "n"]
        assert answer["n"] in range(10)
    assert max(line["logprob_gap"] for line in project.metrics) < 0.001

    (project.folder / "schema.json").write_text(json.dumps(SCHEMA | {"required": []}))
    with pytest.raises(InputError, match=r"tasks\.json\.rollout\.json_schema"):
        project.train({"learner.steps": 3})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"choices": ["a"], "json_schema": SCHEMA}, "rollout.choices.*json_schema"),
        ({"choices": ["far too long"]}, "rollout.max_new_tokens.*far too long.*13"),
        ({"choices": ["a"], "stop": ["."]}, "rollout.stop"),
        ({"choices": ["a", "</s>"]}, "rollout.choices.*</s>"),
        ({"json_schema": {"items": {"enum": ["a</s>"]}}}, "rollout.json_schema.*</s>"),
        ({"json_schema": {"name": "Ada"}}, "rollout.json_schema.*example"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "rollout.json_schema.*uniqueItems"),
        ({"json_schema": {"type": "text"}}, "rollout.json_schema.*text"),
        ({"json_schema": {"$ref": "other.json"}}, "rollout.json_schema.*other.json"),
    ],
)
def test_a_form_that_cannot_hold_is_refused(project, settings, cause):
    with pytest.raises(InputError, match=cause):
        project.train({f"rollout.{key}": value for key, value in settings.items()})


@pytest.mark.parametrize(
    ("text", "cause"),
    [("null", "JSON object"), pytest.param("[" * 99_999, "too deeply", id="nested"), ("{,}", "line 1")],
)
def test_a_file_without_a_schema_is_refused(project, text, cause):
    (project.folder / "schema.json").write_text(text)
    with pytest.raises(InputError, match=f"rollout.json_schema.*schema.json.*{cause}"):
        project.config({"rollout.json_schema": "schema.json"})
