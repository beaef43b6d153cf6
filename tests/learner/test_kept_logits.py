import pytest
import torch

from grpo.learner import logprobs

TOKENS = 700
VOCABULARY = 5000  # four chunks, the last short


@pytest.mark.parametrize(("kept_columns", "computed_again"), [(0, 4), (2500, 2), (VOCABULARY, 0)])
def test_the_gradient_is_the_same_however_many_logits_are_kept(monkeypatch, kept_columns, computed_again):
    monkeypatch.setattr(logprobs, "_KEPT_ELEMENTS", kept_columns * TOKENS)
    torch.manual_seed(0)
    head = torch.nn.Linear(8, VOCABULARY)
    hidden = torch.randn(TOKENS, 8, requires_grad=True)
    targets = torch.randint(VOCABULARY, (TOKENS,))
    inputs = (hidden, head.weight, head.bias)
    expected = torch.autograd.grad(head(hidden).log_softmax(1)[range(TOKENS), targets].sum(), inputs)

    total = logprobs.chunked_logprobs(hidden, head, targets, logprobs.Scaling(1, None, 1))[0].sum()
    with torch.profiler.profile() as profile:
        first = torch.autograd.grad(total, inputs, retain_graph=True)
    second = torch.autograd.grad(total, inputs)  # the first has freed what was kept

    torch.testing.assert_close((first, second), (expected, expected), atol=1e-4, rtol=1e-4)
    assert [event.name for event in profile.events()].count("aten::linear") == computed_again
