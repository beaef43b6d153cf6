"""Attention over a pack: one row of tokens, with no padding, in which completions share their prompt.

transformers calls `_attend` in each layer, and passes on the `grpo_attention` argument of the model's
call. That object knows the pack's layout, so no mask is built, and no pair of strangers is computed.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

# Takes query, key and value as [batch, heads, tokens, size] and a scale; gives [batch, tokens, heads, size].
Attention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]

_NAME = "grpo_packed"
_PROBE_TOKENS = 6


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    grpo_attention: Attention,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return grpo_attention(query, key, value, scaling), None


AttentionInterface.register(_NAME, _attend)


class Blocks:
    """Each block of tokens attends to its prefix, if it has one, and causally to itself."""

    def __init__(self, lengths: Sequence[int], prefixes: Sequence[int | None], device: torch.device) -> None:
        """`prefixes` has, for each block, the index of the earlier block that it continues."""
        self._lengths, self._prefixes = list(lengths), list(prefixes)
        starts = [0, *itertools.accumulate(lengths)]
        spans = [torch.arange(start, end) for start, end in itertools.pairwise(starts)]
        seen = [
            span if prefix is None else torch.cat([spans[prefix], span])
            for span, prefix in zip(spans, prefixes, strict=True)
        ]
        self._seen_lengths = [len(keys) for keys in seen]
        positions = [torch.arange(n - own, n) for n, own in zip(self._seen_lengths, lengths, strict=True)]
        self.positions = torch.cat(positions).to(device)
        self._seen = torch.cat(seen).to(device)
        self._query_starts = torch.tensor(starts, dtype=torch.int32).to(device)
        self._key_starts = torch.tensor([0, *itertools.accumulate(self._seen_lengths)], dtype=torch.int32).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))  # [tokens, heads, size]
        key, value = key.index_select(0, self._seen), value.index_select(0, self._seen)
        if query.is_cuda and query.dtype == torch.bfloat16:
            return self._flash(query, key, value, scale)[None]
        blocks = zip(
            query.split(self._lengths),
            key.split(self._seen_lengths),
            value.split(self._seen_lengths),
            strict=True,
        )
        return torch.cat([_attend_in_block(*block, scale) for block in blocks])[None]

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # Flash attention aligns its causal mask to the end of the keys, which is what a prefix needs.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        layout = self._query_starts, self._key_starts, max(self._lengths), max(self._seen_lengths)
        output = varlen_attn(query.contiguous(), key, value, *layout, scale=scale, window_size=(-1, 0))
        assert isinstance(output, Tensor)
        return output


def _attend_in_block(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    own, seen = len(query), len(key)
    mask = None
    if seen > own:
        mask = torch.ones(own, seen, dtype=torch.bool, device=query.device).tril(seen - own)
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


def use_packed_attention(model: PreTrainedModel, context: int) -> str | None:
    """Switches the model to packs, or leaves it as it is and says why packs would get it wrong."""
    config = model.config.get_text_config()
    for name in ("sliding_window", "attention_chunk_size"):
        if (window := getattr(config, name, None)) and window < context:
            return f"its attention has a window of {window} tokens"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention scores"
    kinds = set(getattr(config, "layer_types", None) or ())
    if other := kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
        return f"it has {min(other)} layers"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and context > rope.get("original_max_position_embeddings", 0):
        return "its position encoding depends on a batch's longest sequence"
    if not model.is_backend_compatible() or not model._supports_sdpa:
        return "its attention is of its own kind"
    return _switch_if_equal(model)


@torch.no_grad()
def _switch_if_equal(model: PreTrainedModel) -> str | None:
    """No list of model kinds stays complete, so a small pack is held against the model's own attention."""
    n, plain = _PROBE_TOKENS, model.config._attn_implementation
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (4, n), generator=torch.Generator().manual_seed(0)).to(model.device)
    prompt, own, neighbour, other_neighbour = ids
    expected = model(torch.cat([prompt, own])[None], use_cache=False).logits[0, n:].float()

    blocks = Blocks([n, n, n], [None, 0, 0], model.device)
    model.set_attn_implementation(_NAME)
    try:
        packed, repacked = (
            model(
                torch.cat([prompt, between, own])[None],
                position_ids=blocks.positions[None],
                use_cache=False,
                grpo_attention=blocks,
            )
            .logits[0, 2 * n :]
            .float()
            for between in (neighbour, other_neighbour)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        reason = f"a trial pack raised {type(error).__name__}: {error}"
    else:
        rounding = 16 * max(torch.finfo(model.dtype).eps, 1e-5) * expected.norm()
        if (packed - expected).norm() <= rounding and (packed - repacked).norm() <= rounding / 16:
            return None
        reason = "a trial pack gave other logits than its own attention"
    model.set_attn_implementation(plain)
    return reason
