"""A whole run whose only reward is a judge of groups."""

import json

from tests.support import judge
from tests.support.project import SUPPORT


def test_an_agent_is_judged_in_groups_and_evaluated_alone(project):
    with judge.serving() as (url, bodies):
        rewards = [{"use": "group_judge", "args": {"url": url, "model": "m"}}]
        settings = {"agent.use": f"{SUPPORT}/agents/histories.py:run", "rewards": rewards, "data.holdout": 2}
        settings |= {"learner.steps": 1, "rollout.drop_flat_groups": False, "rollout.max_staleness": 0}
        project.train(settings | {"eval.samples": 2, "rollout.group_size": 3})
    cases = [json.loads(body["messages"][1]["content"]) for body in bodies]
    assert {len(case["episodes"]) for case in cases} == {1, 3}
    assert any(message["role"] == "separator" for case in cases for own in case["episodes"].values() for message in own)
    assert all(episode["extra"]["judge_compared"] == 3 for episode in project.episodes)
    assert [line["step"] for line in project.evaluations] == [0, 1]
    assert all(line["scored_by"] == ["group_judge"] and line["score"] > 0 for line in project.evaluations)
    assert project.status["best_step"] == 1
