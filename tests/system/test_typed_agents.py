"""Whole runs of an untrained model: with the typed agents of five libraries, and with one that leaves its stream."""

from tests.support import tiny
from tests.support.project import SUPPORT
from tests.support.world import HERMES

LIBRARIES = ["openai", "openai_agents", "pydantic_ai", "langchain", "anthropic"]


def test_agents_with_forced_tools_and_typed_outputs_train_unchanged(project):
    model = tiny.save(project.folder / "model", max_position_embeddings=2048)
    tiny.tokenizer(HERMES).save_pretrained(model)
    data = {"train": project.settings.pop("data.train")}
    agents = {name: {"data": data, "agent": {"use": f"{SUPPORT}/agents/typed.py:with_{name}"}} for name in LIBRARIES}
    project.settings |= {"model.name": str(model), "rewards": [], "run.save_tokens": True, "learner.steps": 1}
    project.settings |= {"rollout.max_new_tokens": 400, "rollout.max_staleness": 0, "rollout.drop_flat_groups": False}
    project.start({"tasks": agents, "rollout.group_size": 2, "learner.groups_per_step": len(LIBRARIES)})
    project.expect(0, seconds=300)

    [line] = project.metrics
    assert line["logprob_gap"] < 1e-3
    assert line["grad_norm"] > 0
    assert {episode["task"] for episode in project.episodes} == set(LIBRARIES)
    for episode in project.episodes:
        assert episode["finish_reason"] == "length" or not episode.get("error"), episode["error"]
    finished = [episode for episode in project.episodes if episode["finish_reason"] == "stop"]
    assert {episode["task"] for episode in finished if episode["rewards"]["agent"] > 0} == set(LIBRARIES)
    for episode in finished:
        if episode["task"] in ("openai", "anthropic"):  # a constrained turn and the next are one row
            assert (episode["calls"], len(episode["samples"])) == (2, 1)


LEAVES_ITS_STREAM = """
import json, urllib.request

def run(base_url, api_key, prompt):
    body = json.dumps({"prompt": prompt, "stream": True, "guided_choice": [letter * 300 for letter in "abcd"]})
    request = urllib.request.Request(f"{base_url}/completions", body.encode(), {"x-api-key": api_key})
    with urllib.request.urlopen(request, timeout=120) as events:
        first = next(line for line in events if line.startswith(b"data: "))
    return ord(json.loads(first[6:])["choices"][0]["text"][0])
"""


def test_an_agent_that_reads_only_the_beginning_of_a_stream_is_trained_on_what_it_got(project):
    (project.folder / "mine.py").write_text(LEAVES_ITS_STREAM)
    project.settings |= {"agent.use": "mine.py:run", "rewards": [], "learner.steps": 1, "learner.groups_per_step": 1}
    project.train({"rollout.max_new_tokens": 320, "rollout.max_staleness": 0, "rollout.drop_flat_groups": False})
    assert project.metrics[0]["logprob_gap"] < 1e-3
    assert len(project.episodes) == 4
    for episode in project.episodes:
        assert (episode["fate"], episode["rewards"]["agent"]) == ("trained", ord(episode["completion"][0]))
