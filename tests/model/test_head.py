"""A float32 head gives a bfloat16 model's logits unrounded, in the learner and in the generator."""

import pytest
import torch

from grpo.learner import logprobs
from grpo.model.head import float32_product, use_float32_head
from tests.support import tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_the_learners_logprobs_are_those_of_exact_logits(device):
    torch.manual_seed(0)
    head = torch.nn.Linear(64, 3000).to(device, torch.bfloat16)
    hidden = (10 * torch.randn(500, 64)).to(device, torch.bfloat16).requires_grad_()
    targets = torch.randint(3000, (500,)).to(device)
    logits = hidden.double() @ head.weight.double().T + head.bias.double()
    exact = logits.log_softmax(1)[range(500), targets]
    rounded, ours = (
        logprobs.chunked_logprobs(hidden, head, targets, logprobs.Scaling(1, None, 1, float32_head))[0]
        for float32_head in (False, True)
    )
    assert (ours - exact).abs().max() < 1e-3 < (rounded - exact).abs().mean()
    inputs = [hidden, *head.parameters()]
    gradients = torch.autograd.grad(ours.sum(), inputs)
    exact_gradients = torch.autograd.grad(exact.sum(), inputs)
    for found, wanted in zip(gradients, exact_gradients, strict=True):
        assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_the_generators_logits_are_exact_and_follow_tied_weights(device):
    model = tiny.model().to(device, torch.bfloat16)
    use_float32_head(model)
    embeddings = model.get_input_embeddings().weight.mul_(3)
    output = model(torch.tensor([[5, 6, 7]], device=device), output_hidden_states=True)
    torch.testing.assert_close(output.logits, (output.hidden_states[-1].double() @ embeddings.double().T).float())


def test_the_gpus_call_has_the_right_shape_and_type():
    hidden, weight = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(2, 3, 8), (5, 8)])
    product = float32_product(hidden, weight, None)
    assert (product.shape, product.dtype) == ((2, 3, 5), torch.float32)
