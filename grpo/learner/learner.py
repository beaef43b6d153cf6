"""Takes training steps, each in two calls.

`backward` only reads the weights, so it may be abandoned, and may run while they are synced or saved. `update` alone
changes them: with learner.updates_per_step, `backward` has the first part of the batch, and `update` all the others.
Only rank 0 calls the public methods, and they have every rank run one that ends in `_on_rank`.
"""

import contextlib
import itertools
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo.errors import InputError, RunError
from grpo.learner import host_memory, out_of_memory, packing
from grpo.learner.distillation import add_advantages
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.flops import FlopCount, peak_flops
from grpo.learner.loss import Loss
from grpo.learner.optimizer import Optimizer, learning_rate
from grpo.learner.out_of_memory import MemorySettings, OutOfMemory
from grpo.learner.packing import Samples
from grpo.learner.policy import LearnerSettings, Policy, Root
from grpo.learner.scoring import FILLER, Scoring
from grpo.model.hardware import dtype_name, expect_changing_shapes
from grpo.model.source import Source
from grpo.types import TrainingSample

log = logging.getLogger(__name__)


class Abandoned(Exception):
    """The run is ending, and does not wait for the rest of this step."""


@dataclass(frozen=True)
class _Update:
    """Holds what every rank must know to compute one update's loss."""

    divisor: float
    is_first: bool  # of its step
    policy_version: int  # at the step's start
    rounding_variance: float
    is_supervised: bool


class Learner:
    def __init__(
        self, source: Source, settings: LearnerSettings, device: torch.device, dtype: torch.dtype, ranks: Ranks
    ) -> None:
        """Loads the model. All ranks do this together."""
        config, context = settings.config, settings.context
        self.step = 0  # counted before the update, so that a failed one is never saved
        self.ranks, self.dtype_name = ranks, dtype_name(dtype)
        self.peak_lr = config.lr  # a rollback lowers it
        self.on_micro_batch: Callable[[], None] = lambda: None  # called on the learner's thread
        self._config, self._settings = config, settings
        self._abandoned = threading.Event()
        self._gradient_norm = math.nan
        self._rounding_variance = 0.0  # of a token's log-ratio, in the last on-policy samples
        self._loss = Loss(config, settings.max_episode_tokens)
        self._later_parts: list[tuple[list[Samples], float]] = []  # of the step's batch, each with its divisor
        self._sums: Counter[str] = Counter()  # of the step's metrics
        self._teacher_metrics: dict[str, float] = {}
        self._weight_norm: float | None = None  # after the last checked update
        self._best_sample = FILLER[0]  # of the step's batch
        expect_changing_shapes(device)
        self.policy = Policy(source, settings, device, dtype, ranks)
        self._optimizer = Optimizer(self.policy.by_checkpoint_name, config)
        root = self.policy.root
        self._scoring = Scoring("learner", root, source.vision, settings, device, dtype, ranks)
        self._packer = self._scoring.packer
        if teacher := settings.teacher:
            self._teacher = Scoring(
                "teacher", self.policy.new_frozen(teacher), teacher.vision, settings, device, dtype, ranks
            )
        self._reference = self.policy.new_reference() if config.kl_coef else None
        self._memory_settings = MemorySettings(config.micro_batch_tokens, config.activation_checkpointing)
        if config.activation_checkpointing:
            if not out_of_memory.can_checkpoint_activations(root):
                raise InputError("learner.activation_checkpointing: this model does not support it. Set it to false.")
            self._checkpoint_activations_on_rank()
        if config.compile:
            _compile(root)
        self._flops = FlopCount(root.model, context)
        self.peak_flops = peak * ranks.size if self._flops.is_exact and (peak := peak_flops(device, dtype)) else None
        ranks.register(self._backward_on_rank, self._update_on_rank, self._checkpoint_activations_on_rank)
        ranks.register(self._take_snapshot_on_rank, self._save_on_rank, self._restore_on_rank, self._score_on_rank)
        ranks.register(
            self._teach_on_rank, self._end_warm_start_on_rank, self._probe_on_rank, self._weight_norm_on_rank
        )

    @property
    def checkpoint_bytes(self) -> int:
        return 3 * 4 * sum(weight.master.numel() for weight in self.policy.trained.values())

    def backward(self, batch: list[Samples]) -> dict[str, float]:
        """Computes the gradient of the step's first update, and returns the metrics so far. It takes groups."""
        self._teacher_metrics = self._distil(batch) if self._settings.teacher_weight else {}
        self._best_sample = max(itertools.chain(*batch), key=_merit)
        count = min(self._config.updates_per_step, len(batch))
        cuts = itertools.pairwise(len(batch) * part // count for part in range(count + 1))
        first, *self._later_parts = (self._part(batch[start:end]) for start, end in cuts)
        self._sums = Counter(trained_tokens=sum(sum(sample.loss_mask) for group in batch for sample in group))
        with self._tracing():
            self._compute_gradient(*first, is_first=True)
        if self._later_parts and self._loss.is_decoupled:
            later, limit = (
                [g for groups, _ in self._later_parts for g in groups],
                self._memory_settings.micro_batch_tokens,
            )
            for sample, logprobs in self._scoring.score(later, limit, self._score_on_rank):
                sample.proximal_logprobs[:] = logprobs
        return self._metrics()

    def update(self) -> dict[str, float]:
        """Applies the last `backward`, makes the step's other updates, and returns the whole step's metrics.

        An update whose loss or gradient is not finite is left out, and the metrics then have `skipped`.
        """
        self.step += 1
        lr = learning_rate(self.step, self._config.model_copy(update={"lr": self.peak_lr}))
        while True:
            self._apply_gradient(lr)
            if not self._later_parts:
                return self._metrics() | {"lr": lr}
            self._compute_gradient(*self._later_parts.pop(0), is_first=False)

    def checked_update(self) -> dict[str, float]:
        """Makes the update, and tries the new weights before anything builds on them. That adds two metrics.

        `weight_growth` is the factor by which their norm has grown. `drift` says by how many nats a token the batch's
        best sample is less likely than when it was sampled. Neither is finite if the weights overflow.
        """
        before = self._weight_norm or self.ranks.all(self._weight_norm_on_rank)
        metrics, self._weight_norm = self.update(), self.ranks.all(self._weight_norm_on_rank)
        return metrics | {"weight_growth": self._weight_norm / before if before else 1.0, "drift": self._drift()}

    def supervised_step(self, samples: Samples, lr: float) -> dict[str, float]:
        """Takes a step of the warm start, on the mean cross-entropy of the tokens with a loss. `step` stays 0."""
        self._sums = Counter(trained_tokens=(tokens := sum(sum(sample.loss_mask) for sample in samples)))
        self._compute_gradient([samples], tokens, is_first=True, is_supervised=True)
        self._apply_gradient(lr)
        if self._sums["skipped"] or not math.isfinite(self.ranks.all(self._weight_norm_on_rank)):
            raise RunError(
                "The warm start's loss or weights are not finite. Lower warm_start.lr, or set model.dtype=float32."
            )
        return self._metrics() | {"lr": lr}

    def end_warm_start(self) -> None:
        """Makes these weights the KL reference. AdamW starts anew, as the policy's gradient has another scale."""
        self.ranks.all(self._end_warm_start_on_rank)

    def take_snapshot(self) -> bool:
        """Copies what `save` writes, and returns whether the host had room. It may run beside `backward`."""
        return self.ranks.all(self._take_snapshot_on_rank, channel="disk")

    def save(self, folder: Path, from_snapshot: bool = False) -> None:
        """Writes the master weights and the optimizer's state. Only a snapshot may be written beside `update`."""
        self.ranks.all(self._save_on_rank, folder, from_snapshot, channel="disk")

    def restore(self, folder: Path, step: int) -> None:
        self.ranks.all(self._restore_on_rank, folder)
        self.step, self._weight_norm = step, None

    def abandon(self) -> None:
        """Makes `backward` leave before its next micro-batch, unless other ranks wait for it. It is thread-safe."""
        if self.ranks.size == 1:
            self._abandoned.set()

    def _part(self, groups: list[Samples]) -> tuple[list[Samples], float]:
        """Returns the samples that one update must compute, and its loss's divisor."""
        divisor = self._loss.divisor([sample for group in groups for sample in group])
        if self._loss.needs_advantage:  # if no sample has one, some run anyway, for the metrics
            useful = [[sample for sample in group if any(sample.advantages)] for group in groups]
            groups = useful if any(useful) else groups[:1]
        return groups, divisor

    def _distil(self, batch: list[Samples]) -> dict[str, float]:
        if self._settings.teacher:  # at temperature 1, as a server gives them; the copies share their samples' lists
            copies = [[replace(sample, temperature=1.0) for sample in group] for group in batch]
            limit = self._memory_settings.micro_batch_tokens
            for sample, logprobs in self._teacher.score(copies, limit, self._teach_on_rank):
                sample.teacher_logprobs[:] = logprobs
        return {"teacher_kl": add_advantages([*itertools.chain(*batch)], self._settings.teacher_weight)}

    def _apply_gradient(self, lr: float) -> None:
        limit = self._config.max_grad_norm
        if math.isfinite(self._gradient_norm):
            self.ranks.all(self._update_on_rank, lr, self._gradient_norm / limit if limit else 1)

    def _compute_gradient(
        self, groups: list[Samples], divisor: float, is_first: bool, is_supervised: bool = False
    ) -> None:
        step = self.step + is_first
        update = _Update(divisor, is_first, step - 1, self._rounding_variance, is_supervised)
        sums = self._backward_within_memory(groups, update, step)
        on_policy, squares = sums.pop("on_policy", 0), sums.pop("on_policy_squares", 0)
        if not math.isfinite(sums["loss"] + self._gradient_norm):
            self._gradient_norm, self._sums["skipped"] = math.nan, True
        elif on_policy:
            self._rounding_variance = squares / on_policy
        self._sums.update(sums | {"grad_norm": self._gradient_norm, "updates": 1})

    def _metrics(self) -> dict[str, float]:
        sums = dict(self._sums)
        updates, tokens = sums.pop("updates"), sums.pop("tokens")
        counts = {"loss": updates, "grad_norm": updates, "trained_tokens": 0, "flops": 0, "skipped": 0}
        metrics = {name: total / n if (n := counts.get(name, tokens)) else total for name, total in sums.items()}
        metrics |= self._teacher_metrics
        return {name: value for name, value in metrics.items() if math.isfinite(value)}  # JSON has no NaN

    def _drift(self) -> float:
        limit = self._memory_settings.micro_batch_tokens
        [(sample, now)] = self._scoring.score([[self._best_sample]], limit, self._probe_on_rank)
        drift = (sum(itertools.compress(sample.logprobs, sample.loss_mask)) - sum(now)) / max(len(now), 1)
        return drift * min(sample.temperature or self._settings.temperature, 1)  # a low one magnifies every change

    def _probe_on_rank(self, share: list[Samples]) -> list[list[float]]:
        return self._scoring.score_share(share, self.on_micro_batch)  # as a part of the update, it is never abandoned

    def _weight_norm_on_rank(self) -> float:
        return math.hypot(*self.ranks.gather(self._optimizer.weight_norm()))

    def _score_on_rank(self, share: list[Samples]) -> list[list[float]]:
        return self._scoring.score_share(share, self._before_scoring)

    def _teach_on_rank(self, share: list[Samples]) -> list[list[float]]:
        return self._teacher.score_share(share, self._before_scoring)

    def _before_scoring(self) -> None:
        self.on_micro_batch()
        if self._abandoned.is_set():
            raise Abandoned

    def _end_warm_start_on_rank(self) -> None:
        self._optimizer.forget()
        if self._reference:
            self.policy.copy_into(self._reference)

    def _backward_on_rank(self, share: list[Samples], update: _Update) -> dict[str, float] | OutOfMemory:
        """Returns the sums of the metrics over all ranks, or on every rank the micro-batch that did not fit."""
        self._optimizer.clear_gradient()
        sums: dict[str, Any] = {}
        for number, samples in enumerate(share, start=1):
            if self._abandoned.is_set() and update.is_first:  # half a step could not be saved
                raise Abandoned
            failure = self._try_pass(samples, update, sums, is_last=number == len(share))
            if failure := next(filter(None, self.ranks.gather(failure)), None):
                if self.policy.collectives:
                    self.policy.collectives.reset()
                return failure
            self.on_micro_batch()
        on_device = {name: total for name, total in sums.items() if isinstance(total, Tensor)}
        # The update's one wait for the device.
        *totals, self._gradient_norm = torch.stack([*on_device.values(), self._optimizer.gradient_norm()]).tolist()
        everyones = self.ranks.gather(sums | dict(zip(on_device, totals, strict=True)))
        return {name: sum(sums.get(name, 0) for sums in everyones) for sums in everyones for name in sums}

    def _checkpoint_activations_on_rank(self) -> None:
        out_of_memory.checkpoint_activations(self.policy.root)

    def _update_on_rank(self, lr: float, shrink: float) -> None:
        self._optimizer.update(lr, shrink)
        self.policy.follow_masters()

    def _take_snapshot_on_rank(self) -> bool:
        on_this_node = self.checkpoint_bytes * self.ranks.on_this_node / self.ranks.size
        # Half stays free, since the kernel kills a job that runs out.
        if fits := all(self.ranks.gather(2 * on_this_node < host_memory.free_bytes(), "disk")):
            self._optimizer.take_snapshot()
            self.ranks.gather(None, "disk")  # no update may begin until every rank has its copy
        return fits

    def _save_on_rank(self, folder: Path, from_snapshot: bool) -> None:
        self._optimizer.save(folder, self.ranks.groups["disk"], from_snapshot)

    def _restore_on_rank(self, folder: Path) -> None:
        self._optimizer.load(folder, self.ranks.groups["learner"])
        self.policy.follow_masters()

    def _backward_within_memory(self, groups: list[Samples], update: _Update, step: int) -> dict[str, float]:
        """Repeats the update's passes, each time in less memory, until they fit. Later steps keep those settings."""
        size, first = self.ranks.size, self._memory_settings
        while True:
            plan = packing.plan(self._packer, groups, (tried := self._memory_settings).micro_batch_tokens, size)
            outcome = self.ranks.each(self._backward_on_rank, [(plan[rank::size], update) for rank in range(size)])
            if not isinstance(outcome, OutOfMemory):
                break
            self._memory_settings = self._smaller_settings(outcome)
            message = "Step %d ran out of memory on a micro-batch of %d tokens. Repeating it with %s."
            log.info(message, step, outcome.tokens, self._memory_settings)
            if self._memory_settings.activation_checkpointing != tried.activation_checkpointing:
                self.ranks.all(self._checkpoint_activations_on_rank)
        if tried != first:
            log.warning("Step %d fitted in memory with %s. Keep these settings for the next start.", step, tried)
        return outcome

    def _smaller_settings(self, failure: OutOfMemory) -> MemorySettings:
        return self._memory_settings.after(failure, out_of_memory.can_checkpoint_activations(self.policy.root))

    def _try_pass(self, samples: Samples, update: _Update, sums: dict[str, Any], is_last: bool) -> OutOfMemory | None:
        if collectives := self.policy.collectives:
            collectives.begin_pass(is_last)
        try:
            self._pass(samples, update, sums)
            return None
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory.is_out_of_memory(error):
                raise
            failure = OutOfMemory(self._packer.size(samples), len(samples), f"{type(error).__name__}: {error}")
        if collectives and not collectives.can_catch_up:
            raise RunError(
                f"Rank {self.ranks.rank} ran out of memory on a micro-batch of {failure.tokens} tokens, and in this "
                f"torch a sharded step can't be repeated. Resume with {self._smaller_settings(failure)}, or upgrade "
                "to torch 2.13."
            )
        self._optimizer.clear_gradient()
        out_of_memory.free_memory()
        if collectives:
            collectives.restart_pass()
            self._pass([], update, sums)
        return failure

    def _pass(self, samples: Samples, update: _Update, sums: dict[str, Any]) -> None:
        """Runs one micro-batch forward and backward, and adds its metrics to `sums`."""
        batch = self._packer.micro_batch(samples or FILLER)
        logprobs, entropy, reference = self._score(batch, with_reference=not update.is_supervised)
        if not samples:
            (0 * logprobs.sum()).backward()
            return
        on_policy = (batch.policy_versions == update.policy_version) & update.is_first
        variance = update.rounding_variance
        loss, metrics = (
            (-logprobs, {}) if update.is_supervised else self._loss(batch, logprobs, reference, on_policy, variance)
        )
        (loss.sum() * (self.ranks.size / update.divisor)).backward()  # FSDP takes the mean over the ranks
        by_token = {"loss": loss / update.divisor, "entropy": entropy, **metrics}
        totals = {name: values.detach().float().sum() for name, values in by_token.items()}
        for name, total in (totals | {"tokens": len(batch.targets), "flops": self._flops(batch)}).items():
            sums[name] = total + sums.get(name, 0)

    def _score(self, batch: packing.MicroBatch, with_reference: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        score, reference = partial(self._scoring, batch=batch), None
        if self._reference and with_reference:
            with self.policy.as_reference():
                reference, _ = self._reference(score)
        logprobs, entropy = self.policy.root(score)
        return logprobs, entropy, reference

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        step, file = self._settings.trace or (None, None)
        if step != self.step + 1:
            yield
            return
        with torch.profiler.profile() as profile:
            yield
        profile.export_chrome_trace(str(file))
        log.info("The profiler's trace is in %s.", file)


def _merit(sample: TrainingSample) -> tuple[bool, int, float]:
    """Ranks first the samples that the step should make likelier, and of those the freshest and best."""
    advantages = list(itertools.compress(sample.advantages, sample.loss_mask))
    advantage = sum(advantages) / len(advantages) if advantages else -math.inf
    return advantage > 0, sample.policy_version, advantage


def _compile(root: Root) -> None:
    """Compiles layer by layer. The layers share one graph, where a whole model's would take many minutes."""
    for layer in root.layers:
        # One compile thread, since more would be a pool of processes that the supervisor does not own.
        layer.compile(dynamic=True, options={"compile_threads": 1})
