"""Switches a model to packs, if they give its own results.

transformers then calls `_attend` in each layer, and passes on the `grpo_attention` argument of the model's
call. That object knows the pack's layout, so the model builds no mask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from grpo.model.attention import Blocks

# Takes query, key and value as [batch, heads, tokens, size] and a scale; gives [batch, tokens, heads, size].
Attention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]

_NAME = "grpo_packed"
_PROBE_TOKENS = 6


@torch.compiler.disable  # type: ignore[untyped-decorator]  # each pack has shapes of its own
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

    blocks = Blocks([n, n, n], [None, 0, 0], model.device, model.dtype)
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
