"""A whole run of a mixture of experts, whose episodes have several turns."""

from tests.support import families

BRANCHES = """
import json, urllib.request

def run(base_url, api_key, prompt):
    def reply(messages, stream=False):
        body = json.dumps({"messages": messages, "stream": stream, "guided_choice": ["aaa", "bb", "cccc", "d"]})
        request = urllib.request.Request(f"{base_url}/chat/completions", body.encode(), {"x-api-key": api_key})
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.read()

    messages = [{"role": "user", "content": prompt}]
    messages.append(json.loads(reply(messages))["choices"][0]["message"])
    reply([*messages, {"role": "user", "content": "And?"}])
    reply([*messages, {"role": "user", "content": "Or else?"}], stream=True)
    return len(messages[-1]["content"])
"""


def test_an_agents_turns_branches_and_streams_are_replayed(project):
    (project.folder / "mine.py").write_text(BRANCHES)
    start = families.save(project.folder / "start", "qwen3_moe")
    project.settings |= {"model.name": str(start), "agent.use": "mine.py:run", "rewards": [], "learner.steps": 1}
    project.settings |= {"run.save_tokens": True}
    project.train({"rollout.max_new_tokens": 8, "rollout.max_staleness": 0, "rollout.drop_flat_groups": False})
    assert {(episode["calls"], len(episode["samples"])) for episode in project.episodes} == {(3, 2)}
    [line] = project.metrics
    assert line["replayed_share"] == 1
    assert line["expert_mismatch"] < 0.02
    assert line["logprob_gap"] < 1e-3
