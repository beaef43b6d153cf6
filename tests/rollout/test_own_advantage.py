"""The users' own advantage function, in whole runs."""

import pytest

from grpo import InputError, RunError


def train_with(project, source, settings=None):
    (project.folder / "mine.py").write_text(source)
    project.train({"learner.advantage": "mine.py:advantage", "learner.steps": 2, **(settings or {})})


def test_its_advantages_are_trained_on_in_several_updates(project):
    source = (
        "import numpy\n"
        "def advantage(rewards, rewards_by_name, lengths):\n"
        "    assert rewards == rewards_by_name['low_ids']\n"
        "    return (numpy.array(rewards) - max(rewards)) / lengths"
    )
    train_with(
        project, source, {"learner.updates_per_step": 2, "learner.importance_mask": [0.5, 5], "run.save_tokens": True}
    )
    for episode in project.episodes:
        best = max(e["reward"] for e in project.episodes if e["group_id"] == episode["group_id"])
        assert episode["advantage"] == pytest.approx((episode["reward"] - best) / len(episode["completion_ids"]))
    assert [(line["step"], "masked_share" in line) for line in project.metrics] == [(1, True), (2, True)]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("def advantage(scores): ...", InputError, "learner.advantage: it needs `scores`, but gets only rewards, "),
        ("def advantage(rewards): return [float('nan')] * 4", RunError, "not a list of 4 finite numbers"),
        ("def advantage(rewards): return 1 / 0", RunError, "(?s)learner.advantage raised.*ZeroDivision.*Its input"),
    ],
)
def test_a_mistake_in_it_ends_the_run(project, source, error, message):
    with pytest.raises(error, match=message):
        train_with(project, source)
