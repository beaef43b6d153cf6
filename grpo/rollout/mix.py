"""Decides which task's prompt starts next, so that the tasks' weights hold among the groups that are trained on.

It takes the task that is furthest behind its share, counting the groups on their way. A dropped group stops counting,
so a task that is often flat is sampled more, and a slow one just has more in flight.
"""

import math
from collections import Counter
from dataclasses import replace

from grpo.rollout.prompt_source import PromptSource
from grpo.types import DataState, Group, PromptRef


class Mix:
    def __init__(
        self,
        sources: dict[str, PromptSource],
        shares: dict[str, float],
        state: DataState,
        max_dropped_groups: int,
        epochs: float | None = None,
    ) -> None:
        self.sources, self.shares = sources, shares
        self._state, self._next_group_id = state, state.next_group_id
        self._leads = {name: state.of(name).lead for name in sources}
        # A task that is dropped this often in a row is sampled at its share, or it would starve the others.
        self._patience, self._dropped_in_a_row = max(max_dropped_groups // (2 * len(sources)), 1), Counter[str]()
        rows = sum(len(source.order) for source in sources.values())
        self._draws = math.ceil(epochs * rows) if epochs else math.inf

    @property
    def is_used_up(self) -> bool:
        return not self._open_to_take()

    def take(self) -> tuple[int, PromptRef] | None:
        """Returns a new group's id and its prompt, or None if the epochs have no more."""
        while names := self._open_to_take():
            on_their_way = 1 + sum(len(source.unsettled) for source in self.sources.values())
            leads = {n: self._leads[n] + len(self.sources[n].unsettled) - self.shares[n] * on_their_way for n in names}
            if ref := self.sources[min(leads, key=leads.__getitem__)].take(self._next_group_id):
                self._next_group_id += 1
                return self._next_group_id - 1, ref
        return None

    def settle(self, group: Group) -> None:
        """Takes a group that has been trained on, or is dropped for good."""
        self.sources[task := group.ref.task].settle(group)
        self._dropped_in_a_row[task] = 0 if group.trainable else self._dropped_in_a_row[task] + 1
        if group.trainable or self._dropped_in_a_row[task] > self._patience:
            self._leads = {name: lead + (name == task) - self.shares[name] for name, lead in self._leads.items()}

    def state(self, step: int) -> DataState:
        """Returns where each task stands. One that the config no longer has keeps its place, in case it returns."""
        state = replace(self._state, step=step, next_group_id=self._next_group_id)
        for name, source in self.sources.items():
            state = state.changed(name, replace(source.state(), lead=self._leads[name]))
        return state

    def _open_to_take(self) -> list[str]:
        has_new = sum(source.drawn for source in self.sources.values()) < self._draws
        return [name for name, source in self.sources.items() if has_new or source.to_retry]
