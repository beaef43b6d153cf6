"""Decides when a group may start. It neither waits nor does I/O.

A group starts only if some step will have room for it before it is stale. That one rule is the back-pressure on the
generator, the bound on memory, and the bound on how far off-policy an episode can be.
"""

from collections.abc import Collection

from grpo.rollout.buffer import Batching, Buffer
from grpo.rollout.prompt_source import PromptSource
from grpo.rollout.task import RolloutRequest
from grpo.types import Group


class Dispatcher:
    def __init__(self, batching: Batching, source: PromptSource, buffer: Buffer) -> None:
        self.policy_version = buffer.step  # of the weights that the generator has
        self._batching, self._source, self._buffer = batching, source, buffer
        self._in_flight: dict[int, RolloutRequest] = {}

    @property
    def in_flight(self) -> Collection[RolloutRequest]:
        """Returns the groups that have started, and are not in the buffer yet."""
        return self._in_flight.values()

    @property
    def free_slots(self) -> int:
        """Returns how many groups may start now."""
        batching, buffer = self._batching, self._buffer
        if buffer.dropped_too_many or (batching.in_lockstep and self._in_flight):
            return 0
        steps_left = min(batching.last_step_for(self.policy_version), batching.steps) - buffer.step
        return steps_left * batching.groups_per_step - len(self._in_flight) - len(buffer.ready)

    def start_groups(self) -> list[RolloutRequest]:
        requests = [RolloutRequest(*self._source.take(), self.policy_version) for _ in range(self.free_slots)]
        self._in_flight |= {request.group_id: request for request in requests}
        return requests

    def finish(self, group: Group) -> None:
        del self._in_flight[group.id]
        self._buffer.put(group)
