"""The choice of tasks and prompts, with the real dispatcher and buffer, and a simulated clock."""

import random
from collections import Counter

import pytest

from grpo.rollout.buffer import Batching, Buffer
from grpo.rollout.dispatcher import Dispatcher
from grpo.rollout.mix import Mix
from grpo.rollout.prompt_source import Order, PromptSource
from grpo.types import DataState, Episode, Fate, Group, Prompt

SHARES = {"fast": 0.5, "slow": 0.2, "flat": 0.3}


def simulate(is_flat, steps, shares=SHARES, state=None, on_stale="wait", curriculum=False, epochs=None):
    """Returns the groups that got a fate, and the last state. Those of `slow` take ten times as long."""
    state = state or DataState()
    chance = random.Random(0)
    sources = {n: PromptSource(Order(range(50), 0, True, n), state.of(n), curriculum) for n in shares}
    batching = Batching(steps, 4, 2, on_stale, 64, 12)
    mix = Mix(sources, shares, state, 64, epochs)
    buffer = Buffer(batching, mix, state.step)
    dispatcher = Dispatcher(batching, mix, buffer)
    now = 0
    flying = {}  # when each request ends
    settled = []
    while buffer.step < steps:
        for request in dispatcher.start_groups():
            flying[request] = now + chance.uniform(0.5, 1.5) * (10 if request.ref.task == "slow" else 1)
        if batch := buffer.next_batch(dispatcher.in_flight):
            buffer.start_step(batch)
            groups, state = buffer.finish_step()
            settled += groups
            dispatcher.policy_version = buffer.step
        elif flying:
            request = min(flying, key=flying.get)
            now = flying.pop(request)
            episode = Episode(reward=0, fate=Fate.FLAT) if is_flat(request.ref) else Episode(reward=1, advantage=1)
            dispatcher.finish(Group(request.group_id, request.ref, Prompt("", []), request.policy_version, [episode]))
        else:
            return settled + buffer.dropped, state
    return settled, state


def trained(groups):
    return Counter(group.ref.task for group in groups if group.trainable)


def half_flat(ref):
    return ref.task == "flat" and ref.prompt_id % 2


@pytest.mark.parametrize("on_stale", ["wait", "drop", "keep"])
def test_the_weights_hold_among_the_trained_groups(on_stale):
    groups, _ = simulate(half_flat, 200, on_stale=on_stale)
    assert trained(groups) == pytest.approx({name: 800 * share for name, share in SHARES.items()}, rel=0.02)


def test_a_small_weight_holds_over_a_resume_at_every_step():
    counts = Counter()
    state = None
    shares = {"fast": 0.98, "rare": 0.02}
    for step in range(1, 101):
        groups, state = simulate(half_flat, step, shares, state)
        counts += trained(groups)
    assert counts == {"fast": 392, "rare": 8}


def test_a_task_that_is_always_flat_does_not_starve_the_others():
    groups, _ = simulate(lambda ref: ref.task == "flat", 200)
    assert trained(groups) == pytest.approx({"fast": 800 * 5 / 7, "slow": 800 * 2 / 7}, rel=0.02)
    assert len(groups) == pytest.approx(800 / 0.7, rel=0.05)


THIRTY = {f"task{n}": 1 / 30 for n in range(30)}


def test_the_weights_hold_for_many_tasks_of_which_half_are_mostly_flat():
    hard = set(list(THIRTY)[:15])
    chance = random.Random(1)
    groups, _ = simulate(lambda ref: ref.task in hard and chance.random() < 0.7, 300, THIRTY)
    assert trained(groups) == pytest.approx(dict.fromkeys(THIRTY, 40), abs=2)


def test_one_task_with_a_signal_fills_every_step_beside_29_flat_ones():
    groups, _ = simulate(lambda ref: ref.task != "task17", 50, THIRTY)
    assert trained(groups) == {"task17": 200}


def test_epochs_settle_each_prompt_that_many_times():
    groups, _ = simulate(half_flat, 1000, {"flat": 1.0}, epochs=3)
    assert Counter(group.ref.prompt_id for group in groups) == dict.fromkeys(range(50), 3)


def test_the_curriculum_puts_flat_prompts_off_for_longer_each_time_and_remembers_over_a_resume():
    def is_flat(ref):
        return ref.prompt_id % 5 and not (ref.prompt_id == 1 and ref.epoch >= 4)

    groups, state = simulate(is_flat, 20, {"fast": 1.0}, curriculum=True)
    groups += simulate(is_flat, 85, {"fast": 1.0}, state, curriculum=True)[0]
    epochs = {row: sorted(g.ref.epoch for g in groups if g.ref.prompt_id == row) for row in range(3)}
    assert (epochs[0][:5], epochs[1][:4], epochs[2]) == ([0, 1, 2, 3, 4], [0, 4, 5, 6], [0, 4, 12, 28])
    assert [g.put_off_epochs for g in groups if g.ref.prompt_id == 2] == [3, 7, 15, 31]
    assert len(groups) < len(simulate(is_flat, 85, {"fast": 1.0})[0]) / 2
