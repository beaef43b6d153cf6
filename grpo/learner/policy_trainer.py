"""Takes GRPO's steps with the learner's primitives, each in two calls.

`backward` only reads the weights. So it may be abandoned, and may run while they are synced or saved. `update` changes
them. With learner.updates_per_step, `backward` has the first part of the batch, and `update` all the other parts.
"""

import contextlib
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

import torch

from grpo.config.learner import lr_factor
from grpo.learner import distillation
from grpo.learner.episode_ratios import with_episode_ratios
from grpo.learner.learner import Learner
from grpo.learner.loss import Loss
from grpo.learner.packing import Samples
from grpo.learner.passes import Backward, largest_of
from grpo.types import TrainingSample

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Part:
    """Holds the groups of one update."""

    groups: list[Samples]  # without the samples that would give no gradient
    divisor: float  # of the summed losses; it counts those samples too


@dataclass
class _Step:
    """Holds a step between its `backward` and the end of its `update`."""

    later_parts: list[_Part]
    best_sample: TrainingSample
    known_metrics: dict[str, float]  # those that no backward pass changes
    passes: list[Backward] = field(default_factory=list)


class PolicyTrainer:
    """Turns batches of groups into updates of the policy."""

    def __init__(self, learner: Learner, step: int = 0, peak_lr: float | None = None) -> None:
        self.step = step  # it is counted before the update, so that a failed one is never saved
        self.learner = learner
        self._settings = learner.settings
        self._config = learner.settings.config
        self._peak_lr = peak_lr or self._config.lr
        self._loss = Loss(self._config, self._settings.max_episode_tokens)
        self._weight_norm: float | None = None  # after the last update
        self._current: _Step | None = None

    @property
    def peak_lr(self) -> float:
        return self._peak_lr

    def go_back(self, checkpoint: Path, step: int, peak_lr: float) -> None:
        """Takes up the weights of an earlier step, to go on from there at another learning rate."""
        self.learner.restore(checkpoint)
        self.step = step
        self._peak_lr = peak_lr
        self._weight_norm = None

    def backward(self, batch: list[Samples]) -> dict[str, float]:
        """Computes the gradient of the step's first update, and returns the metrics so far."""
        known_metrics: dict[str, float] = {"trained_tokens": sum(s.trained_tokens for s in itertools.chain(*batch))}
        if self._settings.teacher_weight:
            batch, known_metrics["teacher_kl"] = self._distilled(batch)
        first, *later = self._parts_of(batch)
        if self._loss.is_decoupled:  # by their turn, the weights of the step's start will be gone
            later = [replace(part, groups=self.learner.score(part.groups, "proximal_logprobs")) for part in later]
        self._current = _Step(later, max(itertools.chain(*batch), key=_merit), known_metrics)
        with self._tracing():
            self._current.passes.append(self._compute_gradient(first, on_policy_version=self.step))
        return _metrics_of(self._current)

    def update(self) -> dict[str, float]:
        """Applies the last `backward`, makes the step's other updates, and returns the whole step's metrics.

        An update whose loss or gradient is not finite is left out, and the metrics then have `skipped`.

        It also tries the new weights before anything builds on them. `weight_growth` is the factor by which their norm
        has grown. `drift` says by how many nats a token the batch's best sample is less likely than when it was
        sampled. Neither is finite if the weights overflow.
        """
        current = self._current
        assert current, "call backward first"
        norm_before = self._weight_norm or self.learner.weight_norm()
        self.step += 1
        lr = self._peak_lr * lr_factor(self.step, self._config.steps, self._config.warmup_steps, self._config.schedule)
        with self.learner.uninterrupted():
            self._apply(current.passes[-1], lr)
            for part in current.later_parts:
                current.passes.append(self._compute_gradient(part, on_policy_version=None))
                self._apply(current.passes[-1], lr)
            self._weight_norm = self.learner.weight_norm()
            drift = self._drift_of(current.best_sample)
        growth = self._weight_norm / norm_before if norm_before else 1.0
        return _metrics_of(current) | {"lr": lr, "weight_growth": growth, "drift": drift}

    def _distilled(self, batch: list[Samples]) -> tuple[list[Samples], float]:
        """Returns the batch with the teacher's term in its advantages, and the divergence from the teacher."""
        if self._settings.teacher:
            batch = distillation.with_teacher_logprobs(batch, self.learner, self._settings.teacher.vocabulary)
        else:  # a server has scored the samples already
            batch = distillation.at_sampling_temperature(batch, self.learner)
        return distillation.with_advantages(batch, self._settings.teacher_weight), distillation.divergence(batch)

    def _parts_of(self, batch: list[Samples]) -> Iterator[_Part]:
        count = min(self._config.updates_per_step, len(batch))
        cuts = [len(batch) * part // count for part in range(count + 1)]
        for start, end in itertools.pairwise(cuts):
            groups = batch[start:end]
            useful = [[sample for sample in group if self._loss.depends_on(sample)] for group in groups]
            # If no sample gives a gradient, one group runs anyway, for the metrics.
            yield _Part(useful if any(useful) else groups[:1], self._loss.divisor(list(itertools.chain(*groups))))

    def _compute_gradient(self, part: _Part, on_policy_version: int | None) -> Backward:
        """Takes the policy version that the weights are, or None once an update has moved them on from it."""
        groups = part.groups
        if self._config.kl_coef:
            groups = self.learner.score(groups, "reference_logprobs", model="reference")
        if self._loss.has_episode_ratio:
            groups = with_episode_ratios(groups, self.learner, self._loss.is_decoupled)
        loss = replace(self._loss, on_policy_version=on_policy_version)
        backward = self.learner.forward_backward(groups, loss, part.divisor)
        on_policy_tokens = backward.sums.pop("on_policy")
        squared_log_ratios = backward.sums.pop("on_policy_squares")
        if on_policy_tokens and _is_finite(backward):
            self._loss = replace(self._loss, rounding_variance=squared_log_ratios / on_policy_tokens)
        return backward

    def _apply(self, backward: Backward, lr: float) -> None:
        if _is_finite(backward):
            self.learner.optimizer_step(lr, backward.gradient_norm)

    def _drift_of(self, sample: TrainingSample) -> float:
        [[scored]] = self.learner.score([[sample]], "logprobs_now")
        drift = (sum(scored.trained("logprobs")) - sum(scored.trained("logprobs_now"))) / sample.trained_tokens
        temperature = sample.temperature or self._settings.temperature
        return float(drift * min(temperature, 1))  # a low temperature magnifies every change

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


def _is_finite(backward: Backward) -> bool:
    return math.isfinite(backward.sums["loss"] + backward.gradient_norm)


def _merit(sample: TrainingSample) -> tuple[bool, int, float]:
    """Ranks first the samples that the step should make likelier, and of those the freshest and best."""
    advantage = fmean(sample.trained("advantages"))
    return advantage > 0, sample.policy_version, advantage


def _metrics_of(step: _Step) -> dict[str, float]:
    """Returns the loss and the gradient's norm as means over the updates, and most others as means over the tokens."""
    sums: Counter[str] = Counter()
    maxima: dict[str, float] = {}
    for backward in step.passes:
        sums.update(backward.sums)
        maxima = largest_of(maxima, backward.maxima)
    tokens = sums.pop("tokens")
    metrics = step.known_metrics | maxima | {"flops": sums.pop("flops"), "loss": sums.pop("loss") / len(step.passes)}
    mismatch = sums.pop("expert_mismatch", 0)
    metrics |= {name: total / tokens for name, total in sums.items()}
    if sums["replayed_share"]:  # which is so far the number of the replayed tokens
        metrics["expert_mismatch"] = mismatch / sums["replayed_share"]
    if all(map(_is_finite, step.passes)):
        metrics["grad_norm"] = fmean(backward.gradient_norm for backward in step.passes)
    else:
        metrics["skipped"] = True
    return {name: value for name, value in metrics.items() if math.isfinite(value)}  # JSON has no NaN
