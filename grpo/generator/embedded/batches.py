"""Two ways to advance many completions by a token: a fast one, and one that suits every model."""

import itertools
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from grpo.generator.embedded.sampling import Completion, extend
from grpo.model.attention import Blocks


class Batch(Protocol):
    rows: list[Completion]

    @property
    def room(self) -> int:
        """How many more completions may join now."""

    def advance(self, joining: list[list[Completion]]) -> None:
        """Gives joining groups their first token, or if there are none, every row its next."""


class RollingBatch:
    """Groups join at any time, with one prefill each, and a finished completion leaves at once."""

    def __init__(self, model: PreTrainedModel, max_rows: int, context: int) -> None:
        self.rows: list[Completion] = []
        self._model, self._max_rows, self._context = model, max_rows, context
        # Each layer's keys and values, as [max_rows, heads, context, size], made at its first use.
        self._cache: list[tuple[Tensor, Tensor]] = []

    @property
    def room(self) -> int:
        return self._max_rows - len(self.rows)

    def advance(self, joining: list[list[Completion]]) -> None:
        if joining:
            self._prefill(joining)
        else:
            self._decode()
        self._close_gaps()

    def _prefill(self, groups: list[list[Completion]]) -> None:
        prompts = [group[0].request.prompt_ids for group in groups]
        lengths, sizes = [len(prompt) for prompt in prompts], [len(group) for group in groups]
        first_rows = list(itertools.accumulate(sizes, initial=len(self.rows)))
        device, layers = self._model.device, itertools.count()
        blocks = Blocks(lengths, [None] * len(groups), device)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            if (layer := next(layers)) == len(self._cache):
                self._cache.append((self._allocate(key), self._allocate(value)))
            for cache, new in zip(self._cache[layer], (key, value), strict=True):
                for index, of_prompt in enumerate(new.split(lengths, dim=2)):
                    cache[first_rows[index] : first_rows[index + 1], :, : lengths[index]] = of_prompt
            return blocks(query, key, value, scale)

        logits = self._model(
            torch.tensor([list(itertools.chain(*prompts))]).to(device),
            position_ids=blocks.positions[None],
            logits_to_keep=(torch.tensor(lengths).cumsum(0) - 1).to(device),
            use_cache=False,
            grpo_attention=attend,
        ).logits[0]
        joined = list(itertools.chain(*groups))
        extend(joined, logits.repeat_interleave(torch.tensor(sizes).to(device), dim=0))
        self.rows += joined

    def _decode(self) -> None:
        places = [len(row.request.prompt_ids) + len(row.token_ids) - 1 for row in self.rows]
        count, span, device = len(places), max(places) + 1, self._model.device
        tokens, positions = torch.tensor([[row.token_ids[-1] for row in self.rows], places]).to(device)
        rows, layers = torch.arange(count, device=device), iter(self._cache)
        mask = torch.zeros(count, 1, 1, span, dtype=self._model.dtype, device=device)
        mask.masked_fill_(torch.arange(span, device=device) > positions[:, None, None, None], -torch.inf)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            keys, values = next(layers)
            keys[rows, :, positions], values[rows, :, positions] = key[:, :, 0], value[:, :, 0]
            # Heads that share a key head stand in as its queries, so that the cache is read once, uncopied.
            folded = query.reshape(count, key.shape[1], -1, query.shape[3])
            output = scaled_dot_product_attention(
                folded, keys[:count, :, :span], values[:count, :, :span], mask, scale=scale
            )
            return output.reshape(count, 1, query.shape[1], -1)

        output = self._model(tokens[:, None], position_ids=positions[:, None], use_cache=False, grpo_attention=attend)
        extend(self.rows, output.logits[:, 0])

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, since a mask does not hide a NaN that stray memory may hold.
        return like.new_zeros(self._max_rows, like.shape[1], self._context, like.shape[3])

    def _close_gaps(self) -> None:
        """Moves the last rows into the places of those that are over."""
        over = [row.over for row in self.rows]
        count = over.count(False)
        gaps = [index for index in range(count) if over[index]]
        movers = [index for index in range(count, len(over)) if not over[index]]
        for gap, mover in zip(gaps, movers, strict=True):
            self.rows[gap] = self.rows[mover]
        del self.rows[count:]
        if gaps:
            span = max(len(self.rows[gap].request.prompt_ids) + len(self.rows[gap].token_ids) for gap in gaps)
            to, source = torch.tensor([gaps, movers]).to(self._model.device)
            for cache in itertools.chain(*self._cache):
                cache[to, :, :span] = cache[source, :, :span]


class PaddedBatch:
    """Groups start together, padded on the left, and use the model's own cache until all are over."""

    def __init__(self, model: PreTrainedModel, max_rows: int) -> None:
        self.rows: list[Completion] = []
        self._model, self._max_rows = model, max_rows
        self._cache: dict[str, Any] = {}
        self._mask = torch.empty(0)

    @property
    def room(self) -> int:
        return 0 if self.rows else self._max_rows

    def advance(self, joining: list[list[Completion]]) -> None:
        if joining:
            self.rows = list(itertools.chain(*joining))
            prompts = [row.request.prompt_ids for row in self.rows]
            width = max(map(len, prompts))
            tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
            self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        else:
            tokens = torch.tensor([row.token_ids[-1:] for row in self.rows])
            self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        mask = self._mask.to(self._model.device)
        output = self._model(
            tokens.to(mask.device),
            # A purely recurrent model has a state in place of a past, and nothing there to mask.
            attention_mask=None if "cache_params" in self._cache else mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **self._cache,
        )
        self._cache = {name: output[name] for name in ("past_key_values", "cache_params") if name in output}
        if not self._cache:
            raise NotImplementedError("this model keeps no cache that is known here; use generator.backend=vllm")
        if going := [index for index, row in enumerate(self.rows) if not row.over]:
            extend([self.rows[index] for index in going], output.logits[going, -1])
        if all(row.over for row in self.rows):
            self.rows, self._cache = [], {}
