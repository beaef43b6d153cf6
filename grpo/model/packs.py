"""Switches a model to packs, if they give its own results.

transformers then calls `_attend` in each layer, and passes on the `grpo_attention` argument of the model's
call. That object knows the pack's layout, so the model builds no mask. A hybrid model's other layers follow the
`grpo_recurrence` argument in the same way (see mixers.py).
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from grpo.model import mixers
from grpo.model.attention import Blocks, Scoring
from grpo.model.forks import Forks
from grpo.model.shape import attention_shapes, is_hybrid, layers_with_state

# Takes query, key and value as [batch, heads, tokens, size]; gives [batch, tokens, heads, size].
Attention = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]

IMPLEMENTATION = "grpo_packed"
_TRIALS = 4
_PROBE_TOKENS = 12  # in a trial's prompt, and in each of its two completions
_TINY = 1e-30  # a padding token may give only zeros, and then has no error
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}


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
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise ValueError("the model builds an attention mask of its own")
    return grpo_attention(query, key, value, Scoring(scaling, sliding_window or None, softcap, s_aux)), None


AttentionInterface.register(IMPLEMENTATION, _attend)


def attention_of(model: PreTrainedModel) -> str:
    return str(model.config._attn_implementation)


def set_attention(model: PreTrainedModel, implementation: str) -> None:
    """Switches the language model's attention. A vision tower keeps its own."""
    config = model.config
    text_parts = [name for name in config.sub_configs if getattr(config, name) is config.get_text_config()]
    if text_parts:  # the empty name stands for the outer model
        model.set_attn_implementation(dict.fromkeys(["", *text_parts], implementation))
    else:
        model.set_attn_implementation(implementation)
    if implementation == IMPLEMENTATION and is_hybrid(config):
        mixers.open_mixers(model)


@contextlib.contextmanager
def own_attention(model: PreTrainedModel) -> Iterator[None]:
    """Has a model that takes packs use transformers' plain attention for a while."""
    now = attention_of(model)
    set_attention(model, "eager" if now == IMPLEMENTATION else now)
    try:
        yield
    finally:
        set_attention(model, now)


def use_packed_attention(model: PreTrainedModel, context: int) -> str | None:
    """Switches the model to packs, or leaves it as it is and says why packs would get it wrong."""
    with mixers.in_small_chunks(model):
        return why_unsuited(model, context) or _switch_if_equal(model, context)


def why_unsuited(model: PreTrainedModel, context: int) -> str | None:
    """Says what in the model's config or class rules packs out."""
    config = model.config.get_text_config()
    chunk = getattr(config, "attention_chunk_size", None)
    if chunk and chunk < context:
        return f"it attends within chunks of {chunk} tokens"
    if getattr(config, "attn_temperature_tuning", None):
        return "it scales its attention by a token's place in the batch"
    other_kinds = set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS
    if mixers.are_known(model):
        other_kinds -= set(layers_with_state(config))
    if other_kinds:
        return f"it has {min(other_kinds)} layers of an unknown kind"
    # Most hybrid models pass their arguments on to their attention, but don't declare that they do.
    passes_arguments = model.is_backend_compatible() or is_hybrid(config)
    if not passes_arguments or not (model._supports_sdpa or model._supports_flash_attn):
        return "its attention is of its own kind"
    return None


@torch.no_grad()
def _switch_if_equal(model: PreTrainedModel, context: int) -> str | None:
    """Compares a small pack with the model's own attention, since no list of model kinds stays complete."""
    plain = attention_of(model)
    vocabulary = model.config.get_text_config().vocab_size
    # Each trial has a prompt and two completions.
    trials = torch.randint(vocabulary, (_TRIALS, 3, _PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
    trials = trials.to(model.device)
    prompts_and_second_completions = trials[:, ::2].flatten(1)
    expected = model(prompts_and_second_completions, use_cache=False).logits[:, _PROBE_TOKENS:].float()
    set_attention(model, IMPLEMENTATION)
    reason = _why_trials_fail(model, context, trials, expected)
    if reason:
        set_attention(model, plain)
    return reason


def _why_trials_fail(model: PreTrainedModel, context: int, trials: Tensor, expected: Tensor) -> str | None:
    """Runs each trial as a pack. `expected` has the second completions' logits, as [trials, tokens, vocabulary]."""
    try:
        with _comparing_mixers(model) as mixers_errors:
            results = [_trial_pack(model, ids) for ids in trials]
    except (TypeError, ValueError, RuntimeError, KeyError, AssertionError) as error:
        return f"a trial pack raised {type(error).__name__}: {error}"
    logits = torch.stack([logits for logits, _ in results])
    errors = (logits - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=_TINY)  # [trials, tokens]
    # A fault shows in every trial. Rounding may spoil one, by sending a token of an MoE model to other experts.
    error_of_best_trial = errors.median(1).values.min()

    # A trial is too short for a missing window to show in its logits.
    _, windows = results[0]
    declared = [shape.window for shape in attention_shapes(model.config)]
    if _shorter_than(context, windows) != _shorter_than(context, declared):
        return "its layers do not pass on the sliding window that its config has"
    rounding = max(torch.finfo(model.dtype).eps, 1e-5)
    if not all(torch.stack(by_trial).mean() <= 4 * rounding for by_trial in mixers_errors.values()):
        return "in a trial pack, its recurrent layers did not go on from the prompt's state"
    if logits.isfinite().all() and error_of_best_trial <= 16 * rounding:
        return None
    return "a trial pack gave other logits than its own attention"


@contextlib.contextmanager
def _comparing_mixers(model: PreTrainedModel) -> Iterator[dict[torch.nn.Module, list[Tensor]]]:
    """Yields each mixer's errors on the trials' second completions, against its own way with the same inputs.

    In bfloat16, a state that is lost at the fork could pass for rounding in the logits.
    """
    n = _PROBE_TOKENS
    errors: dict[torch.nn.Module, list[Tensor]] = {}

    def compare(mixer: torch.nn.Module, arguments: Any, named: dict[str, Any], output: Tensor) -> None:
        inputs = arguments[0] if arguments else named["hidden_states"]
        unpacked = torch.cat([inputs[:, :n], inputs[:, 2 * n :]], dim=1)
        expected = mixers.own_output(mixer, unpacked)[:, n:].float()
        error = (output[:, 2 * n :] - expected).norm() / expected.norm().clamp(min=_TINY)
        errors.setdefault(mixer, []).append(error)

    with contextlib.ExitStack() as hooks:
        for mixer in mixers.mixers_of(model) if is_hybrid(model.config) else ():
            hooks.enter_context(mixer.register_forward_hook(compare, with_kwargs=True))
        yield errors


def _trial_pack(model: PreTrainedModel, ids: Tensor) -> tuple[Tensor, list[int | None]]:
    """Packs a prompt and two completions. Returns the second's logits, and the window that each layer asked for.

    The first completion's embeddings are NaN, so that any leak between the two shows, however small.
    """
    n = _PROBE_TOKENS
    windows = []
    blocks = Blocks([n, n, n], [0, n, n], model.device, model.dtype)
    forks = Forks([n, n, n], [0, n, n], model.device, shortest_shared=n)

    def poison(_module: Any, _inputs: Any, embeddings: Tensor) -> None:
        embeddings[..., n : 2 * n, :] = torch.nan

    def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        windows.append(scoring.window)
        return blocks(query, key, value, scoring)

    layout = {"position_ids": blocks.positions[None], "grpo_attention": attention, "grpo_recurrence": forks}
    with model.get_input_embeddings().register_forward_hook(poison):
        output = model(ids.view(1, -1), **layout, use_cache=False)
    return output.logits[0, 2 * n :].float(), windows


def _shorter_than(context: int, windows: list[int | None]) -> dict[int, int]:
    return {layer: window for layer, window in enumerate(windows) if window and window < context}
