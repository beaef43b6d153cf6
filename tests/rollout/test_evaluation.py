import itertools
from statistics import fmean

import pytest

from grpo.rollout.evaluation import pass_at, summarize
from grpo.types import Episode, Group, Prompt, PromptRef


@pytest.mark.parametrize(("k", "passed"), list(itertools.product([1, 2, 5, 6], range(7))))
def test_pass_at_k_is_the_share_of_all_subsets_that_pass(k, passed):
    samples = [True] * passed + [False] * (6 - passed)
    assert pass_at(k, 6, passed) == pytest.approx(fmean(map(any, itertools.combinations(samples, k))))


def test_the_error_is_over_prompts_and_an_unscored_episode_does_not_pass():
    rewards = [[1, 1, 1], [0, 0, 0], [1, 0, None], [None] * 3]
    groups = [
        Group(0, PromptRef(0, 0), Prompt("", []), 0, [Episode(reward=r) for r in of_prompt]) for of_prompt in rewards
    ]
    expected = {"reward": 0.5, "reward_stderr": 0.5 / 3**0.5, "pass@1": 1 / 3, "pass@2": 5 / 12, "pass@3": 0.5}
    line = summarize(groups, pass_reward=1)
    assert {key: line[key] for key in expected} == pytest.approx(expected)
    assert (line["prompts"], line["unscored"]) == (4, 4)


def test_a_format_bonus_does_not_pass_for_accuracy():
    episodes = [Episode(reward=1.0, rewards={"accuracy": 0.0, "format": 1.0}) for _ in range(2)]
    line = summarize([Group(0, PromptRef(0, 0), Prompt("", []), 0, episodes)], 1, "accuracy")
    assert line["passes"] == {"accuracy": {"pass@1": 0, "pass@2": 0}, "format": {"pass@1": 1, "pass@2": 1}}
    assert (line["pass@1"], line["pass@2"]) == (0, 0)
