"""A state machine over dispatching, drops, failures, steps, loads and resumes, in any order."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from grpo.rollout.buffer import Batching, Buffer
from grpo.rollout.dispatcher import Dispatcher
from grpo.rollout.mix import Mix
from grpo.rollout.prompt_source import Order, PromptSource
from grpo.types import DataState, Episode, Fate, Group, Prompt

ORDER = Order(range(5), seed=0, shuffle=True, task="train")


def parts(batching, state):
    mix = Mix({"train": PromptSource(ORDER, state.of("train"))}, {"train": 1.0}, state, batching.max_dropped_groups)
    buffer = Buffer(batching, mix, state.step)
    return Dispatcher(batching, mix, buffer), buffer


def sampled(request, fate=None, version=None):
    episode = Episode(fate=fate)
    return Group(
        request.group_id, request.ref, Prompt("", []), request.policy_version if version is None else version, [episode]
    )


class Flow(RuleBasedStateMachine):
    @initialize(
        groups=st.integers(1, 3),
        staleness=st.integers(0, 3),
        on_stale=st.sampled_from(["wait", "drop", "keep"]),
        limit=st.sampled_from([1, 2, 100]),
        dropped=st.sampled_from([1, 3, 64]),
        steps=st.sampled_from([3, 100]),
    )
    def configure(self, groups, staleness, on_stale, dropped, steps, limit):
        self.batching = Batching(steps, groups, staleness, on_stale, dropped, limit)
        self.size = groups
        self.staleness = staleness
        self.steps = steps
        self.waits = on_stale != "drop"
        self.oldest = 32 * (staleness + 1) - 1 if on_stale == "keep" else staleness
        self.limit = limit
        self.saved = DataState(), Counter()
        self.resume()

    def next_batch(self):
        return self.buffer.next_batch(self.dispatcher.in_flight)

    def exhausted(self):
        return self.buffer.is_starved and not self.flying

    @rule()
    def resume(self):
        self.state, settled = self.saved
        self.settled = settled.copy()
        self.dispatcher, self.buffer = parts(self.batching, self.state)
        self.flying = []
        self.batch = []

    @rule()
    def checkpoint(self):
        self.saved = self.state, self.settled.copy()

    @rule()
    def admit_all(self):
        self.flying += self.dispatcher.start_groups()

    @precondition(lambda self: self.flying)
    @rule(pick=st.integers(0, 11), fate=st.sampled_from([None] * 4 + [Fate.FLAT, Fate.FAILED]), late=st.booleans())
    def arrive(self, pick, fate, late):
        """With `late`, the generator got to it only after a newer load."""
        request = self.flying.pop(-1 - pick % len(self.flying))
        self.dispatcher.finish(sampled(request, fate, self.dispatcher.policy_version if late else None))

    @rule(stragglers=st.integers(0, 6), load=st.booleans())
    def hurry(self, stragglers, load):
        """Runs ahead of the oldest groups, so that a short sequence of rules reaches the bound."""
        for _ in range(4):
            self.admit_all()
            while len(self.flying) > stragglers:
                self.arrive(0, None, False)
            if not self.batch and self.next_batch():
                self.take()
            if self.batch:
                self.finish_step()
            if load:
                self.load()

    @precondition(lambda self: not self.batch and self.next_batch())
    @rule()
    def take(self):
        self.batch = self.next_batch()
        self.buffer.start_step(self.batch)
        assert len(self.batch) == self.size or self.exhausted()
        assert self.buffer.step <= self.steps
        assert all(0 <= self.buffer.step - 1 - group.policy_version <= self.oldest for group in self.batch)

    @precondition(lambda self: self.batch)
    @rule()
    def finish_step(self):
        groups, self.state = self.buffer.finish_step()
        self.batch = []
        for group in groups:
            assert group.episodes[0].fate is not None
            if group.episodes[0].fate is Fate.STALE:
                assert not self.waits
                assert group.ref.attempt == 0  # so a prompt is sampled at most twice
            else:
                self.settled[group.ref.epoch, group.ref.prompt_id] += 1

    @rule()
    def load(self):
        self.dispatcher.policy_version = self.state.step

    @invariant()
    def each_drawn_prompt_is_settled_or_remembered_once(self):
        drawn = Counter((ref.epoch, ref.prompt_id) for ref in map(ORDER, range(self.state.of("train").drawn)))
        assert self.settled + Counter((ref.epoch, ref.prompt_id) for ref in self.state.of("train").unsettled) == drawn

    @invariant()
    def memory_is_bounded(self):
        slots = (self.staleness + 1) * self.size
        assert len(self.dispatcher.in_flight) == len(self.flying) <= self.limit
        assert len(self.dispatcher.in_flight) + len(self.buffer.ready) <= slots
        assert len(self.state.of("train").unsettled) <= 2 * slots

    @invariant()
    def no_slot_is_lost(self):
        buffer = self.buffer
        if (
            not self.batch
            and self.dispatcher.policy_version == buffer.step
            and len(buffer.dropped) < self.batching.max_dropped_groups
        ):
            steps_ahead = min(self.staleness + 1, self.steps - buffer.step)
            room = steps_ahead * self.size - len(buffer.ready)
            assert self.dispatcher.free_slots + len(self.flying) == min(room, self.limit)

    @invariant()
    def something_can_always_happen(self):
        buffer = self.buffer
        at_work = self.flying or self.batch or self.dispatcher.policy_version < self.state.step
        over = buffer.step == self.steps or (self.exhausted() and not buffer.ready)
        assert at_work or over or self.dispatcher.free_slots > 0 or self.next_batch()


TestFlow = Flow.TestCase
TestFlow.settings = settings(max_examples=300, stateful_step_count=40)


def test_the_learner_waits_when_slow_groups_would_overfill_their_last_step():
    dispatcher, buffer = parts(
        Batching(100, 1, max_staleness=2, on_stale="wait", max_dropped_groups=64, max_groups_in_flight=3), DataState()
    )
    first, second, third = dispatcher.start_groups()
    dispatcher.finish(sampled(first))
    buffer.start_step(buffer.next_batch(dispatcher.in_flight))
    buffer.finish_step()
    dispatcher.policy_version = 1
    dispatcher.finish(sampled(*dispatcher.start_groups()))
    # Both slow groups are due by step 3, so one of them must go into step 2.
    assert buffer.next_batch(dispatcher.in_flight) == []
    dispatcher.finish(sampled(third))
    assert [group.id for group in buffer.next_batch(dispatcher.in_flight)] == [third.group_id]
    assert second.policy_version == 0


def test_with_keep_steps_go_on_past_a_slow_group_until_it_is_overdue():
    dispatcher, buffer = parts(Batching(1000, 1, 1, "keep", 64, 2), DataState())
    slow, other = dispatcher.start_groups()
    dispatcher.finish(sampled(other))
    while batch := buffer.next_batch(dispatcher.in_flight):
        buffer.start_step(batch)
        buffer.finish_step()
        dispatcher.policy_version = buffer.step
        dispatcher.finish(sampled(*dispatcher.start_groups()))
    assert (buffer.step, len(buffer.ready)) == (63, 1)
    dispatcher.finish(sampled(slow))
    assert [group.id for group in buffer.next_batch(dispatcher.in_flight)] == [slow.group_id]
