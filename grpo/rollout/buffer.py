"""Holds finished groups, and hands them to the learner in batches, oldest first. It neither waits nor does I/O."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from grpo.rollout.mix import Mix
from grpo.rollout.task import RolloutRequest
from grpo.types import DataState, Fate, Group

# With `keep`, the learner waits for a group that has taken this many times the usual number of steps. If that group
# never ends, no step does, and the stall watch names what it is stuck in.
_OVERDUE = 32


@dataclass(frozen=True)
class Batching:
    """Holds the settings that decide when a group may start, and which step may train on it."""

    steps: int
    groups_per_step: int
    max_staleness: int
    on_stale: Literal["wait", "drop", "keep"]
    max_dropped_groups: int  # in one step
    max_groups_in_flight: int
    in_lockstep: bool = False  # groups start only when none is in flight, so that timing decides nothing

    def last_step_for(self, policy_version: int) -> int:
        """Returns the last step that may train on a group from these weights."""
        steps = self.max_staleness + 1
        if self.on_stale == "keep":
            steps *= _OVERDUE
        return policy_version + steps


class Buffer:
    """Holds each finished group until the end of the step that trains on it or drops it."""

    def __init__(self, batching: Batching, mix: Mix, step: int) -> None:
        self.step = step  # the last one whose batch was taken
        self.ready: list[Group] = []
        self.batch: list[Group] = []  # that the learner is training on
        self.dropped: list[Group] = []  # since the last step ended
        self._batching = batching
        self._mix = mix
        self._dropped_for_good = 0  # which leaves out stale groups

    @property
    def is_starved(self) -> bool:
        """Says whether no more groups may start, so that the step must train on a short batch."""
        return self._dropped_for_good >= self._batching.max_dropped_groups or self._mix.is_used_up

    def put(self, group: Group) -> None:
        """Takes in a group that has its advantages."""
        self._mix.sources[group.ref.task].note_rewards(group)
        if group.trainable:
            self._keep_unless_stale(group)
        else:
            self.dropped.append(group)
            self._dropped_for_good += 1
            self._mix.settle(group)

    def next_batch(self, in_flight: Collection[RolloutRequest]) -> list[Group]:
        """Returns the oldest ready groups, or an empty list if the step must wait.

        The step waits for a slow group that must not be dropped, if the later steps would have no room for it.
        """
        size = self._batching.groups_per_step
        if len(self.ready) < size and (in_flight or not self.is_starved):
            return []
        self.ready.sort(key=lambda group: (self._may_drop(group), group.policy_version, group.id))
        if not self._later_steps_have_room_for([*self.ready[size:], *in_flight]):
            return []
        return self.ready[:size]

    def start_step(self, batch: list[Group]) -> None:
        """Starts the next step, on what `next_batch` has just returned."""
        self.batch = batch
        self.step += 1
        left = self.ready[len(batch) :]
        self.ready = []
        for group in left:
            self._keep_unless_stale(group)

    def finish_step(self) -> tuple[list[Group], DataState]:
        """Marks the batch as trained. Returns all groups that got a fate in this step, and where the data stands."""
        for group in self.batch:
            self._mix.settle(group)
            for episode in group.trainable:
                episode.fate = Fate.TRAINED
        groups = sorted(self.dropped + self.batch, key=lambda group: group.id)
        self.dropped = []
        self.batch = []
        self._dropped_for_good = 0
        return groups, self._mix.state(self.step)

    def _later_steps_have_room_for(self, groups: list[Group | RolloutRequest]) -> bool:
        """Says whether the steps after the next one can train in time on each of these groups that must be kept."""
        next_step = self.step + 1
        versions = sorted(group.policy_version for group in groups if not self._may_drop(group))
        for count, version in enumerate(versions, start=1):
            steps_left = self._batching.last_step_for(version) - next_step
            if count > steps_left * self._batching.groups_per_step:
                return False
        return True

    def _may_drop(self, group: Group | RolloutRequest) -> bool:
        """Allows one drop for a prompt in an epoch. Else one that is always slow would be sampled again without end."""
        return self._batching.on_stale == "drop" and not group.ref.attempt

    def _keep_unless_stale(self, group: Group) -> None:
        """Drops a group whose last step has begun. `next_batch` has left room for those that it must keep."""
        if self._batching.last_step_for(group.policy_version) > self.step:
            self.ready.append(group)
            return
        for episode in group.episodes:
            episode.fate = Fate.STALE
        self.dropped.append(group)
        self._mix.sources[group.ref.task].retry(group.id)
