"""Runs one model over a micro-batch: the policy, its KL reference, or a teacher, which may be of another kind."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.learner.distributed.context import Team, not_for_teams, why_not_for_teams
from grpo.learner.logprobs import Logprobs
from grpo.learner.packing import MicroBatch, Packed, Packer, Padded
from grpo.learner.policy import LearnerSettings, Policy, Root
from grpo.model.expert_choices import EXPERTS, RoutingShape
from grpo.model.head import has_float32_head
from grpo.model.packs import use_packed_attention
from grpo.model.routing import Replay, open_routers
from grpo.model.source import Source
from grpo.model.tower import Tower
from grpo.types import TrainingSample

log = logging.getLogger(__name__)

# For probing, and for a rank that has nothing to train on: it must still take part in every collective.
FILLER = [TrainingSample([3, 1, 4, 1, 5, 9], [False] * 3 + [True] * 3)]
# The log-probabilities, and by name what else was measured. Each has an entry for each trained token.
Scored = tuple[Tensor, dict[str, Tensor]]
_MEASURES = ("entropy", "replayed_share", "expert_mismatch")


class Scoring:
    """Gives a model's log-probabilities and entropies for the trained tokens, by the fastest way that suits it."""

    @torch.no_grad()
    def __init__(
        self,
        title: str,
        root: Root,
        source: Source,
        settings: LearnerSettings,
        device: torch.device,
        dtype: torch.dtype,
        team: Team,
        vocabulary: int | None = None,
    ) -> None:
        """Takes for a teacher the policy's `vocabulary`, so that tokens which that can't sample get no probability."""
        self._root = root
        self._team = team
        replays = settings.config.replay_experts and source is not settings.teacher
        self._routing = root(_routing_to_replay) if replays else None
        why_not_packed = root(partial(use_packed_attention, context=settings.context))
        why_not_shared = team.size > 1 and why_not_for_teams(source, why_not_packed)
        if why_not_shared:  # its config did not tell, but a trial with its weights has
            raise not_for_teams(source, why_not_shared)
        if why_not_packed:
            log.info("The %s computes each episode's prompt anew, which is slower: %s.", title, why_not_packed)
        self.packer: Packer = Padded(device, dtype) if why_not_packed else Packed(device, dtype)
        probe = self.packer.micro_batch(FILLER)
        float32_head = has_float32_head(source.head_dtype, on_a_gpu=device.type == "cuda")
        self._logprobs: Logprobs = root(
            lambda model: Logprobs(model, settings.temperature, probe, float32_head, vocabulary)
        )
        self._tower = root(partial(Tower, source))

    def __call__(self, batch: MicroBatch) -> Scored:
        return self._root(partial(self._score, batch=batch, routing=self._routing))  # type: ignore[no-any-return]

    def through(self, root: Root, batch: MicroBatch) -> Scored:
        """Scores with the weights of `root`, which is this model or a copy of it, and chooses its own experts."""
        return root(partial(self._score, batch=batch, routing=None))  # type: ignore[no-any-return]

    def _score(self, model: PreTrainedModel, batch: MicroBatch, routing: RoutingShape | None) -> Scored:
        layout = batch.layout
        blocks = layout.inputs.get("grpo_attention")
        own_places = self._team.own_places(layout.tokens)
        with self._tower.showing(model, layout.media, layout.inputs, blocks, own_places) as inputs:
            shown = replace(batch, layout=replace(layout, inputs=inputs))
            logprobs, *measures = self._team.score(shown, partial(self._score_own_tokens, model, routing))
        return logprobs + self._tower.zero(model), dict(zip(_MEASURES, measures, strict=False))

    def _score_own_tokens(
        self, model: PreTrainedModel, routing: RoutingShape | None, batch: MicroBatch
    ) -> tuple[Tensor, ...]:
        """Returns the log-probabilities, and then the measures. Only a replay has those after the first."""
        inputs = dict(batch.layout.inputs)
        entries = inputs.pop(EXPERTS, None)
        if not routing:
            return self._logprobs(model, replace(batch, layout=replace(batch.layout, inputs=inputs)))
        if entries is None:  # every rank must give the same measures
            entries = inputs["input_ids"].new_zeros(*inputs["input_ids"].shape, routing.entry_bytes, dtype=torch.uint8)
        replay = Replay(routing, entries)
        layout = replace(batch.layout, inputs=inputs | replay.arguments)
        logprobs, entropy = self._logprobs(model, replace(batch, layout=layout))
        return logprobs, entropy, replay.is_given[batch.predictors].float(), replay.mismatch()[batch.predictors]


def _routing_to_replay(model: PreTrainedModel) -> RoutingShape | None:
    """Prepares a mixture of experts for replay. Returns None for any other model, and for one that can't be."""
    routing = RoutingShape.of(model.config)
    why_not = routing and open_routers(model, routing)
    if why_not:
        log.warning(
            "The learner can't replay the generator's choice of experts in this %s model, as %s. It chooses its own. "
            "To train like this without the warning, set learner.replay_experts=false.",
            model.config.model_type,
            why_not,
        )
        return None
    return routing


@dataclass(frozen=True)
class ReferenceScoring:
    """Scores as the policy does, but with the weights of the KL reference."""

    root: Root
    policy: Policy
    of_the_policy: Scoring

    @property
    def packer(self) -> Packer:
        return self.of_the_policy.packer

    def __call__(self, batch: MicroBatch) -> Scored:
        with self.policy.as_reference():
            return self.of_the_policy.through(self.root, batch)
