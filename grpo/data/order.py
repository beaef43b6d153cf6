"""Gives the order of the prompts, as a pure function of the seed and the number of prompts drawn so far."""

import numpy as np
from numpy.typing import ArrayLike

from grpo.types import PromptRef


class Order:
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
