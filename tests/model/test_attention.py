"""The layout for the GPU's kernel, as far as a CPU can check it. The `cuda` tests run the kernel itself."""

import itertools

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from grpo.model import attention, flash


def plain_varlen(query, key, value, query_starts, key_starts, longest_query, longest_key, **options):
    """What flash attention is documented to compute, after torch has checked the arguments of the real call."""
    arguments = (part.to("meta") for part in (query, key, value, query_starts, key_starts))
    assert key.shape == value.shape
    assert varlen_attn(*arguments, longest_query, longest_key, **options).shape == query.shape
    assert (longest_query, longest_key) == (query_starts.diff().max(), key_starts.diff().max())
    outputs = []
    grouped = options.get("enable_gqa", False)
    for own, seen in zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts), strict=True):
        q, k, v = (part[slice(*span)].transpose(0, 1) for part, span in ((query, own), (key, seen), (value, seen)))
        # Query i is at key i + offset, and sees `window_size[0]` keys to the left of that, or all for -1.
        left, right = options["window_size"]
        offset = k.shape[1] - q.shape[1]
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(offset + right)
        mask = mask if left == -1 else mask.triu(offset - left)
        outputs.append(
            scaled_dot_product_attention(q, k, v, mask, scale=options["scale"], enable_gqa=grouped).transpose(0, 1)
        )
    return torch.cat(outputs)


@pytest.mark.parametrize(("window", "value_size"), [(None, 8), (4, 8), (45, 8), (None, 6)])
def test_the_flash_layout_gives_what_the_bundles_give(monkeypatch, window, value_size):
    monkeypatch.setattr(flash, "varlen_attn", plain_varlen)
    blocks = attention.Blocks([5, 3, 40, 2, 1], [0, 5, 4, 0, 2], torch.device("cpu"), torch.float32)
    torch.manual_seed(0)
    parts = torch.randn(51, 6, 8), torch.randn(51, 2, 8), torch.randn(51, 2, value_size)
    scoring = attention.Scoring(0.3, window)
    torch.testing.assert_close(blocks._by_flash(flash._flash_2, *parts, scoring), blocks._by_bundles(*parts, scoring))


def test_the_flash_layout_keeps_no_copies_of_a_long_prompt_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(flash, "varlen_attn", plain_varlen)
    blocks = attention.Blocks([40, *[2] * 8], [0, *[40] * 8], torch.device("cpu"), torch.float32)
    torch.manual_seed(0)
    parts = [torch.randn(56, heads, 8, requires_grad=True) for heads in (6, 2, 2)]
    kept = []

    def keep(tensor):
        kept.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = blocks._by_flash(flash._flash_2, *parts, attention.Scoring(0.3))
    assert sum(tensor.numel() for tensor in kept) == sum(part.numel() for part in parts)
    expected = blocks._by_bundles(*parts, attention.Scoring(0.3))
    ours = torch.autograd.grad(output.square().sum(), parts)
    theirs = torch.autograd.grad(expected.square().sum(), parts)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def with_gradients(blocks, parts, scoring):
    leaves = [part.clone().requires_grad_() for part in parts]
    *inputs, sinks = leaves
    output = blocks._by_bundles(*inputs, attention.Scoring(0.3, *scoring[:2], sinks if scoring[2] else None))
    output.square().sum().backward()
    return output, [leaf.grad for leaf in leaves]


@pytest.mark.parametrize("scoring", [(None, None, False), (5, None, True), (30, 2.0, False)])
@pytest.mark.parametrize("has_an_image", [False, True])
def test_long_blocks_give_in_strips_what_they_give_whole(monkeypatch, scoring, has_an_image):
    """The three blocks that have a long prefix are one bundle, in which the shorter ones are padded."""
    blocks = attention.Blocks([30, 29, 22, 26, 2], [0, 30, 35, 28, 3], torch.device("cpu"), torch.float32)
    if has_an_image:
        blocks.see_each_other((torch.arange(109) > 4) & (torch.arange(109) < 20))
    torch.manual_seed(0)
    parts = torch.randn(109, 6, 8), torch.randn(109, 2, 8), torch.randn(109, 2, 4), torch.randn(6)
    whole = with_gradients(blocks, parts, scoring)
    monkeypatch.setattr(attention, "_MAX_KEPT_SCORES", 100)
    monkeypatch.setattr(attention, "_STRIP", 4)
    torch.testing.assert_close(with_gradients(blocks, parts, scoring), whole, atol=1e-4, rtol=1e-4)
