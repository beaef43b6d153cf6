"""Samples in static batches, on the model's own attention and KV cache. That is slower, but suits every model."""

import itertools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from grpo.generator.embedded.sampling import Sequence, extend
from grpo.model.tower import Tower

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by the model, and by transformers' version


@torch.inference_mode()
def recurrent_state_bytes(model: PreTrainedModel) -> int:
    """Measures what a sequence holds from its first token on. A hybrid model's state may equal thousands of tokens."""
    output = model(torch.zeros(1, 1, dtype=torch.int64, device=model.device), use_cache=True)
    layers = [layer for name in _CACHE_NAMES for layer in getattr(output.get(name), "layers", [])]
    return sum(leaf.nbytes for leaf in tree_leaves([vars(layer) for layer in layers]) if torch.is_tensor(leaf))


class PaddedBatch:
    """Starts groups together, padded on the left, and takes no more until all of them have finished."""

    def __init__(self, model: PreTrainedModel, tower: Tower, slots: int) -> None:
        self._rows: list[Sequence] = []
        self._model, self._tower, self._slots = model, tower, slots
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
            ids = [token for prompt in prompts for token in [0] * (width - len(prompt)) + prompt]
            self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        else:
            ids = [row.token_ids[-1] for row in self._rows]
            self._mask = torch.cat([self._mask, self._mask.new_ones(len(ids), 1)], dim=1)
        mask = self._mask.to(self._model.device)
        tokens, shifts = mask.new_tensor(ids).view(len(mask), -1), [[row.position_shift] for row in self._rows]
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :] + mask.new_tensor(shifts)
        with self._tower.showing(self._model, ids, {"input_ids": tokens, "position_ids": positions}, None) as shown:
            output = self._model(
                **shown,
                # A purely recurrent model has a state in place of a past, and nothing there to mask.
                attention_mask=mask if joining or self._attends else None,
                use_cache=True,
                logits_to_keep=1,
                **self._cache,
            )
        if shown["position_ids"].ndim == 3:
            for row, shift in zip(self._rows, (shown["position_ids"][0] - positions)[:, -1].tolist(), strict=True):
                row.position_shift = shift
        self._cache = {name: cache for name, cache in output.items() if name in _CACHE_NAMES}
        if not self._cache:
            raise NotImplementedError("this model keeps no cache that is known here; use generator.backend=vllm")
        if going := [index for index, row in enumerate(self._rows) if not row.over]:
            extend([self._rows[index] for index in going], output.logits[going, -1])
        if all(row.over for row in self._rows):
            self._rows, self._cache = [], {}
