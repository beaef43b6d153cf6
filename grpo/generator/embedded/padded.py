"""Samples in static batches, on the model's own attention and KV cache. That is slower, but suits every model."""

import itertools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from grpo.generator.embedded.sampling import Sequence, extend

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by the model, and by transformers' version


@torch.inference_mode()
def recurrent_state_bytes(model: PreTrainedModel) -> int:
    """Measures what a sequence holds from its first token on. A hybrid model's state may equal thousands of tokens."""
    output = model(torch.zeros(1, 1, dtype=torch.int64, device=model.device), use_cache=True)
    layers = [layer for name in _CACHE_NAMES for layer in getattr(output.get(name), "layers", [])]
    return sum(leaf.nbytes for leaf in tree_leaves([vars(layer) for layer in layers]) if torch.is_tensor(leaf))


class PaddedBatch:
    """Starts groups together, padded on the left, and takes no more until all of them have finished."""

    def __init__(self, model: PreTrainedModel, slots: int) -> None:
        self._rows: list[Sequence] = []
        self._model, self._slots = model, slots
        self._cache: dict[str, Any] = {}
        self._mask = torch.empty(0)
        self._attends = hasattr(model.config.get_text_config(), "num_attention_heads")

    @property
    def busy(self) -> bool:
        return bool(self._rows)

    @property
    def room(self) -> int:
        return 0 if self._rows else self._slots

    def advance(self, joining: list[list[Sequence]]) -> None:
        if joining:
            self._rows = list(itertools.chain(*joining))
            prompts = [row.request.prompt_ids for row in self._rows]
            width = max(map(len, prompts))
            tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
            self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        else:
            tokens = torch.tensor([row.token_ids[-1:] for row in self._rows])
            self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        mask = self._mask.to(self._model.device)
        output = self._model(
            tokens.to(mask.device),
            # A purely recurrent model has a state in place of a past, and nothing there to mask.
            attention_mask=mask if joining or self._attends else None,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **self._cache,
        )
        self._cache = {name: cache for name, cache in output.items() if name in _CACHE_NAMES}
        if not self._cache:
            raise NotImplementedError("this model keeps no cache that is known here; use generator.backend=vllm")
        if going := [index for index, row in enumerate(self._rows) if not row.over]:
            extend([self._rows[index] for index in going], output.logits[going, -1])
        if all(row.over for row in self._rows):
            self._rows, self._cache = [], {}
