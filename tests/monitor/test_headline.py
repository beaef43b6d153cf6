import pytest

from grpo.monitor.headline import Headline


def step(easy, hard):
    """Each task has a reward of its own, and None stands for a step without its groups."""
    tasks = {
        name: {"share": share, "reward": reward, "rewards": {} if reward is None else {name: reward}}
        for name, share, reward in [("easy", 0.25, easy), ("hard", 0.75, hard)]
    }
    return {"reward": -1, "rewards": tasks["easy"]["rewards"] | tasks["hard"]["rewards"], "tasks": tasks}


def test_the_reward_of_a_mix_does_not_follow_the_tasks_that_a_step_holds():
    headline = Headline()
    steps = [step(2.0, 0.4), step(2.0, None), step(None, 0.4), step(None, 0.8)]
    assert [headline.weighed(line)["reward"] for line in steps] == pytest.approx([0.8, 0.8, 0.8, 1.1])
    assert headline.weighed(step(2.0, 0.4))["rewards"] == pytest.approx({"easy": 2.0, "hard": 0.4})


def test_a_resumed_run_remembers_each_tasks_latest_mean():
    assert Headline([step(2.0, 0.4)]).weighed(step(2.0, None))["reward"] == pytest.approx(0.8)
