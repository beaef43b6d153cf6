"""A state machine over admission, drops, failures, steps, loads and resumes, in any order."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from grpo.config.root import Config
from grpo.data.order import Order
from grpo.rollout.buffer import Buffer
from grpo.types import DataState, Episode, Fate, Group, Prompt

ORDER = Order(range(5), seed=0, shuffle=True)


def make_config(groups, staleness, on_stale="wait", dropped=64, steps=100):
    return Config(
        model={"name": "-"},
        data={"train": "-"},
        rewards=["-"],
        rollout={"max_staleness": staleness, "on_stale": on_stale, "max_dropped_groups": dropped},
        learner={"groups_per_step": groups, "steps": steps},
    )


def sampled(request, fate=None, version=None):
    episode = Episode([0], [0.0], [True], "stop", fate=fate)
    return Group(
        request.group_id, request.ref, Prompt("", []), request.version if version is None else version, [episode]
    )


class Flow(RuleBasedStateMachine):
    @initialize(
        groups=st.integers(1, 3),
        staleness=st.integers(0, 3),
        on_stale=st.sampled_from(["wait", "drop"]),
        dropped=st.sampled_from([1, 3, 64]),
        steps=st.sampled_from([3, 100]),
    )
    def configure(self, groups, staleness, on_stale, dropped, steps):
        self.config = make_config(groups, staleness, on_stale, dropped, steps)
        self.size, self.staleness, self.steps, self.waits = groups, staleness, steps, on_stale == "wait"
        self.saved = DataState(), Counter()
        self.resume()

    @rule()
    def resume(self):
        self.position, settled = self.saved
        self.settled, self.buffer = settled.copy(), Buffer(self.config, ORDER, self.position)
        self.flying, self.batch = [], []

    @rule()
    def checkpoint(self):
        self.saved = self.position, self.settled.copy()

    @rule()
    def admit_all(self):
        self.flying += iter(self.buffer.admit, None)

    @precondition(lambda self: self.flying)
    @rule(pick=st.integers(0, 11), fate=st.sampled_from([None] * 4 + [Fate.FLAT, Fate.FAILED]), late=st.booleans())
    def arrive(self, pick, fate, late):
        """With `late`, the generator got to it only after a newer load."""
        request = self.flying.pop(-1 - pick % len(self.flying))
        self.buffer.put(sampled(request, fate, self.buffer.version if late else None))

    @rule(stragglers=st.integers(0, 6), load=st.booleans())
    def hurry(self, stragglers, load):
        """Runs ahead of the oldest groups, so that a short sequence of rules reaches the bound."""
        for _ in range(4):
            self.admit_all()
            while len(self.flying) > stragglers:
                self.arrive(0, None, False)
            if not self.batch and self.buffer.next_batch():
                self.take()
            if self.batch:
                self.finish_step()
            if load:
                self.load()

    @precondition(lambda self: not self.batch and self.buffer.next_batch())
    @rule()
    def take(self):
        exhausted, self.batch = self.buffer.exhausted, self.buffer.take()
        assert len(self.batch) == self.size or exhausted
        assert self.buffer.step <= self.steps
        assert all(0 <= self.buffer.step - 1 - group.policy_version <= self.staleness for group in self.batch)

    @precondition(lambda self: self.batch)
    @rule()
    def finish_step(self):
        groups, self.position = self.buffer.finish_step()
        self.batch = []
        for group in groups:
            assert group.episodes[0].fate is not None
            if group.episodes[0].fate is Fate.STALE:
                assert not self.waits
            else:
                self.settled[group.ref.epoch, group.ref.prompt_id] += 1

    @rule()
    def load(self):
        self.buffer.version = self.position.step

    @invariant()
    def each_drawn_prompt_is_settled_or_remembered_once(self):
        drawn = Counter((ref.epoch, ref.prompt_id) for ref in map(ORDER, range(self.position.drawn)))
        assert self.settled + Counter((ref.epoch, ref.prompt_id) for ref in self.position.unsettled) == drawn

    @invariant()
    def memory_is_bounded(self):
        slots = (self.staleness + 1) * self.size
        assert self.buffer.sampling == len(self.flying)
        assert self.buffer.sampling + self.buffer.ready <= slots
        assert len(self.position.unsettled) <= 2 * slots

    @invariant()
    def no_slot_is_lost(self):
        buffer = self.buffer
        if not self.batch and buffer.version == buffer.step and len(buffer.settled) < self.config.max_dropped_groups:
            steps_ahead = min(self.staleness + 1, self.steps - buffer.step)
            assert buffer.free_slots + len(self.flying) + buffer.ready == steps_ahead * self.size

    @invariant()
    def something_can_always_happen(self):
        buffer = self.buffer
        at_work = self.flying or self.batch or buffer.version < self.position.step
        over = buffer.step == self.steps or (buffer.exhausted and not buffer.ready)
        assert at_work or over or buffer.free_slots > 0 or buffer.next_batch()


TestFlow = Flow.TestCase
TestFlow.settings = settings(max_examples=300, stateful_step_count=40)


def test_the_learner_waits_when_slow_groups_would_overfill_their_last_step():
    buffer = Buffer(make_config(groups=1, staleness=2), ORDER, DataState())
    first, second, third = iter(buffer.admit, None)
    buffer.put(sampled(first))
    buffer.take()
    buffer.finish_step()
    buffer.version = 1
    buffer.put(sampled(buffer.admit()))
    # Both slow groups are due by step 3, so one of them must go into step 2.
    assert buffer.next_batch() == []
    buffer.put(sampled(third))
    assert [group.id for group in buffer.take()] == [third.group_id]
    assert second.version == 0
