"""Hands out a task's prompts in order, and remembers each one until it is settled: trained or dropped for good."""

from collections import deque
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from grpo.types import ONLY_TASK, DataState, Group, PromptRef

_MOST_PUT_OFF = 200_000  # prompts that the curriculum remembers
_LONGEST_STREAK = 4  # which puts a prompt off for 31 epochs


class Order:
    """Gives the nth prompt of a run, as a pure function of the seed."""

    def __init__(self, prompt_ids: ArrayLike, seed: int, shuffle: bool, task: str = ONLY_TASK) -> None:
        self.task = task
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
        return PromptRef(epoch, int(self._epoch_ids[index]), task=self.task)


class PromptSource:
    def __init__(self, order: Order, state: DataState, curriculum: bool = False) -> None:
        self.order, self.drawn, self.to_retry = order, state.drawn, deque(state.unsettled)
        self.unsettled: dict[int, PromptRef] = {}  # by group id
        self.best_reward, self.worst_reward = state.best_reward, state.worst_reward
        self._epoch_size, self._curriculum = state.epoch_size, curriculum
        self._put_off = dict(state.put_off) if curriculum else {}
        self.skipped = 0  # by the curriculum, since the last step

    def take(self, group_id: int) -> PromptRef | None:
        """Returns the next prompt, or None if it is put off. Those that a resume or a stale group left come first."""
        if self.to_retry:
            ref = self.to_retry.popleft()
        else:
            if not self.drawn % (size := len(self.order)) and len(self._put_off) >= size:  # whole epochs are put off
                self.drawn = max(self.drawn, size * min(epoch for _, epoch in self._put_off.values()) - 1)
            ref, self.drawn = self.order(self.drawn), self.drawn + 1
            if ref.epoch < self._put_off.get(ref.prompt_id, (0, 0))[1]:
                self.skipped += 1
                return None
        self.unsettled[group_id] = ref
        return ref

    def note_rewards(self, group: Group) -> None:
        if rewards := [episode.reward for episode in group.episodes if episode.reward is not None]:
            rewards += [known for known in (self.best_reward, self.worst_reward) if known is not None]
            self.best_reward, self.worst_reward = max(rewards), min(rewards)

    def settle(self, group: Group) -> None:
        ref = self.unsettled.pop(group.id)
        streak, _ = self._put_off.pop(ref.prompt_id, (0, 0))
        if self._curriculum and group.is_flat and len(self._put_off) < _MOST_PUT_OFF:
            streak = min(streak + 1, _LONGEST_STREAK)
            group.put_off_epochs = 2 ** (streak + 1) - 1
            self._put_off[ref.prompt_id] = streak, ref.epoch + 1 + group.put_off_epochs

    def retry(self, group_id: int) -> None:
        """Hands the group's prompt out again, with another seed."""
        ref = self.unsettled.pop(group_id)
        self.to_retry.append(replace(ref, attempt=ref.attempt + 1))

    def state(self) -> DataState:
        return DataState(
            drawn=self.drawn,
            unsettled=(*self.unsettled.values(), *self.to_retry),
            best_reward=self.best_reward,
            worst_reward=self.worst_reward,
            epoch_size=self._epoch_size,
            put_off=self._put_off.copy(),
        )
