"""Decides when a group may start. It neither waits nor does I/O.

A group starts only if one of the next `max_staleness + 1` steps has room for it. That one rule is the back-pressure on
the generator and the bound on memory. It also makes `max_staleness` the most that groups lag behind on average.
"""

from collections.abc import Collection

from grpo.rollout.buffer import Batching, Buffer
from grpo.rollout.mix import Mix
from grpo.rollout.task import RolloutRequest
from grpo.types import Group


class Dispatcher:
    """Starts as many groups as there is room for, and knows which of them are in flight."""

    def __init__(self, batching: Batching, mix: Mix, buffer: Buffer) -> None:
        self.policy_version = buffer.step  # of the weights that the generator has
        self._batching = batching
        self._mix = mix
        self._buffer = buffer
        self._in_flight: dict[int, RolloutRequest] = {}

    @property
    def in_flight(self) -> Collection[RolloutRequest]:
        """Returns the groups that have started, and are not in the buffer yet."""
        return self._in_flight.values()

    @property
    def free_slots(self) -> int:
        """Returns how many groups may start now."""
        batching = self._batching
        buffer = self._buffer
        if buffer.is_starved or (batching.in_lockstep and self._in_flight):
            return 0
        last_step = min(self.policy_version + batching.max_staleness + 1, batching.steps)
        steps_left = last_step - buffer.step
        room = steps_left * batching.groups_per_step - len(buffer.ready)
        return min(room, batching.max_groups_in_flight) - len(self._in_flight)

    def start_groups(self) -> list[RolloutRequest]:
        requests = []
        for _ in range(self.free_slots):
            if taken := self._mix.take():
                group_id, ref = taken
                request = RolloutRequest(group_id, ref, self.policy_version)
                self._in_flight[group_id] = request
                requests.append(request)
        return requests

    def finish(self, group: Group) -> None:
        del self._in_flight[group.id]
        self._buffer.put(group)
