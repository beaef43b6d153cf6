"""The generator and the learner with images, against transformers' own processor and forward pass."""

import asyncio
import dataclasses

import pytest
import torch

from grpo.config import DataConfig, VisionConfig
from grpo.data.prompts import Prompts
from grpo.data.rendering import Encoder
from grpo.data.rows import read_data
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.protocol import Request
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.model.weights import WeightStream
from grpo.supervisor import Gate, Thread
from grpo.types import Episode
from tests.images.test_data import write_rows
from tests.learner.test_gradient import assert_same_gradient, make_learner
from tests.learner.test_sharding import flat, on_ranks
from tests.support import naive, tiny, vision

TRAINED = VisionConfig(train=True)
# The first two differ only in their pixels. The third has two images of other sizes, and the last none.
ROWS = [
    [vision.picture(0), "What is it?"],
    [vision.picture(1), "What is it?"],
    ["Is ", vision.picture(2, (20, 70)), " like\n", vision.picture(0), "?"],
    ["Say so."],
]


def prompts_of(folder, tmp_path, rows=ROWS):
    for number, picture in enumerate(pictures := [p for row in rows for p in row if not isinstance(p, str)]):
        picture.save(tmp_path / f"{number}.png")
    names = iter(f"{number}.png" for number in range(len(pictures)))
    lines = [
        {"prompt": "".join(p if isinstance(p, str) else "<image>" for p in row)}
        | {"images": [next(names) for p in row if not isinstance(p, str)]}
        for row in rows
    ]
    config, source = DataConfig(train=write_rows(tmp_path, lines)), Source.open(str(folder), vision=VisionConfig())
    prompts = Prompts(read_data(config).train, config, Encoder.of(source), None)
    return source, [prompts[row].model_input for row in range(len(rows))]


async def sampled(supervisor, source, prompts):
    """Returns a group of episodes for each prompt, all sampled in one batch."""
    setting = source, torch.float32, Devices(), Capacity(200, 12, 3, 4)
    async with (
        Thread("generator") as thread,
        EmbeddedGenerator.open(supervisor, thread, Gate(is_open=True), *setting) as it,
    ):
        await it.sync_weights(WeightStream.of(source.load(torch.float32)), 0)
        stops = frozenset([tiny.EOS])
        requests = [Request([], 3, 12, 1.0, stops, 10 * seed).with_prompt(one) for seed, one in enumerate(prompts)]
        groups = await asyncio.gather(*map(it.generate, requests))
    return [[Episode([c], advantage=a) for c, a in zip(group, (1.0, -0.3, -0.9), strict=True)] for group in groups]


def samples_of(groups):
    return [[dataclasses.replace(e.training_samples()[0], temperature=1.0) for e in group] for group in groups]


def naive_gap_and_backward(reference, groups, rows=ROWS):
    terms, gaps = [], []
    for row, group in zip(rows, groups, strict=True):
        for episode in group:
            [completion] = episode.completions
            gaps.append(reference.logprobs(row, completion.token_ids) - torch.tensor(completion.logprobs))
            terms.append(naive._clipped(gaps[-1].exp(), episode.advantage, 0.8, 1.28))
    (-torch.cat(terms).mean()).backward()
    return torch.cat(gaps).abs().mean().item()


@pytest.mark.parametrize("kind", vision.KINDS)
async def test_tokens_logprobs_and_gradient_are_the_naive_ones(kind, seeing, supervisor, tmp_path):
    (source, prompts), reference = prompts_of(seeing(kind), tmp_path), vision.Naive(seeing(kind))
    assert [one.token_ids for one in prompts] == [reference.inputs(row).input_ids[0].tolist() for row in ROWS]
    plain = source.tokenizer.encode(reference.text(ROWS[2]), add_special_tokens=False)
    assert source.vision.collapse(prompts[2]) == plain  # which is what vLLM takes
    groups = await sampled(supervisor, source, prompts)
    assert naive_gap_and_backward(reference, groups) < 1e-4
    for micro_batch_tokens in (4096, 60):
        learner = make_learner(seeing(kind), vision=TRAINED, context=200, micro_batch_tokens=micro_batch_tokens)
        assert learner.backward(samples_of(groups))["logprob_gap"] < 1e-4
        assert_same_gradient(learner, reference.model, 1e-4)

    # The comparison can fail: it does when two rows have each other's image.
    (swapped := vision.Naive(seeing(kind))).model.zero_grad()
    assert naive_gap_and_backward(swapped, groups[:2], ROWS[1::-1]) > 0.01
    learner.backward(samples_of(groups[:2]))
    with pytest.raises(AssertionError):
        assert_same_gradient(learner, swapped.model, 1e-2)


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3"])
async def test_a_sampled_placeholder_is_an_ordinary_token_and_a_frozen_tower_sees_an_image_once(
    kind, seeing, supervisor, tmp_path
):
    source, prompts = prompts_of(seeing(kind), tmp_path)
    groups = await sampled(supervisor, source, prompts)
    for group in groups:
        group[0].completions[0].token_ids[:2] = [source.vision.token_id, vision.PLACEHOLDER]
    learner, reference, passes = (
        make_learner(seeing(kind), context=200, micro_batch_tokens=1),
        vision.Naive(seeing(kind)),
        [],
    )
    learner.backward(samples_of([groups[0][:1]]))  # so that its check of itself is not counted
    learner.policy.root.model.get_encoder("image").register_forward_hook(lambda *_: passes.append(1))
    learner.backward(samples_of(groups))
    assert len(passes) == 2  # the images that it had not seen, though every episode is a micro-batch
    for name, parameter in reference.model.named_parameters():
        parameter.requires_grad = name in learner.policy.trained
    assert not any(parameter.requires_grad for parameter in reference.model.get_encoder("image").parameters())
    naive_gap_and_backward(reference, groups)
    assert_same_gradient(learner, reference.model, 1e-4)


def gradient(learner, groups):
    learner.backward(groups)
    return learner.ranks.all(learner.gradients)


@pytest.mark.parametrize("settings", [{"vision": TRAINED, "kl_coef": 0.1}, {"vision": VisionConfig(), "lora": {}}])
async def test_two_ranks_agree_with_one_though_only_one_has_an_image(settings, seeing, supervisor, tmp_path):
    source, prompts = prompts_of(folder := seeing("qwen3_vl"), tmp_path, [ROWS[0], ["Say so, " * 4]])
    groups = [group[:1] for group in samples_of(await sampled(supervisor, source, prompts))]
    one, two = (flat(on_ranks(size, folder, settings, gradient, groups)) for size in (1, 2))
    assert (one - two).norm() < 1e-4 * one.norm()
