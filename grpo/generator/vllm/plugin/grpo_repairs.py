"""Makes vLLM compute what transformers does, and reload what it is given, where it would not by itself."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import meta
from vllm.platforms import current_platform

_WITH_WIDER_WINDOWS = ("cohere2", "cohere2_moe")


def before_building() -> None:
    """Changes vLLM's layers. Call it once, before the worker builds its model."""
    _narrow_coheres_windows()
    if current_platform.is_cpu():
        from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
        from vllm.model_executor.layers.mamba.short_conv import ShortConv

        _rotate_every_head()
        _leave_unpacked(MambaMixer2, "conv1d")
        _leave_unpacked(ShortConv, "conv")


def before_reloading(model: Any, config: Any) -> None:
    _forget_expert_kernels(model)
    if _is_gpt_oss(config):
        # Its loader copies straight into the sinks, so they must keep their storage while the rest is on `meta`.
        meta.SKIP_TENSORS.add("sinks")
        meta.SKIP_LOAD_TENSORS.add("sinks")


def as_reloadable(tensors: Iterable[tuple[str, Tensor]], config: Any) -> Iterator[tuple[str, Tensor]]:
    """Splits gpt-oss's experts. Its loader copies a stack straight into the weight, which a reload does not notice."""
    for name, tensor in tensors:
        layer, is_expert, projection = name.partition(".experts.")
        if is_expert and _is_gpt_oss(config):
            yield from ((f"{layer}.experts.{number}.{projection}", expert) for number, expert in enumerate(tensor))
        else:
            yield name, tensor


def after_reloading(model: Any) -> None:
    """On a CPU, an output layer that is tied to the embeddings keeps a packed copy of the old ones."""
    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "cpu_linear"):
            layer.quant_method.process_weights_after_loading(layer)


def _is_gpt_oss(config: Any) -> bool:
    return bool(config.hf_text_config.model_type == "gpt_oss")


def _forget_expert_kernels(model: Any) -> None:
    """On a CPU, experts are packed for their kernel only as that is made, and a reload would leave them unpacked."""
    for layer in model.modules():
        if current_platform.is_cpu() and hasattr(getattr(layer, "quant_method", None), "moe_kernel"):
            layer.quant_method.moe_kernel = None


def _narrow_coheres_windows() -> None:
    """vLLM lets Cohere 2 see one token more than its config's `sliding_window`, which transformers keeps to."""
    build = Attention.__init__

    @functools.wraps(build)
    def build_with_the_configs_window(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("per_layer_sliding_window"):
            config = get_current_vllm_config().model_config.hf_text_config
            if config.model_type in _WITH_WIDER_WINDOWS:
                kwargs["per_layer_sliding_window"] = config.sliding_window
        build(self, *args, **kwargs)

    Attention.__init__ = build_with_the_configs_window


def _rotate_every_head() -> None:
    """The CPU's rotary kernel takes each head for a token, if heads have a dimension of their own, as in LFM2."""
    kernel = RotaryEmbedding.forward_cpu

    def rotate(self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        forward = kernel if query.ndim == 2 else RotaryEmbedding.forward_native
        return forward(self, positions, query, key)

    RotaryEmbedding.forward_cpu = rotate


def _leave_unpacked(kind: Any, convolution: str) -> None:
    """With AVX-512 BF16, vLLM packs every convolution's weight, also for these layers, which need it plain.

    Mamba 2 would go on with the weight from before a reload, and LFM2's has a width that can't be packed.
    """
    build = kind.__init__

    @functools.wraps(build)
    def build_unpacked(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        getattr(self, convolution)._cpu_skip_gemm_dispatch = True

    kind.__init__ = build_unpacked
