"""Chooses a source's rows by their hashes: those that repeat no prompt, and those that are held out."""

import logging

import numpy as np
from numpy.typing import NDArray

from grpo.data.dataset import Dataset
from grpo.errors import InputError

log = logging.getLogger(__name__)


def ids_in_use(dataset: Dataset, deduplicate: bool) -> NDArray[np.int64]:
    if not deduplicate:
        return np.arange(len(dataset.contents))
    _, firsts = np.unique(dataset.hashes.whole, return_index=True)
    ids = np.sort(firsts)
    log.info("%s: leaving out %s rows that repeat a prompt.", dataset.name, f"{len(dataset.contents) - len(ids):,}")
    return ids


def hashes_to_hold_out_by(dataset: Dataset) -> NDArray[np.uint64]:
    """Goes by the questions alone, so that showing the options moves no row, unless most rows share their question."""
    plain, whole, _ = dataset.hashes
    return plain if 2 * len(np.unique(plain)) > len(np.unique(whole)) else whole


def hold_out(hashes: NDArray[np.uint64], count: int, name: str) -> NDArray[np.int64]:
    """Returns the ids of the prompts with the lowest hashes: a fair sample that no seed or row order changes."""
    _, firsts = np.unique(hashes, return_index=True)
    if count >= len(firsts):
        raise InputError(
            f"data.holdout: {name} has {len(firsts):,} different prompts, so holding out {count:,} "
            "leaves none to train on. Lower it."
        )
    return np.sort(firsts[:count])
