import pytest

from grpo.monitor.symptoms import TaskHistory


def step(spread=0.0, **rewards):
    """A task's part of a step, in which each reward has the weight 1. Without a spread, every group is flat."""
    total = sum(rewards.values())
    return {
        "reward": total,
        "reward_max": total,
        "rewards": rewards,
        "spreads": dict.fromkeys(rewards, spread),
        "flat_share": 0.0 if spread else 1.0,
        "completion_tokens": 100,
    }


def history_of(lines, **settings):
    history = TaskHistory(**settings)
    for line in lines:
        history.add(line)
    return history


def messages(lines, **settings):
    return {symptom.name: symptom.message for symptom in history_of(lines, **settings).symptoms()}


@pytest.mark.parametrize(
    ("rewards", "name", "words"),
    [
        ({"right": 1, "form": 1}, "mastered", "the mean reward is 2, the best is 2"),
        ({"right": 1, "too_long": 0}, "mastered", "are mastered"),
        ({"right": 0, "form": 1}, "constant_reward", "right is always 0, so it teaches nothing"),
        ({"right": 0.5}, "constant_reward", "can be removed"),
    ],
)
def test_one_sample_of_flat_groups_is_judged_but_one_step_is_not(rewards, name, words):
    found = messages([step(**rewards)], penalties={"too_long"}, is_sample=True)
    assert list(found) == [name]
    assert words in found[name]
    assert messages([step(**rewards)], penalties={"too_long"}) == {}


@pytest.mark.parametrize(("top", "is_solved"), [(1.0, True), (0.1, False)])
def test_a_task_is_not_mastered_at_a_score_for_the_form_alone(top, is_solved):
    history = history_of([step(top, right=top / 2)] * 10 + [step(right=top)] * 10)
    assert [symptom.name for symptom in history.symptoms()] == (["mastered"] if is_solved else [])
    assert history.is_nearly_solved == is_solved


def test_a_small_bonus_beside_full_marks_does_not_hide_mastery():
    history = history_of([step(1, right=0.5, form=0.02)] * 10 + [step(right=1, form=0.02)] * 10)
    assert history.is_mastered
    assert history.is_nearly_solved


def test_a_reward_that_rises_at_the_cost_of_another_is_named():
    found = messages([step(1, right=0.6, form=0.2)] * 10 + [step(1, right=0.1, form=0.9)] * 10)
    assert list(found) == ["reward_conflict"]
    assert "form has risen from 0.2 to 0.9, while right has fallen from 0.6 to 0.1" in found["reward_conflict"]
