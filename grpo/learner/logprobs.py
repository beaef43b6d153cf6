"""Computes the log-probabilities and entropies of the trained tokens, without holding all the logits of a large batch.

Where the generator chose among some tokens only, both are those of the softmax over these tokens.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.learner.packing import MicroBatch
from grpo.model.head import float32_product
from grpo.model.masks import Masks
from grpo.model.token_sets import ALLOWED

log = logging.getLogger(__name__)

# Logits held at once: what a CPU's cache takes, or enough to fill a GPU.
_CHUNK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 26, "meta": 1 << 26}
# The logits that are kept for the backward pass, which computes the others again. On a GPU they are the last chunk.
_KEPT_ELEMENTS = 1 << 26
_MIN_CHUNK_WIDTH = 256
_FORBIDDEN = -1e30  # a forbidden token's logit; -inf would give NaN in a chunk that has no allowed token


@dataclass(frozen=True)
class Scaling:
    """Turns the output layer's product into logits: `cap * tanh(scale * product / cap) / temperature`."""

    scale: float
    cap: float | None
    temperature: float
    float32_head: bool = False  # the product is not rounded to the compute type

    def __call__(self, product: Tensor) -> Tensor:
        logits = product.float()
        if self.cap:
            return logits.mul(self.scale / self.cap).tanh_().mul_(self.cap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)

    def less(self, product: Tensor, offsets: Tensor) -> Tensor:
        """Returns the logits less each row's offset, in float32. Without a cap, that is one pass over them."""
        if self.cap:
            return self(product).sub_(offsets[:, None])
        return torch.add(-offsets[:, None], product, alpha=self.scale / self.temperature)


def _parts(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Splits the vocabulary, and not the tokens, so that the weight and its gradient are passed over once."""
    columns_that_fit = _CHUNK_ELEMENTS[hidden.device.type] // len(hidden)
    width = max(columns_that_fit // 64 * 64, _MIN_CHUNK_WIDTH)  # a multiple of 64
    return [slice(start, start + width) for start in range(0, len(weight), width)]


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None, part: slice, scaling: Scaling) -> Tensor:
    """Returns the output layer's product for one chunk of the vocabulary, as [tokens, chunk]."""
    linear = float32_product if scaling.float32_head else torch.nn.functional.linear
    return linear(hidden, weight[part], None if bias is None else bias[part])


def _targets_in(part: slice, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each target's column in the chunk, and whether it is there at all. No shape depends on the data."""
    offsets = targets - part.start
    columns = offsets.clamp(0, logits.shape[1] - 1)
    return columns[:, None], (columns == offsets)[:, None]


def _normaliser_and_mean(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's log-sum-exp, and its mean under its softmax. It writes one tensor of their size."""
    probabilities = logits.softmax(1)
    normaliser = logits.amax(1) - probabilities.amax(1).log()
    mean = probabilities[:, None] @ logits[:, None].mT  # [tokens, 1, 1]
    return normaliser, mean.flatten()


class _ChunkedLogprobs(torch.autograd.Function):
    """Keeps each token's normaliser and a bounded part of the logits. The backward pass computes the rest again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scaling: Scaling,
        masks: Masks | None,
        keeps_logits: bool,
    ) -> tuple[Tensor, Tensor]:
        # Hidden is [tokens, size], weight is [vocabulary, size], and targets is [tokens].
        # Each target's product starts as NaN, so that a target outside the vocabulary can't pass for a number.
        chosen = torch.full((len(hidden), 1), torch.nan, device=hidden.device)
        parts = _parts(hidden, weight)
        # For each chunk and token: the log-sum-exp of the chunk's logits, and their mean under the chunk's softmax.
        # These are made at once, since small results that outlive their chunks keep the heap from reusing those.
        normalisers, means = torch.empty(2, len(parts), len(hidden), device=hidden.device)
        first_kept = len(weight) - _KEPT_ELEMENTS // len(hidden) if keeps_logits else len(weight)
        ctx.kept = {}  # products, by their chunk's first column
        for index, part in enumerate(parts):
            product = _product(hidden, weight, bias, part, scaling)
            if part.start >= first_kept:
                ctx.kept[part.start] = product
            columns, here = _targets_in(part, product, targets)
            chosen = torch.where(here, product.gather(1, columns), chosen)
            logits = scaling(product)
            if masks:
                logits = logits.masked_fill(masks.forbidden(part.start, product.shape[1]), _FORBIDDEN)
            normalisers[index], means[index] = _normaliser_and_mean(logits)
        normaliser = normalisers.logsumexp(0)  # [tokens]
        entropy = (normaliser - (normalisers.softmax(0) * means).sum(0)).clamp(min=0)
        ctx.save_for_backward(hidden, weight, bias, targets, normaliser)
        ctx.scaling = scaling
        ctx.masks = masks
        ctx.mark_non_differentiable(entropy)
        return scaling(chosen[:, 0]) - normaliser, entropy

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser = ctx.saved_tensors
        scaling: Scaling = ctx.scaling
        # Each token's factor goes into the small tensors, which spares a pass over the logits.
        factor = outer[0][:, None] * -(scaling.scale / scaling.temperature)  # [tokens, 1]
        scaled_hidden = (hidden * factor).to(hidden.dtype)
        for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for part in reversed(_parts(hidden, weight)):  # those that were kept come first, and are freed
            product = ctx.kept.pop(part.start, None)
            if product is None:
                product = _product(hidden, weight, bias, part, scaling)
            columns, here = _targets_in(part, product, targets)
            logprobs = scaling.less(product, normaliser)
            if ctx.masks:
                logprobs.masked_fill_(ctx.masks.forbidden(part.start, product.shape[1]), _FORBIDDEN)
            # d logprob / d logit is 1 at the target, less each token's probability. This is its negative, in the
            # compute type. The 1 is taken off before the rounding, as the target's probability may be close to it.
            at_targets = logprobs.gather(1, columns).exp() - here.float()
            rounded = logprobs if hidden.dtype == logprobs.dtype else torch.empty_like(logprobs, dtype=hidden.dtype)
            gradient = torch.exp(logprobs, out=rounded).scatter_(1, columns, at_targets.to(hidden.dtype))
            if scaling.cap:
                # The derivative of tanh is 1 - tanh².
                gradient.mul_(1 - (scaling(product) * (scaling.temperature / scaling.cap)).square_())
            for_hidden += gradient @ weight[part]
            if for_weight is not None:
                torch.mm(gradient.T, scaled_hidden, out=for_weight[part])
            if for_bias is not None:
                for_bias[part] = factor[:, 0].to(hidden.dtype) @ gradient
        return for_hidden.mul_(factor).to(hidden.dtype), for_weight, for_bias, None, None, None, None


def chunked_logprobs(
    hidden: Tensor,
    head: torch.nn.Linear,
    targets: Tensor,
    scaling: Scaling,
    vocabulary: int | None = None,
    masks: Masks | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probabilities and the entropies, in float32, for hidden states [tokens, size].

    With `vocabulary`, they are those among that many first tokens, and with `masks` among the allowed ones.
    """
    weight: Tensor = head.weight
    bias: Tensor | None = head.bias
    if vocabulary:
        weight = weight[:vocabulary]
        bias = None if bias is None else bias[:vocabulary]
    keeps_logits = torch.is_grad_enabled()
    logprobs, entropy = _ChunkedLogprobs.apply(hidden, weight, bias, targets, scaling, masks, keeps_logits)  # type: ignore[no-untyped-call]
    if masks:  # rounding would leave a forced token a trace of a gradient
        logprobs = logprobs.masked_fill(masks.is_forced, 0)
    return logprobs, entropy


class Logprobs:
    """Scores micro-batches with a model, or with another of its kind, at the sampling temperature."""

    def __init__(
        self,
        model: PreTrainedModel,
        temperature: float,
        probe: MicroBatch,
        float32_head: bool,
        vocabulary: int | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        config = model.config.get_text_config()
        multiplier = getattr(config, "logit_scale", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        cap = getattr(config, "final_logit_softcapping", None)
        self._scaling = Scaling(multiplier / divisor, cap, temperature, float32_head)
        self.chunked = self._gives_the_models_logits(model, probe)
        if not self.chunked:
            log.info("This model's output layer is of its own kind, so the learner holds its full logits.")

    def __call__(self, model: PreTrainedModel, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Returns the log-probability and the entropy at each trained token."""
        masks = Masks(batch.tables[ALLOWED], batch.arrays[ALLOWED]) if ALLOWED in batch.tables else None
        if self.chunked:
            scaling = replace(self._scaling, temperature=batch.temperature or self._scaling.temperature)
            head = model.get_output_embeddings()
            return chunked_logprobs(hidden_states(model, batch), head, batch.targets, scaling, self._vocabulary, masks)
        logits = self._own_logits(model, batch)[:, : self._vocabulary]
        if masks:
            logits = logits.masked_fill(masks.forbidden(0, logits.shape[1]), _FORBIDDEN)
        logprobs = logits.log_softmax(1)
        entropy = torch.special.entr(logprobs.detach().exp()).sum(1)
        return logprobs.gather(1, batch.targets[:, None])[:, 0], entropy

    def _own_logits(self, model: PreTrainedModel, batch: MicroBatch) -> Tensor:
        logits: Tensor = model(**batch.layout.inputs, use_cache=False).logits
        return logits.flatten(0, 1)[batch.predictors].float() / (batch.temperature or self._scaling.temperature)

    @torch.no_grad()
    def _gives_the_models_logits(self, model: PreTrainedModel, probe: MicroBatch) -> bool:
        head = model.get_output_embeddings()
        if type(head) is not torch.nn.Linear or _body(model) is model:
            return False
        hidden = hidden_states(model, probe)
        expected = self._own_logits(model, probe)
        if (hidden.shape[1], expected.shape[1]) != (head.in_features, head.out_features):
            return False
        error = self._scaling(head(hidden.to(head.weight.dtype))) - expected
        tolerance = 2 * max(torch.finfo(model.dtype).eps, 1e-6) * expected.norm()
        # An error of NaN passes, since weights that are not finite are the first step's to report.
        return not error.norm() > tolerance


def _body(model: PreTrainedModel) -> torch.nn.Module:
    """Returns the module that gives the hidden states. Llama 4's classes don't declare theirs."""
    if model.base_model is not model:
        return model.base_model
    decoder: torch.nn.Module = model.get_decoder()
    return getattr(decoder, "model", decoder)


def hidden_states(model: PreTrainedModel, batch: MicroBatch) -> Tensor:
    """Returns the last layer's output at each place that predicts a trained token, as [tokens, size]."""
    states: Tensor = _body(model)(**batch.layout.inputs, use_cache=False)[0]
    return states.flatten(0, 1).index_select(0, batch.predictors).to(model.dtype)
