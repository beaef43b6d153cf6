"""Whole runs with top-k, top-p and a grammar, whose log-probabilities the learner must reproduce."""

import pytest

from grpo.errors import InputError
from tests.support.scripted_server import ScriptedServer

SYNCHRONOUS = {"rollout.max_staleness": 0, "learner.steps": 2, "rollout.max_new_tokens": 12, "rollout.temperature": 0.8}
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "minItems": 1, "maxItems": 2}


def assert_exact(project, rollouts, settings):
    data = {"train": project.settings.pop("data.train"), "holdout": 1}
    tasks = {f"task{number}": {"data": data, "rollout": rollout} for number, rollout in enumerate(rollouts)}
    project.train(SYNCHRONOUS | settings | {"tasks": tasks, "learner.groups_per_step": len(tasks), "eval.top_p": 0.5})
    assert {episode["task"] for episode in project.episodes if episode["fate"] == "trained"} == tasks.keys()
    assert max(line["logprob_gap"] for line in project.metrics) < 0.001


def test_through_the_embedded_generator(project):
    assert_exact(project, [{"top_p": 0.8}, {"top_k": 5}, {"json_schema": SCHEMA, "top_p": 0.9}], {})


@pytest.mark.vllm
@pytest.mark.xdist_group("vllm")
@pytest.mark.timeout(600)
def test_through_real_vllm(project, real_url):
    rollouts = [{"top_p": 0.8, "top_k": 60}, {"top_k": 5}, {"json_schema": SCHEMA}, {"choices": ["a", "b", "cd"]}]
    assert_exact(project, rollouts, {"generator.urls": [real_url]})


@pytest.mark.parametrize(
    ("rollout", "key", "cause"),
    [
        ({"top_p": 0.9}, "generator.urls", "rollout.top_p.*rollout.top_k"),
        ({"top_k": 5}, "teacher.url", "teacher.url.*teacher.name"),
    ],
)
def test_what_a_server_cannot_score_exactly_is_refused_before_it_is_asked(project, tiny_model, rollout, key, cause):
    settings = {f"rollout.{name}": value for name, value in rollout.items()}
    with ScriptedServer(tiny_model).running() as server, pytest.raises(InputError, match=cause):
        project.train(settings | {key: [server.url] if key == "generator.urls" else server.url})
    assert not server.calls
