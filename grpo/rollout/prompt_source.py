"""Hands out a task's prompts in order, and remembers each one until it is settled: trained or dropped for good."""

from collections import deque
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from grpo.types import Group, PromptRef, TaskPosition

_MOST_PUT_OFF = 200_000  # prompts that the curriculum remembers
_LONGEST_STREAK = 4  # which puts a prompt off for 31 epochs


class Order:
    """Gives the nth prompt of a run, as a pure function of the seed."""

    def __init__(self, prompt_ids: ArrayLike, seed: int, shuffle: bool, task: str = "") -> None:
        self.task = task
        self._prompt_ids = np.asarray(prompt_ids)
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = -1  # the one whose order is in `_epoch_ids`
        self._epoch_ids = self._prompt_ids

    def __len__(self) -> int:
        return len(self._prompt_ids)

    def __call__(self, drawn: int) -> PromptRef:
        epoch, index = divmod(drawn, len(self))
        if self._shuffle and epoch != self._epoch:
            # numpy keeps a bit generator's raw stream the same in every version, unlike `permutation`.
            keys = np.random.PCG64([self._seed, epoch]).random_raw(len(self))
            self._epoch = epoch
            self._epoch_ids = self._prompt_ids[np.argsort(keys, kind="stable")]
        return PromptRef(epoch, int(self._epoch_ids[index]), task=self.task)


class PromptSource:
    """Hands out one task's prompts. With a curriculum, it puts off those whose groups were flat."""

    def __init__(
        self, order: Order, position: TaskPosition, curriculum: bool = False, passed_over: frozenset[int] = frozenset()
    ) -> None:
        """The prompts that are `passed_over` have a place in the order, but are never handed out."""
        self.order = order
        self._passed_over = passed_over
        self.drawn = position.drawn
        self.to_retry = deque(ref for ref in position.unsettled if ref.prompt_id not in passed_over)
        self.unsettled: dict[int, PromptRef] = {}  # by group id
        self.best_reward = position.best_reward
        self.worst_reward = position.worst_reward
        self.skipped = 0  # by the curriculum, since the last step
        self._epoch_size = position.epoch_size
        self._curriculum = curriculum
        put_off = position.put_off if curriculum else {}
        self._put_off = {prompt_id: put_off[prompt_id] for prompt_id in put_off.keys() - passed_over}

    def take(self, group_id: int) -> PromptRef | None:
        """Returns the next prompt, or None if it is skipped. Those that a resume or a stale group left come first."""
        ref = self.to_retry.popleft() if self.to_retry else self._draw()
        if ref:
            self.unsettled[group_id] = ref
        return ref

    def note_rewards(self, group: Group) -> None:
        rewards = [episode.reward for episode in group.episodes] + [self.best_reward, self.worst_reward]
        known = [reward for reward in rewards if reward is not None]
        self.best_reward = max(known, default=None)
        self.worst_reward = min(known, default=None)

    def settle(self, group: Group) -> None:
        """Takes a group that has been trained on, or is dropped for good."""
        ref = self.unsettled.pop(group.id)
        flat_in_a_row, _ = self._put_off.pop(ref.prompt_id, (0, 0))
        if self._curriculum and group.is_flat and len(self._put_off) < _MOST_PUT_OFF:
            flat_in_a_row = min(flat_in_a_row + 1, _LONGEST_STREAK)
            group.put_off_epochs = 2 ** (flat_in_a_row + 1) - 1
            self._put_off[ref.prompt_id] = (flat_in_a_row, ref.epoch + 1 + group.put_off_epochs)

    def retry(self, group_id: int) -> None:
        """Hands the group's prompt out again, with another seed."""
        ref = self.unsettled.pop(group_id)
        self.to_retry.append(replace(ref, attempt=ref.attempt + 1))

    def position(self, surplus: float) -> TaskPosition:
        return TaskPosition(
            drawn=self.drawn,
            unsettled=(*self.unsettled.values(), *self.to_retry),
            best_reward=self.best_reward,
            worst_reward=self.worst_reward,
            epoch_size=self._epoch_size,
            put_off=self._put_off.copy(),
            surplus=surplus,
        )

    def _draw(self) -> PromptRef | None:
        size = len(self.order)
        is_all_put_off = len(self._put_off) >= size - len(self._passed_over)
        if self.drawn % size == 0 and is_all_put_off:
            first_return = min(epoch for _, epoch in self._put_off.values())
            self.drawn = max(self.drawn, size * first_return - 1)
        ref = self.order(self.drawn)
        self.drawn += 1
        if ref.prompt_id in self._passed_over:
            return None
        _, returns_in_epoch = self._put_off.get(ref.prompt_id, (0, 0))
        if ref.epoch < returns_in_epoch:
            self.skipped += 1
            return None
        return ref
