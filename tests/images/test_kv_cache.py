"""A later call reuses the images that an earlier one has shown, and no other image in their place."""

import pytest
import torch

from grpo.generator.embedded.budget import Capacity
from grpo.generator.embedded.generator import EmbeddedGenerator
from grpo.generator.protocol import Request, Session
from grpo.model.placement import Devices
from grpo.model.shape import is_hybrid
from grpo.supervisor import Gate, Thread
from grpo.types import shared_length
from tests.generator.test_kv_cache import counting_tokens
from tests.images.test_gradient import prompts_of
from tests.support import vision

ROWS = [
    ["See ", vision.picture(0), "What is it?"],
    ["See ", vision.picture(1), "What is it?"],
    ["See ", vision.picture(0), "What is this? ", vision.picture(2, (20, 70)), "Say."],
    ["See ", vision.picture(0), "What is this? ", vision.picture(2, (20, 70)), "Tell."],
]


@pytest.mark.parametrize("kind", vision.KINDS)
async def test_calls_that_begin_with_the_same_images_sample_rightly(kind, seeing, supervisor, tmp_path):
    source, prompts = prompts_of(seeing(kind), tmp_path, ROWS)
    reference = vision.Naive(seeing(kind))
    request = Request([], 1, 3, 1.0, frozenset(), 0, Session())
    setting = source, torch.float32, Devices(), Capacity(400, 3, 1, 1, has_turns=True)
    async with (
        Thread("generator") as thread,
        EmbeddedGenerator.open(supervisor, thread, Gate(is_open=True), *setting) as generator,
    ):
        passes = counting_tokens(generator._model)
        for row, prompt in zip(ROWS, prompts, strict=True):
            [completion] = await generator.generate(request.with_prompt(prompt))
            expected = reference.logprobs(row, completion.token_ids)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    if not is_hybrid(source.config):  # a recurrent state can't go on from the middle of a history
        assert passes[-3] == len(prompts[3]) - shared_length(prompts[2].token_ids, prompts[3].token_ids)
