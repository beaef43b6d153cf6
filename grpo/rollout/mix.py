"""Decides which task's prompt starts next, so that the tasks' weights hold among the groups that are trained on.

It takes the task that is furthest behind its share, counting the groups on their way. A dropped group stops counting,
so a task that is often flat is sampled more, and a slow one just has more in flight.

Two rules keep flat tasks from starving the others:
- Once a step has dropped half of the groups that it may, it is filled from the tasks that last gave a signal. A task
  that falls behind by this catches up in later steps.
- A task that alone has had that many groups dropped in a row no longer falls behind, until one of them is trained on.
"""

import math
from collections import Counter

from grpo.rollout.prompt_source import PromptSource
from grpo.types import DataState, Group, PromptRef


class Mix:
    """Hands out the prompts of all tasks, and remembers where each task stands."""

    def __init__(
        self,
        sources: dict[str, PromptSource],
        shares: dict[str, float],
        state: DataState,
        max_dropped_groups: int,
        epochs: float | None = None,
    ) -> None:
        self.sources = sources
        self.shares = shares
        self._state = state
        self._next_group_id = state.next_group_id
        # Groups trained minus groups due by weight; negative when the task is behind.
        self._surplus = {name: state.of(name).surplus for name in sources}
        self._patience = max(max_dropped_groups // 2, 1)
        self._dropped_in_a_row = Counter[str]()  # by task
        self._dropped_in_this_step = 0
        rows = sum(len(source.order) for source in sources.values())
        self._draws = math.ceil(epochs * rows) if epochs else math.inf

    @property
    def is_used_up(self) -> bool:
        return not self._open_to_take()

    def take(self) -> tuple[int, PromptRef] | None:
        """Returns a new group's id and its prompt, or None if the epochs have no more."""
        while names := self._open_to_take():
            group_id = self._next_group_id
            if ref := self.sources[self._choose_among(names)].take(group_id):
                self._next_group_id += 1
                return group_id, ref
        return None

    def settle(self, group: Group) -> None:
        """Takes a group that has been trained on, or is dropped for good."""
        task = group.ref.task
        self.sources[task].settle(group)
        if group.trainable:
            self._dropped_in_a_row[task] = 0
            self._dropped_in_this_step = 0
        else:
            self._dropped_in_a_row[task] += 1
            self._dropped_in_this_step += 1
        if group.trainable or self._dropped_in_a_row[task] > self._patience:
            self._surplus[task] += 1
            for name, share in self.shares.items():
                self._surplus[name] -= share

    def state(self, step: int) -> DataState:
        """Returns where each task stands. One that the config no longer has keeps its place, in case it returns."""
        positions = {name: source.position(self._surplus[name]) for name, source in self.sources.items()}
        return DataState(step, self._next_group_id, self._state.tasks | positions)

    def _choose_among(self, names: list[str]) -> str:
        if self._dropped_in_this_step > self._patience:
            fewest = min(self._dropped_in_a_row[name] for name in names)
            names = [name for name in names if self._dropped_in_a_row[name] == fewest]
        on_their_way = 1 + sum(len(source.unsettled) for source in self.sources.values())

        def expected_surplus(name: str) -> float:
            return self._surplus[name] + len(self.sources[name].unsettled) - self.shares[name] * on_their_way

        return min(names, key=expected_surplus)

    def _open_to_take(self) -> list[str]:
        has_new = sum(source.drawn for source in self.sources.values()) < self._draws
        return [name for name, source in self.sources.items() if has_new or source.to_retry]
