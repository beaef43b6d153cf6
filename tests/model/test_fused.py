"""The faster norms, rotary embeddings and SwiGLU layers, against transformers' own."""

import copy
from collections import Counter

import pytest
import torch

from grpo.model import norms, rotary
from grpo.model.fused import fuse_layers
from tests.support import families

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# How many norms, rotated tensors and SwiGLU layers are switched.
SWITCHED = {
    "llama": (5, 4, 2),
    "qwen3": (9, 4, 2),
    "smollm3": (5, 2, 2),  # a layer without positions
    "phi3": (5, 4, 0),  # one projection for the gate and `up`
    "gemma2": (9, 4, 0),  # 1 is added to the norm's weight; GELU
    "glm4": (9, 0, 0),  # neighbours are rotated together
    "glm4_moe": (5, 4, 2),  # half of each head is rotated
    "gpt_oss": (5, 0, 0),  # cos and sin are half as wide
    "qwen3_5": (7, 2, 2),  # a gated norm stays
    "falcon_h1": (5, 4, 0),  # multipliers in the SwiGLU layer
}


def logits_of(model, rows):
    return model(torch.arange(10 * rows, device=model.device).view(rows, 10), use_cache=False).logits


def logits_and_gradients(model, rows=2):
    logits = logits_of(model, rows)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(logits.float().square().mean(), trained, allow_unused=True, retain_graph=True)
    return logits, torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


def steps_behind(tensor):
    """Counts the kinds of step in a tensor's backward pass."""
    seen = set()
    waiting = [tensor.grad_fn]
    while waiting:
        step = waiting.pop()
        if step and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return Counter(step.name() for step in seen)


def error(ours, exact):
    return (ours.float() - exact).norm() / exact.norm()


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_keeps_its_logits_and_gradients(name):
    model = families.model(name)
    other = copy.deepcopy(model)
    fuse_layers(model)
    logits, gradients = logits_and_gradients(model)
    own_logits, own_gradients = logits_and_gradients(other)
    assert error(logits, own_logits) < 1e-5
    assert error(gradients, own_gradients) < 1e-4
    ours = ("_RMSNormBackward", "_RotationBackward", "_GatingBackward")
    assert not steps_behind(own_logits).keys() & ours
    if name in SWITCHED:
        assert tuple(map(steps_behind(logits).__getitem__, ours)) == SWITCHED[name]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_bfloat16_is_as_close_to_float32_as_before(device, name):
    model = families.model(name).to(device, torch.bfloat16)
    rows = 20  # each CPU rounds in its own way, and over so many tokens that evens out
    exact = logits_and_gradients(copy.deepcopy(model).float(), rows)
    before = logits_and_gradients(model, rows)
    fuse_layers(model)
    after = logits_and_gradients(model, rows)
    for ours, theirs, expected in zip(after, before, exact, strict=True):
        assert error(ours, expected) < 1.3 * error(theirs, expected)
    with torch.no_grad():  # as the reference is run, whose KL term starts at 0
        assert torch.equal(logits_of(model, rows), after[0])


@pytest.mark.parametrize("is_trained", [True, False])
def test_the_norms_gradient_is_its_slope(is_trained):
    inputs = torch.randn(2, 6, 3, dtype=torch.float64).mT.requires_grad_()
    weight = torch.randn(6, dtype=torch.float64, requires_grad=is_trained)
    assert torch.autograd.gradcheck(norms.rms_norm, (inputs, weight, 0.1))


@pytest.mark.parametrize("width", [8, 4])
def test_the_rotations_gradient_is_its_slope(width):
    query, key = (torch.randn(2, 3, heads, 8).double().transpose(1, 2).requires_grad_() for heads in (2, 1))
    cos, sin = torch.randn(2, 1, 3, width, dtype=torch.float64)
    assert torch.autograd.gradcheck(rotary._rotate, (query, key, cos, sin))
    assert rotary._rotate(query, key, cos, sin)[0].stride() == query.stride()
