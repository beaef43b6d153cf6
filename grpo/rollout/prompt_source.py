"""Hands out the data's prompts in order, and remembers each one until it is settled: trained or dropped for good."""

from collections import deque
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from grpo.types import DataState, PromptRef


class Order:
    """Gives the nth prompt of a run, as a pure function of the seed."""

    def __init__(self, prompt_ids: ArrayLike, seed: int, shuffle: bool) -> None:
        self._prompt_ids = np.asarray(prompt_ids)
        self._seed, self._shuffle = seed, shuffle
        self._epoch, self._epoch_ids = -1, self._prompt_ids

    def __len__(self) -> int:
        return len(self._prompt_ids)

    def __call__(self, drawn: int) -> PromptRef:
        epoch, index = divmod(drawn, len(self))
        if self._shuffle and epoch != self._epoch:
            # numpy keeps a bit generator's raw stream the same in every version, unlike `permutation`.
            keys = np.random.PCG64([self._seed, epoch]).random_raw(len(self))
            self._epoch, self._epoch_ids = epoch, self._prompt_ids[np.argsort(keys, kind="stable")]
        return PromptRef(epoch, int(self._epoch_ids[index]))


class PromptSource:
    def __init__(self, order: Order, state: DataState) -> None:
        self._order, self._epoch_size = order, state.epoch_size
        self._drawn, self._next_group_id = state.drawn, state.next_group_id
        self._unsettled: dict[int, PromptRef] = {}  # by group id
        self._to_retry = deque(state.unsettled)

    def take(self) -> tuple[int, PromptRef]:
        """Returns a new group's id and its prompt. Prompts that a resume or a stale group has left come first."""
        if self._to_retry:
            ref = self._to_retry.popleft()
        else:
            ref, self._drawn = self._order(self._drawn), self._drawn + 1
        group_id, self._next_group_id = self._next_group_id, self._next_group_id + 1
        self._unsettled[group_id] = ref
        return group_id, ref

    def settle(self, group_id: int) -> None:
        del self._unsettled[group_id]

    def retry(self, group_id: int) -> None:
        """Hands the group's prompt out again, with another seed."""
        ref = self._unsettled.pop(group_id)
        self._to_retry.append(replace(ref, attempt=ref.attempt + 1))

    def state(self, step: int) -> DataState:
        unsettled = (*self._unsettled.values(), *self._to_retry)
        return DataState(step, self._drawn, unsettled, self._next_group_id, epoch_size=self._epoch_size)
