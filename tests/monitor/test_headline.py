import pytest

from grpo.monitor.headline import Headline

SHARES = {"easy": 0.25, "hard": 0.75}


def step(easy, hard):
    """Each task has a reward of its own, and None stands for a step without its groups."""
    tasks = {
        name: {"reward": reward, "rewards": {name: reward}}
        for name, reward in [("easy", easy), ("hard", hard)]
        if reward is not None
    }
    return {"reward": -1, "rewards": {name: task["reward"] for name, task in tasks.items()}, "tasks": tasks}


def test_the_reward_of_a_mix_does_not_follow_the_tasks_that_a_step_holds():
    headline = Headline(SHARES)
    steps = [step(2.0, 0.4), step(2.0, None), step(None, 0.4), step(None, 0.8)]
    assert [headline.weighed(line)["reward"] for line in steps] == pytest.approx([0.8, 0.8, 0.8, 1.1])
    assert headline.weighed(step(2.0, 0.4))["rewards"] == pytest.approx({"easy": 2.0, "hard": 0.4})


def test_a_resumed_run_remembers_each_tasks_latest_mean():
    assert Headline(SHARES, [step(2.0, 0.4)]).weighed(step(2.0, None))["reward"] == pytest.approx(0.8)


def test_a_task_that_a_resume_has_removed_no_longer_counts():
    headline = Headline({"easy": 0.5, "new": 0.5}, [step(2.0, 0.4)])
    assert headline.weighed(step(1.0, None))["reward"] == 1.0
