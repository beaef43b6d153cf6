"""One optimizer step, in two calls. `backward` only reads the weights: it may be abandoned, and it may
run while they are published or saved. `update` alone changes them."""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.episode import Episode, Group
from grpo.errors import InputError, RunError
from grpo.learner import objective, packing
from grpo.learner.flops import FlopCount, peak_flops
from grpo.learner.logprobs import Logprobs
from grpo.learner.weights import Weights
from grpo.model.packs import use_packed_attention
from grpo.model.source import Source

if TYPE_CHECKING:
    from grpo.config import Config, LearnerConfig

log = logging.getLogger(__name__)


class Abandoned(Exception):
    """The run is ending, and does not wait for the rest of this step."""


def learning_rate(step: int, config: "LearnerConfig") -> float:
    """For a step counted from 1. It is never 0, so that no step is wasted."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps)
    shape = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * shape[config.schedule]


class Learner:
    def __init__(self, source: Source, config: "Config", device: torch.device, dtype: torch.dtype, context: int):
        self.step = 0  # updates begun, so that a failed one matches no finished step
        self._source, self._config, self._run = source, config.learner, config.run
        self._abandoned = threading.Event()
        self._gradient_norm = math.nan
        self.weights = Weights(source.load(torch.float32), device, dtype, config.learner)

        self._lay_out = packing.packed
        if reason := use_packed_attention(self.model, context):
            log.info("The learner computes each episode's prompt anew, which is slower: %s.", reason)
            self._lay_out = packing.padded
        self._reference = None
        if config.learner.kl_coef:
            self._reference = source.load(dtype).to(device).requires_grad_(False)
            self._reference.set_attn_implementation(self.model.config._attn_implementation)
        probe = self._lay_out([([3, 1, 4], [Episode([1, 5, 9], [0.0] * 3, [True] * 3, "stop")])], 8, self.model)
        self._logprobs = Logprobs(self.model, config.rollout.temperature, next(probe))
        if config.learner.activation_checkpointing:
            _recompute_activations(self.model)
        if config.learner.compile:
            _compile(self.model)
        self._flops = FlopCount(self.model)
        self.peak_flops = peak_flops(device, dtype) if self._flops.is_exact else None

    @property
    def model(self) -> PreTrainedModel:
        return self.weights.model

    def backward(self, groups: list[Group]) -> dict[str, float]:
        """Computes the gradient of the mean loss over all of the step's tokens. Returns its metrics."""
        self.weights.clear_gradient()
        tokens = sum(sum(episode.mask) for group in groups for episode in group.trainable)
        # Without a KL term, an advantage of 0 adds nothing to the gradient. One runs anyway, for the metrics.
        families = [
            (group.prompt.token_ids, [e for e in group.trainable if e.advantage or self._reference]) for group in groups
        ]
        if not any(episodes for _, episodes in families):
            families = [(groups[0].prompt.token_ids, groups[0].trainable)]
        sums: dict[str, Tensor] = {}
        computed, flops = 0, 0.0
        with self._tracing():
            for batch in self._lay_out(families, self._config.micro_batch_tokens, self.model):
                if self._abandoned.is_set():
                    raise Abandoned
                for name, values in self._backward(batch, tokens).items():
                    sums[name] = values.sum() + sums.get(name, 0)
                computed, flops = computed + len(batch.targets), flops + self._flops(batch)
            # The step's one wait for the device.
            *totals, self._gradient_norm = torch.stack([*sums.values(), self.weights.gradient_norm()]).tolist()
        metrics = {
            name: total / (tokens if name == "loss" else computed) for name, total in zip(sums, totals, strict=True)
        }
        if not math.isfinite(metrics["loss"]) or not math.isfinite(self._gradient_norm):
            raise RunError(
                f"The loss ({metrics['loss']:.3g}) or the gradient's norm ({self._gradient_norm:.3g}) of step "
                f"{self.step + 1} is not finite; the weights are untouched. The log-probability gap was "
                f"{metrics['logprob_gap']:.3g}. Lower learner.lr or rollout.max_staleness, or set model.dtype=float32."
            )
        return {**metrics, "grad_norm": self._gradient_norm, "trained_tokens": tokens, "flops": flops}

    def update(self) -> float:
        """Applies the last `backward`. Returns the learning rate."""
        self.step += 1
        lr, limit = learning_rate(self.step, self._config), self._config.max_grad_norm
        self.weights.update(lr, shrink=self._gradient_norm / limit if limit else 1)
        return lr

    def abandon(self) -> None:
        """From any thread: `backward` leaves before its next micro-batch."""
        self._abandoned.set()

    def restore(self, folder: Path, step: int) -> None:
        self.weights.load(folder)
        self.step = step

    def export(self, folder: Path) -> None:
        """Writes the policy just as it was sampled from, in the compute type."""
        self.model.save_pretrained(folder)
        self._source.tokenizer.save_pretrained(folder)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        if self.step + 1 != self._run.profile_step:
            yield
            return
        with torch.profiler.profile() as profile:
            yield
        profile.export_chrome_trace(path := f"{self._run.dir}/logs/trace-step-{self.step + 1:06d}.json")
        log.info("The profiler's trace is in %s.", path)

    def _backward(self, batch: packing.MicroBatch, step_tokens: int) -> dict[str, Tensor]:
        reference = self._logprobs(self._reference, batch)[0] if self._reference else None
        logprobs, entropy = self._logprobs(self.model, batch)
        loss, clipped = objective.clipped(logprobs, batch.sampled_logprobs, batch.advantages, self._config)
        gap = (logprobs - batch.sampled_logprobs).abs()
        metrics = {"logprob_gap": gap, "entropy": entropy, "clip_share": clipped.float()}
        if reference is not None:
            metrics["kl"] = objective.kl_estimate(logprobs, reference)
            loss = loss + self._config.kl_coef * metrics["kl"]
        (loss.sum() / step_tokens).backward()
        return {name: values.detach() for name, values in {"loss": loss, **metrics}.items()}


def _layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _compile(model: PreTrainedModel) -> None:
    """Layer by layer: they share one compiled graph, where a whole model's would take many minutes."""
    for layer in _layers(model):
        # One compile thread, since more would be a pool of processes that the supervisor does not own.
        layer.compile(dynamic=True, options={"compile_threads": 1})


def _recompute_activations(model: PreTrainedModel) -> None:
    layers = _layers(model)
    if not layers or not model.supports_gradient_checkpointing:
        raise InputError("learner.activation_checkpointing: this model does not support it. Set it to false.")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in layers:
        layer.training = True  # it checkpoints only in training mode; its children's dropout stays off
