import random

import pytest

from grpo.monitor.collapse import Health
from grpo.types import Episode, Group, Prompt, PromptRef


def first_collapse(rewards, skipped=()):
    health = Health(rolls_back=True)
    for step, reward in enumerate(rewards, start=1):
        health.check({"step": step, "reward": reward, "staleness_max": 2, "skipped": step in skipped}, [], False)
        if health.collapse:
            return step, health.collapse.doubted_step
    return None


@pytest.mark.parametrize(("level", "gain", "noise"), [(0.02, 0, 0.02), (0.3, 0.5, 0.15), (0, 0, 1), (-200, 180, 20)])
def test_a_noisy_healthy_run_is_no_collapse(level, gain, noise):
    chance = random.Random(0)
    assert first_collapse(level + gain * step / 3000 + chance.gauss(0, noise) for step in range(3000)) is None


@pytest.mark.parametrize(("start", "top", "end"), [(0.2, 0.8, 0.1), (-200, -20, -190)])
def test_a_fall_is_found_within_ten_steps_and_dated_before_its_onset(start, top, end):
    chance = random.Random(0)
    levels = [start] * 20 + [top] * 30 + [end] * 30
    step, doubted = first_collapse(level + chance.gauss(0, (top - end) / 10) for level in levels)
    assert 51 < step <= 60
    assert 45 <= doubted <= 48


def test_scattered_skips_have_a_budget_too():
    assert first_collapse([1] * 300, skipped=range(10, 300, 10)) is None
    assert first_collapse([1] * 300, skipped=range(5, 300, 5)) == (55, 54)


def test_by_default_neither_an_old_jump_nor_one_lucky_step_is_a_collapse():
    earlier = [{"step": 1, "staleness_max": 0, "reward": 0.02, "drift": 3.5}]
    assert Health(True, earlier).collapse
    health = Health(True, earlier, is_asked_for=False)
    health.check({"step": 2, "staleness_max": 0, "reward": 0.02}, [], is_last=False)
    health.check_starved([Group(0, PromptRef(0, 0), Prompt("", []), 2, [Episode(reward=0.0)])])
    assert health.collapse is None
