"""Chooses the flash attention kernel for a GPU: FlashAttention 3 or 4 where one is installed, or else torch's 2.

The newer ones are called through their own packages. torch's `activate_flash_attention_impl` would switch every layer
in the process, whatever its head size, and torch 2.13's adapter does not fit flash-attn-4 4.0.0b43. Their limits differ
by card, release and build, so each is tried on a kind of layer before that layer gets it.

Every kernel aligns its causal mask and its window to the end of a block's keys, as a shared prefix needs.
"""

import importlib.metadata
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from grpo.errors import shorten

log = logging.getLogger(__name__)

_MAX_HEAD_SIZE = 256
# torch 2.11 lacks this option, and needs a copy of the keys for each query head.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_TRIAL_TOKENS = 300  # more than two of a kernel's tiles
_TRIAL_PREFIX = 170
_TOLERANCE = 0.03  # what bfloat16's rounding explains


class Spans(NamedTuple):
    """Says where each block's queries and keys are."""

    query_starts: Tensor  # [blocks + 1]
    key_starts: Tensor  # [blocks + 1]
    longest_query: int
    longest_key: int


class Options(NamedTuple):
    """Holds the fields of `attention.Scoring`."""

    scale: float | None
    window: int | None
    cap: float | None
    sinks: Tensor | None


class LayerKind(NamedTuple):
    """Holds all that decides whether a kernel can compute a layer."""

    heads: int
    key_heads: int
    size: int
    value_size: int
    has_window: bool
    has_cap: bool
    has_sinks: bool


# Takes query, key and value as [tokens, heads, size], and returns that shape.
Kernel = Callable[[Tensor, Tensor, Tensor, Spans, Options], Tensor]


def _flash_2(query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: Options) -> Tensor:
    size = value.shape[-1]
    if size < key.shape[-1]:  # MLA's values are narrower than its keys, and this kernel takes one size
        return _flash_2(query, key, pad(value, (0, key.shape[-1] - size)), spans, options)[..., :size]
    if not _GROUPED_HEADS:
        heads_for_each = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(heads_for_each, 1)
        value = value.repeat_interleave(heads_for_each, 1)
    window = (options.window - 1 if options.window else -1, 0)  # the tokens to the left and right; -1 stands for all
    return varlen_attn(query, key, value, *spans, scale=options.scale, window_size=window, **_GROUPED_HEADS)  # type: ignore[arg-type,return-value]


def _flash_3(query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: Options) -> Tensor:
    function = importlib.import_module("flash_attn_interface").flash_attn_varlen_func
    output: Tensor = function(query, key, value, **_arguments(spans, options))
    return output


def _flash_4(query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: Options) -> Tensor:
    function = importlib.import_module("flash_attn.cute").flash_attn_varlen_func
    output: Tensor = function(query, key, value, **_arguments(spans, options), learnable_sink=options.sinks)[0]
    return output


def _arguments(spans: Spans, options: Options) -> dict[str, Any]:
    """Returns the arguments that FlashAttention 3 and 4 share."""
    window = {"window_size": (options.window - 1, 0)} if options.window else {}
    return {
        "cu_seqlens_q": spans.query_starts,
        "cu_seqlens_k": spans.key_starts,
        "max_seqlen_q": spans.longest_query,
        "max_seqlen_k": spans.longest_key,
        "softmax_scale": options.scale,
        "causal": True,
        "softcap": options.cap or 0.0,
        **window,
    }


@dataclass(frozen=True)
class _Newer:
    name: str
    package: str
    generations: tuple[int, ...]  # of the cards that it is made for: 9 is Hopper, and 10 and 11 are Blackwell
    takes_sinks: bool
    kernel: Kernel


# On Hopper both run, and FlashAttention 3 needs no compiling.
_NEWER = (
    _Newer("FlashAttention 3", "flash-attn-3", (9,), False, _flash_3),
    _Newer("FlashAttention 4", "flash-attn-4", (9, 10, 11), True, _flash_4),
)


def built_in_kernel(layer: LayerKind) -> Kernel | None:
    """Returns torch's own kernel, if that can compute the layer."""
    has_a_fitting_size = layer.size % 8 == 0 and layer.value_size <= layer.size <= _MAX_HEAD_SIZE
    return _flash_2 if has_a_fitting_size and not layer.has_cap and not layer.has_sinks else None


@cache
def best_kernel(layer: LayerKind, device: torch.device) -> Kernel | None:
    """Returns the newest kernel that computes the layer rightly on this device, if any does, and logs the choice."""
    if device.type == "meta":  # it stands for a GPU in estimates
        return built_in_kernel(layer)
    generation, _ = torch.cuda.get_device_capability(device)
    suited = [one for one in _NEWER if generation in one.generations and (one.takes_sinks or not layer.has_sinks)]
    installed = [one for one in suited if any(importlib.metadata.distributions(name=one.package))]
    for newer in installed:
        fault = _fault_of(newer.kernel, layer, device)
        if not fault:
            log.info("Attention: %s, for %s.", newer.name, _described(layer))
            return newer.kernel
        log.warning("%s is installed, but is not used for %s: %s.", newer.name, _described(layer), fault)
    kernel = built_in_kernel(layer)
    name = "FlashAttention 2" if kernel else "no flash kernel"
    advice = f" The package {suited[0].package} has a faster kernel for this GPU." if suited and not installed else ""
    log.info("Attention: %s, for %s.%s", name, _described(layer), advice)
    return kernel


def _described(layer: LayerKind) -> str:
    traits = {"a window": layer.has_window, "capped scores": layer.has_cap, "sinks": layer.has_sinks}
    present = " and ".join(trait for trait, is_present in traits.items() if is_present)
    return f"heads of size {layer.size}" + (f" with {present}" if present else "")


def _fault_of(kernel: Kernel, layer: LayerKind, device: torch.device) -> str | None:
    """Compares a kernel with plain matrix products. It runs inside a model's pass, and leaves no trace in that."""
    windows = [None, 40] if layer.has_window else [None]  # a pack that is shorter than the window runs without it
    # The hooks keep the trial's tensors from activation checkpointing and offloading.
    with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        try:
            errors = [error for window in windows for error in _errors(kernel, layer, window, device)]
        except torch.OutOfMemoryError:  # which says nothing about the kernel
            raise
        except Exception as error:  # noqa: BLE001 (another's package may raise anything, and the caller logs it)
            return f"a trial raised {type(error).__name__}: {shorten(str(error), 300)}"
    return None if all(error < _TOLERANCE for error in errors) else "a trial gave other results than plain attention"


def _errors(kernel: Kernel, layer: LayerKind, window: int | None, device: torch.device) -> list[float]:
    """Returns the relative errors of the output and of each gradient, for a prompt and a completion that sees it."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16).requires_grad_()

    query = drawn(_TRIAL_TOKENS, layer.heads, layer.size)
    key = drawn(_TRIAL_TOKENS, layer.key_heads, layer.size)
    value = drawn(_TRIAL_TOKENS, layer.key_heads, layer.value_size)
    outer = drawn(_TRIAL_TOKENS, layer.heads, layer.value_size).detach()
    sinks = drawn(layer.heads) + 3 if layer.has_sinks else None  # large enough to matter
    options = Options(1.5 * layer.size**-0.5, window, 2.0 if layer.has_cap else None, sinks)
    inputs = [tensor for tensor in (query, key, value, sinks) if tensor is not None]

    seen = torch.cat([torch.arange(_TRIAL_PREFIX), torch.arange(_TRIAL_TOKENS)]).to(device)
    query_starts = torch.tensor([0, _TRIAL_PREFIX, _TRIAL_TOKENS], dtype=torch.int32, device=device)
    key_starts = torch.tensor([0, _TRIAL_PREFIX, len(seen)], dtype=torch.int32, device=device)
    output = kernel(
        query, key[seen], value[seen], Spans(query_starts, key_starts, _TRIAL_PREFIX, _TRIAL_TOKENS), options
    )
    expected = _plain(query, key, value, options)
    found = (output, *torch.autograd.grad(output, inputs, outer))
    wanted = (expected, *torch.autograd.grad(expected, inputs, outer.float()))
    pairs = [(ours.detach().float(), exact.detach().float()) for ours, exact in zip(found, wanted, strict=True)]
    return [float((ours - exact).norm() / exact.norm()) for ours, exact in pairs]


def _plain(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """Computes causal attention over one sequence, in float32."""
    assert options.scale
    key, value = (part.float().repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = torch.einsum("qhs,khs->hqk", query.float(), key) * options.scale
    if options.cap:
        scores = options.cap * torch.tanh(scores / options.cap)
    allowed = torch.ones_like(scores[0], dtype=torch.bool).tril().triu(1 - (options.window or len(query)))
    masses = scores.exp() * allowed
    totals = masses.sum(2, keepdim=True)
    if options.sinks is not None:
        totals = totals + options.sinks.float().exp()[:, None, None]
    return torch.einsum("hqk,khs->qhs", masses / totals, value)
