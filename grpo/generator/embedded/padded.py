"""Samples in static batches, on the model's own attention and KV cache. That is slower, but suits every model."""

import itertools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from grpo.generator.embedded.sampling import Sequence, extend
from grpo.media import ModelInput
from grpo.model.expert_choices import RoutingShape
from grpo.model.routing import Recording
from grpo.model.tower import Tower, position_shifts

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by the model, and by transformers' version


@torch.inference_mode()
def recurrent_state_bytes(model: PreTrainedModel) -> int:
    """Measures what a sequence holds from its first token on. A hybrid model's state may equal thousands of tokens."""
    output = model(torch.zeros(1, 1, dtype=torch.int64, device=model.device), use_cache=True)
    layers = [layer for name in _CACHE_NAMES for layer in getattr(output.get(name), "layers", [])]
    attributes = tree_leaves([vars(layer) for layer in layers])
    return sum(attribute.nbytes for attribute in attributes if torch.is_tensor(attribute))


class PaddedBatch:
    """Starts groups together, padded on the left, and takes no more until all of them have finished."""

    def __init__(self, model: PreTrainedModel, tower: Tower, slots: int, routing: RoutingShape | None = None) -> None:
        """With `routing`, it records the experts that the model chooses."""
        self._routing = routing
        self._rows: list[Sequence] = []
        self._model = model
        self._tower = tower
        self._slots = slots
        self._cache: dict[str, Any] = {}  # the model's own, under the name of its argument
        self._mask = torch.empty(0)  # [rows, tokens so far]: 0 for padding
        self._attends = hasattr(model.config.get_text_config(), "num_attention_heads")

    @property
    def busy(self) -> bool:
        return bool(self._rows)

    @property
    def room(self) -> int:
        return 0 if self._rows else self._slots

    def advance(self, joining: list[list[Sequence]]) -> None:
        """Gives the joining groups their first token, or if there are none, every sequence its next."""
        flat = self._start_rows(joining) if joining else self._continue_rows()
        mask = self._mask.to(self._model.device)
        tokens = mask.new_tensor(flat.token_ids).view(len(mask), -1)  # [rows, new tokens]
        shifts = mask.new_tensor([[row.position_shift] for row in self._rows])  # [rows, 1]
        all_positions = (mask.cumsum(1) - 1).clamp(min=0)
        positions = all_positions[:, -tokens.shape[1] :] + shifts
        inputs = {"input_ids": tokens, "position_ids": positions}
        recording = Recording(self._routing)
        with self._tower.showing(self._model, flat.media, inputs, None) as shown:
            output = self._model(
                **shown,
                # A purely recurrent model has a state in place of a past, and nothing there to mask.
                attention_mask=mask if joining or self._attends else None,
                use_cache=True,
                logits_to_keep=1,
                **self._cache,
                **recording.arguments,
            )
        self._note_experts(recording.entries(), tokens.shape[1])
        if flat.media:
            new_shifts = position_shifts(inputs, shown)[:, -1].tolist()
            for row, shift in zip(self._rows, new_shifts, strict=True):
                row.position_shift = shift
        self._cache = {name: cache for name, cache in output.items() if name in _CACHE_NAMES}
        if not self._cache:
            raise NotImplementedError("this model keeps no cache that is known here; use generator.backend=vllm")
        going = [index for index, row in enumerate(self._rows) if not row.over]
        if going:
            extend([self._rows[index] for index in going], output.logits[going, -1])
        if all(row.over for row in self._rows):
            self._rows = []
            self._cache = {}

    def _note_experts(self, entries: list[bytes], width: int) -> None:
        """Takes the entries of all rows, which have `width` new tokens each, with the padding."""
        for number, row in enumerate(self._rows, start=1):
            if not row.over:
                new_tokens = 1 if row.token_ids else len(row.request.prompt_ids)
                row.experts += entries[number * width - new_tokens : number * width]

    def _start_rows(self, groups: list[list[Sequence]]) -> ModelInput:
        """Gives each sequence a row. Returns the padded prompts, one after the other."""
        self._rows = list(itertools.chain(*groups))
        prompts = [row.request.prompt for row in self._rows]
        width = max(map(len, prompts))
        self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        return ModelInput.joined(ModelInput([0] * (width - len(prompt))) + prompt for prompt in prompts)

    def _continue_rows(self) -> ModelInput:
        """Widens the mask by one token. Returns each row's newest token."""
        self._mask = torch.cat([self._mask, self._mask.new_ones(len(self._rows), 1)], dim=1)
        return ModelInput([row.token_ids[-1] for row in self._rows])
