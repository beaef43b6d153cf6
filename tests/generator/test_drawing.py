from types import SimpleNamespace

import pytest
import torch

from grpo.generator.embedded.sampling import Sequence, extend
from grpo.generator.protocol import Request


@pytest.mark.parametrize("vocabulary", [1024, 1000, 1001])
def test_a_token_is_drawn_where_the_running_sum_passes_the_random_number(vocabulary):
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    for impossible in (slice(0, 130), slice(250, 520), slice(890, None)):  # whole blocks, and parts of them
        logits[impossible] = -torch.inf
    probabilities = (logits.double() / 0.7).softmax(0)
    possible = probabilities.nonzero()[:, 0].tolist()
    middles = (probabilities.cumsum(0) - probabilities / 2)[possible].tolist()
    request = Request([1], samples=1, max_new_tokens=1, temperature=0.7, stop_ids=frozenset(), seed=0)
    sequences = [Sequence(request, SimpleNamespace(random=lambda u=u: u), None) for u in [0, *middles, 1 - 1e-16]]

    extend(sequences, logits.expand(len(sequences), -1))

    tokens = [sequence.token_ids[0] for sequence in sequences]
    assert tokens == [possible[0], *possible, possible[-1]]
    logprobs = [sequence.logprobs[0] for sequence in sequences]
    assert logprobs == pytest.approx(probabilities[tokens].log().tolist(), abs=1e-5)
