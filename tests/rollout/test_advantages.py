from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.config import RolloutConfig
from grpo.rollout import drops
from grpo.rollout.advantages import advantages, compute_advantages
from grpo.rollout.scorer import Scorer
from grpo.types import Episode, Fate, Group, Prompt, PromptRef
from tests.support.parts import task_settings


@given(
    st.lists(st.integers(-1000, 1000), min_size=2, max_size=16).filter(lambda r: len(set(r)) > 1),
    st.sampled_from([1e-6, 1, 1e9]),
)
def test_advantages_are_the_standard_scores(rewards, scale):
    rewards = np.array(rewards) * scale
    assert advantages(rewards.tolist()) == pytest.approx((rewards - rewards.mean()) / rewards.std(ddof=1), abs=1e-9)


@pytest.mark.parametrize(
    "rewards", [[0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0], [float(np.float32(0.3)), 0.3], [0.1] * 7, [5.0], []]
)
def test_rounding_residue_gives_no_advantage(rewards):
    assert advantages(rewards) == [0] * len(rewards)


def judged(rewards, cut=(), **settings):
    episodes = [
        Episode(cut_by="a limit" if n in cut else None, reward=r, rewards={"low_ids": r}) for n, r in enumerate(rewards)
    ]
    compute_advantages(episodes, RolloutConfig(**settings))
    return episodes


@pytest.mark.parametrize(
    ("settings", "fates", "signs"),
    [
        ({"truncated": "keep"}, [None] * 3, [-1, -1, 1]),
        ({"truncated": "penalize", "truncated_reward": -9}, [None] * 3, [1, 1, -1]),
        ({"truncated": "mask"}, [None, None, Fate.TRUNCATED], [-1, -1, 1]),  # the cut one is in the baseline
        ({"truncated": "drop_group"}, [Fate.TRUNCATED] * 3, [-1, -1, 1]),
    ],
)
def test_truncation_policies(settings, fates, signs):
    episodes = judged([0, 1, 5], cut=[2], **settings)
    assert [episode.fate for episode in episodes] == fates
    assert [np.sign(episode.advantage) for episode in episodes] == signs


def test_an_unscored_episode_is_no_zero():
    assert [episode.fate for episode in judged([1, None, 1])] == [Fate.FLAT, Fate.FAILED, Fate.FLAT]


def test_a_cut_episode_without_a_score_gets_no_penalty_in_its_place():
    episodes = judged([None, 1], cut=[0, 1], truncated="penalize", truncated_reward=-1, drop_flat_groups=False)
    assert [(episode.reward, episode.fate) for episode in episodes] == [(None, Fate.FAILED), (-1, None)]


def test_flat_groups_can_be_kept():
    assert [(episode.fate, episode.advantage) for episode in judged([1, 1], drop_flat_groups=False)] == [(None, 0)] * 2


@pytest.mark.parametrize(
    ("levels", "best", "worst", "expected"),
    [
        ([1] * 7 + [0], 1, 0, True),
        ([5] * 8, 5, -9, True),
        ([0.1] * 8, 0.1, 0, False),  # it has only learned the form
        ([-2] * 8, -2, -9, False),
        ([1] * 8, 1, 1, True),
        ([0] * 8, 0, 0, False),
        ([0.2] * 8, 0.2, 0.2, False),
        ([0] * 8, 1, 0, False),
        ([0] * 8, 0, -1, False),  # it has only learned to avoid a penalty
        ([0, 1] * 4, 1, 0, False),
    ],
)
def test_mastery_is_told_from_failure(levels, best, worst, expected):
    groups = [Group(0, PromptRef(0, 0), Prompt("", []), 0, judged([level] * 4)) for level in levels]
    assert drops.mastered(groups, best, worst, {"low_ids": 1}) == expected


@pytest.mark.parametrize(("second", "expected"), [("length_penalty", True), ("math_answer", False)])
async def test_only_a_penalty_is_at_its_best_at_0(supervisor, paths, second, expected):
    groups = [Group(0, PromptRef(0, 0), Prompt("", []), 0, judged([1] * 4))]
    for episode in groups[0].episodes:
        episode.rewards[second] = 0
    scorer = Scorer(task_settings(rewards=["low_ids", second]), defaultdict(object), supervisor)
    weights = scorer.positive_weights
    assert drops.mastered(groups, 1, 0, weights) == drops.mastered(groups, 1, 1, weights) == expected
