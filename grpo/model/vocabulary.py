"""Lets a teacher score a student whose embeddings have more rows.

Models of one family share a tokenizer, but pad their embeddings to different sizes. A student may sample one of its
padding ids, which stand for no text, and which its teacher does not have.
"""

import itertools
import math
from dataclasses import replace

from grpo.types import TrainingSample

_STAND_IN = 0


def within(sample: TrainingSample, vocabulary: int) -> TrainingSample:
    """Returns the sample with a stand-in for each id that a model with this many rows can't read."""
    return replace(sample, token_ids=[token if token < vocabulary else _STAND_IN for token in sample.token_ids])


def impossible_beyond(sample: TrainingSample, vocabulary: int, logprobs: list[float]) -> list[float]:
    """Returns the trained tokens' log-probabilities, with that of probability 0 wherever a stand-in was scored."""
    trained = itertools.compress(sample.token_ids, sample.loss_mask)
    return [logprob if token < vocabulary else -math.inf for token, logprob in zip(trained, logprobs, strict=True)]
