import itertools
from statistics import fmean, stdev

import pytest

from grpo.rollout.figures import Score, pass_at, summarize
from grpo.types import Episode, Group, Prompt, PromptRef


@pytest.mark.parametrize(("k", "passed"), list(itertools.product([1, 2, 5, 6], range(7))))
def test_pass_at_k_is_the_share_of_all_subsets_that_pass(k, passed):
    samples = [True] * passed + [False] * (6 - passed)
    assert pass_at(k, 6, passed) == pytest.approx(fmean(map(any, itertools.combinations(samples, k))))


def groups_of(*episodes_by_prompt):
    return [Group(0, PromptRef(0, 0), Prompt("", []), 0, list(episodes)) for episodes in episodes_by_prompt]


def test_the_error_is_over_prompts_and_an_unscored_episode_counts_as_0():
    rewards = [[1, 1, 1], [0, 0, 0], [1, 0, None], [None] * 3]
    groups = groups_of(*([Episode(reward=r, rewards={"f": r}) for r in of_prompt] for of_prompt in rewards))
    line = summarize(groups, 1, Score({"f": 1}))
    error = stdev([1, 0, 1 / 3, 0]) / 2
    expected = {
        "reward": 1 / 3,
        "score": 1 / 3,
        "reward_stderr": error,
        "pass@1": 1 / 3,
        "pass@2": 5 / 12,
        "pass@3": 0.5,
    }
    assert {key: line[key] for key in expected} == pytest.approx(expected)
    assert line["rewards"] == pytest.approx({"f": 1 / 3})
    assert (line["prompts"], line["unscored"]) == (4, 4)


def test_an_unscored_episode_is_no_better_than_the_worst_where_rewards_are_negative():
    groups = groups_of([Episode(reward=-1.0)], [Episode(reward=-4.0)], [Episode()])
    assert summarize(groups, 1, Score({}))["reward"] == -3


def test_a_format_bonus_does_not_pass_for_accuracy():
    groups = groups_of([Episode(reward=1.0, rewards={"accuracy": 0.0, "format": 1.0}) for _ in range(2)])
    line = summarize(groups, 1, Score({"accuracy": 0.5}))
    assert line["passes"] == {"accuracy": {"pass@1": 0, "pass@2": 0}, "format": {"pass@1": 1, "pass@2": 1}}
    assert (line["score"], line["pass@1"], line["pass@2"]) == (0, 0, 0)


def test_a_reward_for_some_of_the_rows_counts_on_those_alone():
    maths, code = (Episode(reward=2.0, rewards={"maths": m, "code": c}) for m, c in [(1.0, None), (None, 1.0)])
    line = summarize(groups_of([maths], [code]), 1, Score({"maths": 2, "code": 2}))
    assert (line["score"], line["pass@1"], line["rewards"]) == (1, 1, {"maths": 1, "code": 1})
