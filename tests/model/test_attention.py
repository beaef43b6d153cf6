"""The layout for the GPU's kernel, as far as a CPU can check it. The `cuda` tests run the kernel itself."""

import itertools

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from grpo.model import attention


def plain_varlen(query, key, value, query_starts, key_starts, longest_query, longest_key, **options):
    """What flash attention is documented to compute, after torch has checked the arguments of the real call."""
    arguments = (part.to("meta") for part in (query, key, value, query_starts, key_starts))
    assert varlen_attn(*arguments, longest_query, longest_key, **options).shape == query.shape
    assert (longest_query, longest_key) == (query_starts.diff().max(), key_starts.diff().max())
    outputs = []
    for own, seen in zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts), strict=True):
        q, k, v = (part[slice(*span)].transpose(0, 1) for part, span in ((query, own), (key, seen), (value, seen)))
        mask = causal_lower_right(q.shape[1], k.shape[1])
        outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=options["scale"]).transpose(0, 1))
    return torch.cat(outputs)


def test_the_flash_layout_gives_what_the_bundles_give(monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", plain_varlen)
    blocks = attention.Blocks([5, 3, 40, 2, 1], [None, 0, 0, None, 3], torch.device("cpu"), torch.float32)
    torch.manual_seed(0)
    parts = torch.randn(51, 6, 8), torch.randn(51, 2, 8), torch.randn(51, 2, 8)
    torch.testing.assert_close(blocks._by_flash(*parts, 0.3), blocks._by_bundles(*parts, 0.3))


def test_the_flash_layout_keeps_no_copies_of_a_long_prompt_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", plain_varlen)
    blocks = attention.Blocks([40, *[2] * 8], [None, *[0] * 8], torch.device("cpu"), torch.float32)
    torch.manual_seed(0)
    parts, kept = [torch.randn(56, heads, 8, requires_grad=True) for heads in (6, 2, 2)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        output = blocks._by_flash(*parts, 0.3)
    assert sum(tensor.numel() for tensor in kept) == sum(part.numel() for part in parts)
    ours, theirs = (torch.autograd.grad(y.square().sum(), parts) for y in (output, blocks._by_bundles(*parts, 0.3)))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
