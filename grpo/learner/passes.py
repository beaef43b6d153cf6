"""Runs samples through a model, a micro-batch at a time on every rank, and again in less memory if that runs out.

Rank 0 plans the micro-batches and calls the public methods. Every rank then runs the one that ends in `_on_rank`.
Each team of ranks gets a share of the micro-batches. Without context parallelism, a team is one rank.
"""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from grpo.errors import InputError, RunError, shorten
from grpo.learner import out_of_memory
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.flops import FlopCount
from grpo.learner.offloading import Offloading
from grpo.learner.optimizer import Optimizer
from grpo.learner.out_of_memory import MemorySettings, OutOfMemory
from grpo.learner.packing import MicroBatch, Packer, Samples
from grpo.learner.policy import LearnerSettings, Policy
from grpo.learner.scoring import FILLER, ReferenceScoring, Scoring

T = TypeVar("T")
log = logging.getLogger(__name__)

ModelName = Literal["policy", "reference", "teacher"]


@dataclass(frozen=True)
class TokenLosses:
    """Holds what a loss function gives for a micro-batch. Each tensor has an entry for each trained token."""

    loss: Tensor
    to_sum: dict[str, Tensor] = field(default_factory=dict)  # metrics whose sum is wanted
    to_max: dict[str, Tensor] = field(default_factory=dict)  # metrics whose largest value is wanted


# It gets the micro-batch and the policy's log-probabilities. It is sent to every rank, so it must pickle.
LossFunction = Callable[[MicroBatch, Tensor], TokenLosses]


@dataclass(frozen=True)
class Backward:
    """Describes a forward and backward pass over a whole batch, on all ranks."""

    gradient_norm: float
    sums: Counter[str]  # `loss`, `tokens`, `flops`, the measures of scoring.py, and the loss function's own
    maxima: dict[str, float]


class Passes:
    """Runs the forward and backward passes of the learner's models, within the memory that there is."""

    def __init__(
        self,
        policy: Policy,
        models: Mapping[ModelName, Scoring | ReferenceScoring],
        optimizer: Optimizer,
        settings: LearnerSettings,
        ranks: Ranks,
        before_each_pass: Callable[[], None],
    ) -> None:
        config = settings.config
        self.flops = FlopCount(policy.root.model, settings.context)
        self.memory = MemorySettings(config.micro_batch_tokens, config.activation_checkpointing)
        self._policy = policy
        self._team = policy.team
        self._models = models
        self._optimizer = optimizer
        self._ranks = ranks
        self._before_each_pass = before_each_pass
        self._saving = Offloading(policy.root).saving if config.offload_activations else contextlib.nullcontext
        if config.activation_checkpointing:
            if not out_of_memory.can_checkpoint_activations(policy.root):
                raise InputError("learner.activation_checkpointing: this model does not support it. Set it to false.")
            self._checkpoint_activations_on_rank()
        ranks.register(self._score_on_rank, self._backward_on_rank, self._checkpoint_activations_on_rank)

    def score(self, groups: list[Samples], model: ModelName) -> list[list[list[float]]]:
        """Returns the log-probabilities of the trained tokens, by group and by sample."""
        shares, by_rank = self._until_it_fits(self._models[model].packer, groups, self._score_on_rank, model)
        by_sample = {}
        for share, logprobs in zip(shares, by_rank[:: self._team.size], strict=True):
            remaining = iter(logprobs)
            for sample in itertools.chain(*share):
                by_sample[id(sample)] = list(itertools.islice(remaining, sample.trained_tokens))
        return [[by_sample[id(sample)] for sample in group] for group in groups]

    def forward_backward(self, groups: list[Samples], loss_function: LossFunction, divisor: float) -> Backward:
        """Leaves with the optimizer the gradient of the tokens' summed losses over the divisor."""
        packer = self._models["policy"].packer
        _, backward = self._until_it_fits(packer, groups, self._backward_on_rank, loss_function, divisor)
        return backward

    def _until_it_fits(
        self, packer: Packer, groups: list[Samples], on_rank: Callable[..., T | OutOfMemory], *arguments: Any
    ) -> tuple[list[list[Samples]], T]:
        """Returns each team's micro-batches, and the result. Settings that saved memory stay for later calls."""
        teams = self._ranks.size // self._team.size
        at_first = self.memory
        while True:
            plan = packer.plan(groups, self.memory.micro_batch_tokens, teams)
            shares = [plan[team::teams] for team in range(teams)]
            by_rank = [(share, *arguments) for share in shares for _ in range(self._team.size)]
            result = self._ranks.each(on_rank, by_rank)
            if not isinstance(result, OutOfMemory):
                break
            self._use_less_memory(result)
        if self.memory != at_first:
            log.warning("The step fitted in memory with %s. Keep these settings for the next start.", self.memory)
        return shares, result

    def _use_less_memory(self, failure: OutOfMemory) -> None:
        was_checkpointing = self.memory.activation_checkpointing
        self.memory = self._smaller_settings(failure)
        log.info("A micro-batch of %d tokens ran out of memory. Trying again with %s.", failure.tokens, self.memory)
        if self.memory.activation_checkpointing and not was_checkpointing:
            self._ranks.all(self._checkpoint_activations_on_rank)

    def _smaller_settings(self, failure: OutOfMemory) -> MemorySettings:
        return self.memory.after(failure, out_of_memory.can_checkpoint_activations(self._policy.root))

    def _checkpoint_activations_on_rank(self) -> None:
        out_of_memory.checkpoint_activations(self._policy.root)

    @torch.no_grad()
    def _score_on_rank(self, share: list[Samples], name: ModelName) -> list[list[float]] | OutOfMemory:
        """Returns, for each rank, the log-probabilities of all its team's trained tokens."""
        model = self._models[name]
        scored = []

        def forward(samples: Samples) -> None:
            logprobs, _ = model(model.packer.micro_batch(samples or FILLER))
            scored.append(logprobs if samples else logprobs[:0])

        failure = self._run_share(share, forward, model.packer)
        return failure or self._ranks.gather(torch.cat(scored).tolist())

    def _backward_on_rank(
        self, share: list[Samples], loss_function: LossFunction, divisor: float
    ) -> Backward | OutOfMemory:
        self._optimizer.clear_gradient()
        totals = _Totals()
        one_pass = partial(self._forward_and_backward, loss_function, divisor, totals)
        failure = self._run_share(share, one_pass, self._models["policy"].packer)
        return failure or totals.over_all_ranks(self._optimizer.gradient_norm(), self._ranks)

    def _forward_and_backward(
        self, loss_function: LossFunction, divisor: float, totals: "_Totals", samples: Samples
    ) -> None:
        model = self._models["policy"]
        batch = model.packer.micro_batch(samples or FILLER)
        with self._saving():
            logprobs, measures = model(batch)
        if not samples:
            (0 * logprobs.sum()).backward()
            return
        losses = loss_function(batch, logprobs)
        scale = self._ranks.size / divisor  # FSDP takes the mean over the ranks, and the sum is wanted
        (losses.loss.sum() * scale).backward()
        if self._team.member == 0:  # the others have the same values
            totals.add({"loss": losses.loss / divisor} | measures | losses.to_sum, losses.to_max)
            totals.counts.update({"tokens": len(batch.targets), "flops": self.flops(batch)})

    def _run_share(
        self, share: list[Samples], one_pass: Callable[[Samples], None], packer: Packer
    ) -> OutOfMemory | None:
        """Runs this rank's micro-batches. If one does not fit on any rank, all ranks stop and return that one."""
        collectives = self._policy.collectives
        for number, samples in enumerate(share, start=1):
            self._before_each_pass()
            if collectives:
                collectives.begin_pass(is_last=number == len(share))
            own_failure = self._try_pass(samples, one_pass, packer)
            failures = [failure for failure in self._ranks.gather(own_failure) if failure]
            if failures:
                if collectives:
                    collectives.reset()
                return failures[0]
        return None

    def _try_pass(self, samples: Samples, one_pass: Callable[[Samples], None], packer: Packer) -> OutOfMemory | None:
        collectives = self._policy.collectives
        try:
            one_pass(samples)
            return None
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory.is_out_of_memory(error):
                raise
            failure = OutOfMemory(packer.size(samples), len(samples), f"{type(error).__name__}: {error}")
            if out_of_memory.is_of_a_collective(error) or (collectives and collectives.is_broken):
                raise RunError(
                    f"Rank {self._ranks.rank} ran out of memory inside a collective, which can't be repeated. Resume "
                    f"with a lower learner.micro_batch_tokens, or with more GPUs. {shorten(failure.cause, 400)}"
                ) from error
        if collectives and not collectives.can_catch_up:
            raise RunError(
                f"Rank {self._ranks.rank} ran out of memory on a micro-batch of {failure.tokens} tokens, and in this "
                f"torch a sharded step can't be repeated. Resume with {self._smaller_settings(failure)}, or upgrade "
                "to torch 2.13."
            )
        if torch.is_grad_enabled():  # half of a gradient is of no use, and takes memory
            self._optimizer.clear_gradient()
        out_of_memory.free_memory()
        if collectives:  # the other ranks wait in a collective, which a pass on a few tokens makes up for
            collectives.restart_pass()
            awaited = samples or FILLER
            with self._team.catching_up(packer.size(awaited), sum(sample.trained_tokens for sample in awaited)):
                one_pass([])
        return failure


class _Totals:
    """Adds up one rank's metrics on its device, so that no micro-batch waits for a value to come back."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # of what the host knows
        self._sums: dict[str, Tensor] = {}
        self._maxima: dict[str, Tensor] = {}

    def add(self, to_sum: dict[str, Tensor], to_max: dict[str, Tensor]) -> None:
        for name, values in to_sum.items():
            self._sums[name] = values.detach().float().sum() + self._sums.get(name, 0)
        for name, values in to_max.items():
            largest = values.detach().float().max()
            self._maxima[name] = torch.maximum(largest, self._maxima.get(name, largest))

    def over_all_ranks(self, gradient_norm: Tensor, ranks: Ranks) -> Backward:
        # This is the backward pass's one wait for the device.
        norm, *values = torch.stack([gradient_norm, *self._sums.values(), *self._maxima.values()]).tolist()
        own_sums = dict(zip(self._sums, values, strict=False)) | self.counts
        own_maxima = dict(zip(self._maxima, values[len(self._sums) :], strict=True))
        sums: Counter[str] = Counter()
        maxima: dict[str, float] = {}
        for rank_sums, rank_maxima in ranks.gather((own_sums, own_maxima)):
            sums.update(rank_sums)
            maxima = largest_of(maxima, rank_maxima)
        return Backward(norm, sums, maxima)


def largest_of(a: dict[str, float], b: dict[str, float]) -> dict[str, float]:
    return a | {name: max(value, a.get(name, value)) for name, value in b.items()}
