"""Computes one update's gradient, a micro-batch at a time on every rank, and again in less memory if that runs out."""

import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo.errors import InputError, RunError
from grpo.learner import out_of_memory, packing
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.flops import FlopCount
from grpo.learner.loss import Loss
from grpo.learner.optimizer import Optimizer
from grpo.learner.out_of_memory import MemorySettings, OutOfMemory
from grpo.learner.packing import Samples
from grpo.learner.policy import LearnerSettings, Policy
from grpo.learner.scoring import FILLER, Scoring

log = logging.getLogger(__name__)

_MAX_LOG_RATIO = 80  # for the metric, which must stay finite in float32


class Abandoned(Exception):
    """The run is ending, and does not wait for the rest of this step."""


@dataclass(frozen=True)
class Update:
    """Holds what every rank must know to compute one update's loss."""

    divisor: float
    is_first: bool  # of its step
    policy_version: int  # at the step's start
    rounding_variance: float
    is_supervised: bool


class Backward:
    def __init__(
        self,
        policy: Policy,
        scoring: Scoring,
        loss: Loss,
        optimizer: Optimizer,
        settings: LearnerSettings,
        ranks: Ranks,
        on_micro_batch: Callable[[], None],
    ) -> None:
        """Loads any KL reference. All ranks do this together."""
        config = settings.config
        self._policy, self._scoring, self._optimizer, self._ranks = policy, scoring, optimizer, ranks
        self._loss, self._on_micro_batch, self.abandoned = loss, on_micro_batch, threading.Event()
        self.flops = FlopCount(policy.root.model, settings.context)
        self.reference = policy.new_reference() if config.kl_coef else None
        self.memory = MemorySettings(config.micro_batch_tokens, config.activation_checkpointing)
        if config.activation_checkpointing:
            if not out_of_memory.can_checkpoint_activations(policy.root):
                raise InputError("learner.activation_checkpointing: this model does not support it. Set it to false.")
            self._checkpoint_activations_on_rank()
        ranks.register(self._backward_on_rank, self._checkpoint_activations_on_rank)

    def __call__(self, groups: list[Samples], update: Update) -> dict[str, float]:
        """Leaves the gradient with the optimizer, and returns its norm with the sums of the metrics. It is for rank 0.

        The passes are repeated, each time in less memory, until they fit. Later steps keep those settings.
        """
        size, first, step = self._ranks.size, self.memory, update.policy_version + 1
        while True:
            plan = packing.plan(self._scoring.packer, groups, (tried := self.memory).micro_batch_tokens, size)
            outcome = self._ranks.each(self._backward_on_rank, [(plan[rank::size], update) for rank in range(size)])
            if not isinstance(outcome, OutOfMemory):
                break
            self.memory = self._smaller_settings(outcome)
            message = "Step %d ran out of memory on a micro-batch of %d tokens. Repeating it with %s."
            log.info(message, step, outcome.tokens, self.memory)
            if self.memory.activation_checkpointing != tried.activation_checkpointing:
                self._ranks.all(self._checkpoint_activations_on_rank)
        if tried != first:
            log.warning("Step %d fitted in memory with %s. Keep these settings for the next start.", step, tried)
        return outcome

    def _backward_on_rank(self, share: list[Samples], update: Update) -> dict[str, float] | OutOfMemory:
        """Returns the sums of the metrics over all ranks, or on every rank the micro-batch that did not fit."""
        self._optimizer.clear_gradient()
        sums: dict[str, Any] = {}
        for number, samples in enumerate(share, start=1):
            if self.abandoned.is_set() and update.is_first:  # half a step could not be saved
                raise Abandoned
            failure = self._try_pass(samples, update, sums, is_last=number == len(share))
            if failure := next(filter(None, self._ranks.gather(failure)), None):
                if self._policy.collectives:
                    self._policy.collectives.reset()
                return failure
            self._on_micro_batch()
        on_device = {name: total for name, total in sums.items() if isinstance(total, Tensor)}
        # The update's one wait for the device.
        *totals, norm = torch.stack([*on_device.values(), self._optimizer.gradient_norm()]).tolist()
        everyones = self._ranks.gather(sums | dict(zip(on_device, totals, strict=True)))
        combined = {"grad_norm": norm}
        for name in dict.fromkeys(itertools.chain(*everyones)):
            combine = max if name == "ratio_max" else sum
            combined[name] = combine(of_rank.get(name, 0) for of_rank in everyones)
        return combined

    def _checkpoint_activations_on_rank(self) -> None:
        out_of_memory.checkpoint_activations(self._policy.root)

    def _smaller_settings(self, failure: OutOfMemory) -> MemorySettings:
        return self.memory.after(failure, out_of_memory.can_checkpoint_activations(self._policy.root))

    def _try_pass(self, samples: Samples, update: Update, sums: dict[str, Any], is_last: bool) -> OutOfMemory | None:
        if collectives := self._policy.collectives:
            collectives.begin_pass(is_last)
        try:
            self._pass(samples, update, sums)
            return None
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory.is_out_of_memory(error):
                raise
            failure = OutOfMemory(self._scoring.packer.size(samples), len(samples), f"{type(error).__name__}: {error}")
        if collectives and not collectives.can_catch_up:
            raise RunError(
                f"Rank {self._ranks.rank} ran out of memory on a micro-batch of {failure.tokens} tokens, and in this "
                f"torch a sharded step can't be repeated. Resume with {self._smaller_settings(failure)}, or upgrade "
                "to torch 2.13."
            )
        self._optimizer.clear_gradient()
        out_of_memory.free_memory()
        if collectives:
            collectives.restart_pass()
            self._pass([], update, sums)
        return failure

    def _pass(self, samples: Samples, update: Update, sums: dict[str, Any]) -> None:
        """Runs one micro-batch forward and backward, and adds its metrics to `sums`."""
        batch = self._scoring.packer.micro_batch(samples or FILLER)
        logprobs, entropy, reference = self._score(batch, with_reference=not update.is_supervised)
        if not samples:
            (0 * logprobs.sum()).backward()
            return
        on_policy = (batch.policy_versions == update.policy_version) & update.is_first
        variance = update.rounding_variance
        loss, metrics = (
            (-logprobs, {}) if update.is_supervised else self._loss(batch, logprobs, reference, on_policy, variance)
        )
        (loss.sum() * (self._ranks.size / update.divisor)).backward()  # FSDP takes the mean over the ranks
        by_token = {"loss": loss / update.divisor, "entropy": entropy, **metrics}
        totals = {name: values.detach().float().sum() for name, values in by_token.items()}
        for name, total in (totals | {"tokens": len(batch.targets), "flops": self.flops(batch)}).items():
            sums[name] = total + sums.get(name, 0)
        if not update.is_supervised:
            largest = (logprobs.detach() - batch.sampled_logprobs).max().clamp(max=_MAX_LOG_RATIO).exp()
            sums["ratio_max"] = torch.maximum(largest, sums.get("ratio_max", largest))

    def _score(self, batch: packing.MicroBatch, with_reference: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        score, reference = partial(self._scoring, batch=batch), None
        if self.reference and with_reference:
            with self._policy.as_reference():
                reference, _ = self.reference(score)
        logprobs, entropy = self._policy.root(score)
        return logprobs, entropy, reference
