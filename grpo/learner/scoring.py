"""Runs one model over training samples: the policy, or a teacher, which may be of another architecture."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.learner import packing
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.logprobs import Logprobs
from grpo.learner.packing import Samples
from grpo.learner.policy import LearnerSettings, Root
from grpo.model.head import has_float32_head
from grpo.model.packs import use_packed_attention
from grpo.model.source import Source
from grpo.model.tower import Tower
from grpo.types import TrainingSample

log = logging.getLogger(__name__)

# For probing, and for a rank that has nothing to train on: it must still take part in every collective.
FILLER = [TrainingSample([3, 1, 4, 1, 5, 9], [False] * 3 + [True] * 3, [0.0] * 6, [0.0] * 6)]


class Scoring:
    @torch.no_grad()
    def __init__(
        self,
        title: str,
        root: Root,
        source: Source,
        settings: LearnerSettings,
        device: torch.device,
        dtype: torch.dtype,
        ranks: Ranks,
    ) -> None:
        self._root, self._ranks = root, ranks
        if reason := root(partial(use_packed_attention, context=settings.context)):
            log.info("The %s computes each episode's prompt anew, which is slower: %s.", title, reason)
        self.packer = (packing.Padded if reason else packing.Packed)(device, dtype)
        probe = self.packer.micro_batch(FILLER)
        float32_head = has_float32_head(source.head_dtype, on_a_gpu=device.type == "cuda")
        self.logprobs = root(
            partial(Logprobs, temperature=settings.temperature, probe=probe, float32_head=float32_head)
        )
        self._tower = root(partial(Tower, source.vision))

    def __call__(self, model: PreTrainedModel, batch: packing.MicroBatch) -> tuple[Tensor, Tensor]:
        """Returns the trained tokens' log-probabilities and entropies, by this model or by its reference."""
        with self._tower.showing(model, batch.flat_ids, batch.inputs, batch.inputs.get("grpo_attention")) as inputs:
            logprobs, entropy = self.logprobs(model, replace(batch, inputs=inputs))
        return logprobs + self._tower.zero(model), entropy

    def score(
        self, groups: list[Samples], limit: int, on_rank: Callable[[list[Samples]], list[list[float]]]
    ) -> list[tuple[TrainingSample, list[float]]]:
        """Returns each sample with its trained tokens' log-probabilities. `on_rank` must call `score_share`."""
        size, scored = self._ranks.size, []
        plan = packing.plan(self.packer, groups, limit, size)
        for rank, values in enumerate(map(iter, self._ranks.each(on_rank, [(plan[r::size],) for r in range(size)]))):
            scored += [
                (s, list(itertools.islice(values, sum(s.loss_mask)))) for s in itertools.chain(*plan[rank::size])
            ]
        return scored

    @torch.no_grad()
    def score_share(self, share: list[Samples], before_each: Callable[[], None]) -> list[list[float]]:
        """Returns the log-probabilities of each rank's trained tokens."""
        scored = []
        for samples in share:
            before_each()
            logprobs, _ = self._root(partial(self, batch=self.packer.micro_batch(samples or FILLER)))
            scored.append(logprobs if samples else logprobs[:0])
        return self._ranks.gather(torch.cat(scored).tolist())
