"""Works out, by vLLM's own rules, how a server can split a model over GPUs, and what each of them then holds."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from transformers import PreTrainedConfig

from grpo.errors import InputError
from grpo.generator.vllm.server import MOST_HYBRID_SEQUENCES, MOST_SEQUENCES, flags_in
from grpo.model.shape import AttentionShape, attention_shapes, recurrent_shape, size_in
from grpo.model.source import Source

_WIDEST = 16  # GPUs in a node
_VOCABULARY_PADDING = 64
_BLOCK_TOKENS = 16
_BATCHES_IN_FLIGHT = 2
_STATES_OF_A_SEQUENCE = 2  # with prefix caching
# Assumed, where vLLM measures: the CUDA context and graphs, NCCL, and float32 copies of the logits in sampling.
_RUNTIME_BYTES = 1.5e9
_NCCL_BYTES = 1e9
_COPIES_OF_LOGITS = 8


def check_tensor_parallel(model: PreTrainedConfig, gpus: int) -> None:
    if reason := _why_not_split(model, gpus):
        allowed = ", ".join(map(str, tensor_parallel_sizes(model)))
        raise InputError(
            f"generator.tensor_parallel: is {gpus}, and vLLM can't split this model's {reason} over so many GPUs. "
            f"Set it to one of {allowed}; generator.replicas uses more GPUs."
        )


def tensor_parallel_sizes(model: PreTrainedConfig) -> list[int]:
    return [gpus for gpus in range(1, _WIDEST + 1) if not _why_not_split(model, gpus)]


def _why_not_split(model: PreTrainedConfig, gpus: int) -> str | None:
    """Names a part of the model that vLLM can't divide evenly."""
    for shape in attention_shapes(model):
        if shape.heads % gpus:
            return f"{shape.heads} attention heads"
        if shape.key_heads % gpus and gpus % shape.key_heads:  # fewer heads than GPUs are repeated
            return f"{shape.key_heads} key-value heads"
    text = model.get_text_config()
    sizes = {
        "recurrent heads": math.gcd(recurrent_shape(model).heads, size_in(text, "linear_num_key_heads")),
        "feed-forward units": size_in(text, "moe_intermediate_size", "intermediate_size"),
        "rows of embeddings": _rounded_up(size_in(text, "vocab_size"), _VOCABULARY_PADDING),
    }
    return next((f"{size:,} {name}" for name, size in sizes.items() if size % gpus), None)


@dataclass(frozen=True)
class Served:
    """Describes the model as vLLM holds it, whatever the GPUs."""

    config: PreTrainedConfig
    weights: int  # bytes, with those of any vision tower
    width: int  # bytes of a value
    cache_width: int  # bytes of a value in the KV cache
    flags: dict[str, str]  # the user's

    @classmethod
    def of(cls, source: Source, dtype: torch.dtype, args: list[str]) -> Self:
        flags = flags_in(args)
        model = source.skeleton(dtype)
        values = sum(parameter.numel() for parameter in model.parameters())
        weights = dtype.itemsize * values
        if "fp8" in (flags.get("--quantization"), flags.get("-q")):  # which leaves the embeddings as they are
            ends = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
            weights = values + (dtype.itemsize - 1) * sum(parameter.numel() for parameter in ends)
        cache_width = 1 if flags.get("--kv-cache-dtype", "").startswith("fp8") else dtype.itemsize
        return cls(source.config, weights, dtype.itemsize, cache_width, flags)

    @cached_property
    def caching_layers(self) -> list[AttentionShape]:
        """Leaves out the last layers of some models, which read the keys and values of earlier ones."""
        shapes = attention_shapes(self.config)
        return shapes[: len(shapes) - size_in(self.config.get_text_config(), "num_kv_shared_layers")]

    def number(self, flag: str) -> int | None:
        """Returns the number that the user has given a flag. To vLLM, 8k is 8,000, and 8K is 8,192."""
        given = re.fullmatch(r"(\d+(?:\.\d+)?)([kK]?)", self.flags.get(flag, ""))
        return int(float(given[1]) * {"": 1, "k": 1000, "K": 1024}[given[2]]) if given else None


class ServerMemory:
    """Estimates the bytes on each GPU of one server."""

    def __init__(self, model: Served, gpus: int, gpu_bytes: float, episodes: int) -> None:
        """Takes in `episodes` the server's share of those in flight."""
        self._model = model
        self._gpus = gpus
        self._text = model.config.get_text_config()
        self._recurrent = recurrent_shape(model.config)
        self._attention = model.caching_layers
        is_large = gpu_bytes >= 70 * 2**30
        usual_tokens = 16384 if gpu_bytes >= 160 * 2**30 else 8192 if is_large else 2048
        own_tokens = model.number("--max-num-batched-tokens")
        self._batched_tokens = own_tokens or usual_tokens
        most = MOST_HYBRID_SEQUENCES if self._recurrent.layers else MOST_SEQUENCES
        vllms_own = 1024 if is_large else 256
        self.sequences = model.number("--max-num-seqs") or (vllms_own if own_tokens else min(episodes, most))
        self.weights = model.weights / gpus

    @property
    def working(self) -> float:
        """Returns the bytes that vLLM sets aside for its passes, before it gives the rest to the KV cache."""
        hidden = size_in(self._text, "hidden_size")
        dense = size_in(self._text, "intermediate_size") or 4 * hidden
        experts = size_in(self._text, "num_experts_per_tok") * (hidden + size_in(self._text, "moe_intermediate_size"))
        for_a_token = 4 * hidden + max(3 * dense / self._gpus, 2 * experts)
        activations = self._model.width * self._batched_tokens * for_a_token
        logits = _COPIES_OF_LOGITS * 4 * self.sequences * size_in(self._text, "vocab_size")
        return _RUNTIME_BYTES + (_NCCL_BYTES if self._gpus > 1 else 0) + activations + logits

    def cache(self, room: float) -> float:
        """Returns the bytes of KV cache, given the server's share of a GPU in bytes."""
        return room - self.weights - self.working

    def episode(self, tokens: int) -> float:
        """Returns the bytes of cache that an episode of so many tokens holds while it is sampled."""
        return self._sequence(tokens, beyond_window=_BLOCK_TOKENS)

    def least_cache(self, context: int) -> float:
        """Returns the cache without which vLLM won't start: one whole sequence, and a state for each of a batch."""
        one_sequence = self._sequence(context, beyond_window=_BATCHES_IN_FLIGHT * self._batched_tokens)
        layers_in_a_block = min(self._recurrent.layers, len(self._attention))
        return max(one_sequence, self.sequences * layers_in_a_block * self._state)

    def needed(self, context: int) -> float:
        """Returns the least share of a GPU, in bytes, with which the server starts."""
        return self.weights + self.working + self.least_cache(context)

    def _sequence(self, tokens: int, beyond_window: int) -> float:
        total = _STATES_OF_A_SEQUENCE * self._recurrent.layers * self._state
        for shape in self._attention:
            reach = shape.window or shape.chunk
            held = min(reach + beyond_window, tokens) if reach else tokens
            total += _rounded_up(held, _BLOCK_TOKENS) * self._token(shape)
        return total

    def _token(self, shape: AttentionShape) -> int:
        """Returns a token's bytes in one layer. Every GPU holds all of MLA's latent, and at least one head."""
        own_heads = max(shape.key_heads // self._gpus, 1)
        return self._model.cache_width * (shape.latent_size or own_heads * (shape.key_size + shape.value_size))

    @property
    def _state(self) -> float:
        """Returns the bytes of one layer's recurrent state. Most models ask for it in float32."""
        return 4 * self._recurrent.heads * self._recurrent.head_size / self._gpus


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
