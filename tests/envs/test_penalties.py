"""What an episode gets when its environment fails on the model's turn. An agent's is settled by the same code."""

import pytest

from grpo import RunError
from grpo.monitor.metrics import by_task
from grpo.rollout import drops
from grpo.rollout.advantages import compute_advantages
from grpo.rollout.figures import Score, summarize
from grpo.rollout.task import Grading
from grpo.types import EVALUATION_EPOCH

REWARDS = """
def turns(completions):
    assert all("raise" not in turn["content"] for turns in completions for turn in turns)
    return [len(turns) for turns in completions]

def none(completions): return [None] * len(completions)
"""


def earns(reward):
    return [f"return (None, {reward}, True)"]


async def test_it_gets_the_lowest_reward_of_its_group_or_0_and_no_reward_sees_it(world):
    played = await world(code=REWARDS, rewards=["turns", "none"])
    group = await played.play(earns(2), ["echo a", "raise"], earns(1))
    failed = group.episodes[1]
    assert [episode.reward for episode in group.episodes] == [3, 0, 2]
    assert failed.rewards == {"turns": 0, "none": None, "environment": 0}
    assert failed.error.startswith("The environment raised.")
    assert failed.error.endswith("KeyError: 'as told'")
    await played.task.compute_advantages(group)
    assert (failed.fate, failed.advantage < 0, len(group.training_samples())) == (None, True, 3)
    metrics = by_task([group], {group.ref.task: {}})[group.ref.task]
    assert (metrics["reward"], metrics["rewards"]["environment"], metrics["penalized_share"]) == (5 / 3, 1, 1 / 3)

    assert await played.rewards(earns(-5), ["raise"], earns(1)) == [-4, -4, 2]
    # A group of only failures must not look better than those in which the model has tried.
    assert await played.rewards(["raise"], ["raise"]) == [-4, -4]
    compute_advantages(played.group.episodes, played.task.settings)
    assert [episode.fate for episode in played.group.episodes] == ["flat"] * 2
    assert "KeyError: 'as told'" in drops.explain([played.group], played.task.scorer.task_settings)


async def test_in_an_evaluation_a_lone_failure_gets_the_lowest_of_the_set_and_never_passes(world):
    played = await world()
    groups = [await played.play(script) for script in (["raise"], earns(-3), earns(-1), earns(0))]
    played.task.scorer.penalize_within(groups)
    figures = summarize(groups, -3, Score({"environment": 1}))
    assert (figures["reward"], figures["score"], figures["rewards"]) == (-1.75, -1.75, {"environment": -1.75})
    assert (figures["pass@1"], figures["penalized"], figures["unscored"]) == (0.75, 1, 0)


async def test_penalties_are_outside_the_budget_but_failing_always_ends_the_run(world):
    played = await world(max_failure_share=0.001)
    await played.play(*[["raise"]] * 100)
    with pytest.raises(RunError, match=r"(?s)failed on every group.*as told"):
        played.task.scorer.check_each_has_worked()
    with pytest.raises(RunError, match=r"(?s)failed on 130 episodes in a row.*warm start.*as told"):
        await played.play(*[["raise"]] * 30)


async def test_once_an_episode_has_got_through_a_few_hard_prompts_do_not_end_the_run(world):
    played = await world()
    await played.play(["bye"], ["raise"])
    played.task.scorer.check_each_has_worked()
    for _ in range(127):
        await played.play(["raise"], ["raise"])
    with pytest.raises(RunError, match="failed on 128 groups in a row"):
        await played.play(["raise"], ["raise"])


async def test_an_evaluation_may_fail_on_all_of_its_episodes(world):
    played = await world()
    group = await played.play(*[["raise"]] * 130, epoch=EVALUATION_EPOCH)
    assert {episode.reward for episode in group.episodes} == {0}


async def test_the_users_advantage_is_not_called_before_the_rewards_are_known(world):
    async def by_name(episodes, _):
        return [episode.rewards["environment"] + 1 for episode in episodes]

    played = await world()
    played.task.grading = Grading(own_advantage=by_name)
    advantages = []
    for first in (["raise"], earns(2), ["raise"]):
        group = await played.play(first, ["raise"])
        await played.task.compute_advantages(group)
        advantages.append([episode.advantage for episode in group.episodes])
    assert advantages == [[0, 0], [3, 1], [1, 1]]


async def test_the_death_of_a_worker_with_several_open_calls_does_not_penalise_the_others(world):
    played = await world("AsyncScripted")
    innocent, _ = (await played.play(["sleep 2"], ["exit"])).episodes
    assert not innocent.is_penalized
