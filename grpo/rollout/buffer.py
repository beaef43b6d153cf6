"""The one account of every prompt, from its admission to its fate. It neither waits nor does I/O.

Step n trains the weights of version n - 1. A group sampled at version v is therefore due by step
v + max_staleness + 1, and each step has room for groups_per_step groups. `admit` hands out no more
places than the steps up to that one have left, and `take` never leaves more groups due by a step than
there is room for. Together they are the back-pressure, the memory bound and the off-policy bound.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from grpo.config.root import Config
from grpo.types import DataState, Fate, Group, PromptRef


@dataclass(frozen=True)
class RolloutRequest:
    """Leave to sample one group."""

    group_id: int
    ref: PromptRef
    version: int


class Buffer:
    def __init__(self, config: Config, order: Callable[[int], PromptRef], position: DataState) -> None:
        self.version = position.step  # of the weights that the generator has loaded
        self.step = position.step  # the last one whose batch was taken
        self.settled: list[Group] = []  # since the last step's boundary
        self.best_reward, self.worst_reward = position.best_reward, position.worst_reward
        self._config, self._order = config, order
        self._drawn, self._next_group_id = position.drawn, position.next_group_id
        self._again, self._epoch_size = deque(position.unsettled), position.epoch_size
        self._sampling: dict[int, RolloutRequest] = {}
        self._ready: list[Group] = []
        self._batch: list[Group] = []
        self._dropped = 0  # since the last step's boundary; stale groups don't count

    @property
    def sampling(self) -> int:
        return len(self._sampling)

    @property
    def ready(self) -> int:
        return len(self._ready)

    @property
    def training(self) -> int:
        return len(self._batch)

    @property
    def free_slots(self) -> int:
        if self._dropped >= self._config.max_dropped_groups:
            return 0
        steps_left = min(self._due(self.version), self._config.learner.steps) - self.step
        return steps_left * self._config.learner.groups_per_step - self.sampling - self.ready

    @property
    def exhausted(self) -> bool:
        """No more dropped groups may be replaced, and none is on its way."""
        return self._dropped >= self._config.max_dropped_groups and not self._sampling

    def admit(self) -> RolloutRequest | None:
        if self.free_slots <= 0:
            return None
        if self._again:
            ref = self._again.popleft()
        else:
            ref, self._drawn = self._order(self._drawn), self._drawn + 1
        request = self._sampling[self._next_group_id] = RolloutRequest(self._next_group_id, ref, self.version)
        self._next_group_id += 1
        return request

    def put(self, group: Group) -> None:
        """Takes in a group that has been sampled, scored and judged."""
        del self._sampling[group.id]
        if rewards := [episode.reward for episode in group.episodes if episode.reward is not None]:
            rewards += [known for known in (self.best_reward, self.worst_reward) if known is not None]
            self.best_reward, self.worst_reward = max(rewards), min(rewards)
        if group.trainable:
            self._ready.append(group)
            self._drop_stale()
        else:
            self.settled.append(group)
            self._dropped += 1

    def next_batch(self) -> list[Group]:
        """The oldest groups, if the next step may start on them. It is short only when `exhausted`."""
        size = self._config.learner.groups_per_step
        if len(self._ready) < size and not self.exhausted:
            return []
        self._ready.sort(key=lambda group: (group.policy_version, group.id))
        if self._config.rollout.on_stale == "wait":
            left = [group.policy_version for group in self._ready[size:]]
            left += [request.version for request in self._sampling.values()]
            for count, version in enumerate(sorted(left), start=1):
                if count > (self._due(version) - (self.step + 1)) * size:
                    return []
        return self._ready[:size]

    def take(self) -> list[Group]:
        """Starts the next step, on `next_batch`."""
        self._batch = self.next_batch()
        assert self._batch, "take() needs a next_batch()"
        del self._ready[: len(self._batch)]
        self.step += 1
        self._drop_stale()
        return self._batch

    def finish_step(self) -> tuple[list[Group], DataState]:
        """Marks the batch trained, and draws the step's boundary: what it settled, and what is left."""
        for group in self._batch:
            for episode in group.trainable:
                episode.fate = Fate.TRAINED
        settled = sorted(self.settled + self._batch, key=lambda group: group.id)
        self.settled, self._batch, self._dropped = [], [], 0
        open_groups = [(group.id, group.ref) for group in self._ready]
        open_groups += [(request.group_id, request.ref) for request in self._sampling.values()]
        unsettled = (*(ref for _, ref in sorted(open_groups)), *self._again)
        return settled, DataState(
            self.step,
            self._drawn,
            unsettled,
            self._next_group_id,
            self.best_reward,
            self.worst_reward,
            self._epoch_size,
        )

    def _due(self, version: int) -> int:
        return version + self._config.rollout.max_staleness + 1

    def _drop_stale(self) -> None:
        """Finds nothing under `on_stale: wait`, where `next_batch` leaves room for every group."""
        stale = [group for group in self._ready if self._due(group.policy_version) <= self.step]
        for group in stale:
            for episode in group.episodes:
                episode.fate = Fate.STALE
            self._again.append(replace(group.ref, attempt=group.ref.attempt + 1))
        if stale:
            self.settled += stale
            self._ready = [group for group in self._ready if group.trainable]
