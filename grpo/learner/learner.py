"""One optimizer step, in two calls. `backward` only reads the weights: it may be abandoned, and it may
run while they are published or saved. `update` alone changes them.

Only rank 0 calls the public methods. Each has every rank run the method that ends in `_together`.
"""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.errors import InputError, RunError
from grpo.learner import objective, out_of_memory, packing
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.flops import FlopCount, peak_flops
from grpo.learner.logprobs import Logprobs
from grpo.learner.optimizer import Optimizer, learning_rate
from grpo.learner.out_of_memory import Footprint, Overflow
from grpo.learner.policy import Policy, Root
from grpo.model.hardware import dtype_name, expect_changing_shapes
from grpo.model.packs import use_packed_attention
from grpo.model.source import Source
from grpo.types import Episode, Group

if TYPE_CHECKING:
    from grpo.config.root import Config

log = logging.getLogger(__name__)

# For probing, and for a rank that has nothing to train on: it must still take part in every collective.
_FILLER = [([3, 1, 4], [Episode([1, 5, 9], [0.0] * 3, [True] * 3, "stop")])]


class Abandoned(Exception):
    """The run is ending, and does not wait for the rest of this step."""


class Learner:
    def __init__(
        self, source: Source, config: "Config", device: torch.device, dtype: torch.dtype, context: int, ranks: Ranks
    ) -> None:
        """All ranks build theirs together."""
        self.step = 0  # updates begun, so that a failed one matches no finished step
        self.ranks, self.dtype_name = ranks, dtype_name(dtype)
        self._config, self._run, self._longest = config.learner, config.run, config.max_episode_tokens
        self._abandoned = threading.Event()
        self._gradient_norm = math.nan
        self._objective = objective.find(config.learner.loss)
        expect_changing_shapes(device)
        self.policy = Policy(source, config, device, dtype, ranks)
        self._optimizer = Optimizer(self.policy.stored, config.learner)
        root = self.policy.root
        with torch.no_grad():
            if reason := root(partial(use_packed_attention, context=context)):
                log.info("The learner computes each episode's prompt anew, which is slower: %s.", reason)
            self._layout = (packing.Padded if reason else packing.Packed)(device, dtype)
            probe = self._layout.micro_batch(_FILLER)
            self._logprobs = root(partial(Logprobs, temperature=config.rollout.temperature, probe=probe))
        self._reference = self.policy.new_reference() if config.learner.kl_coef else None
        self._footprint = Footprint(config.learner.micro_batch_tokens, config.learner.activation_checkpointing)
        if config.learner.activation_checkpointing:
            if not out_of_memory.can_checkpoint_activations(root):
                raise InputError("learner.activation_checkpointing: this model does not support it. Set it to false.")
            self.checkpoint_activations_together()
        if config.learner.compile:
            _compile(root)
        self._flops = FlopCount(root.model, context)
        self.peak_flops = peak * ranks.size if self._flops.is_exact and (peak := peak_flops(device, dtype)) else None

    @property
    def model(self) -> PreTrainedModel:
        return self.policy.whole

    @property
    def checkpoint_bytes(self) -> int:
        return 3 * 4 * sum(weight.master.numel() for weight in self.policy.trained.values())

    def backward(self, groups: list[Group]) -> dict[str, float]:
        """Computes the gradient of the whole step's loss. Returns its metrics."""
        lengths = [sum(episode.mask) for group in groups for episode in group.trainable]
        counts = {"token": sum(lengths), "episode": len(lengths), "constant": len(lengths) * self._longest}
        # An advantage of 0 mostly adds nothing to the gradient. One group runs anyway, for the metrics.
        all_count = self._reference or self._config.loss not in objective.BUILT_IN
        families = [
            (group.prompt.token_ids, [e for e in group.trainable if e.advantage or all_count]) for group in groups
        ]
        if not any(episodes for _, episodes in families):
            families = [(groups[0].prompt.token_ids, groups[0].trainable)]
        with self._tracing():
            sums = self._backward_within_memory(families, counts[self._config.normalization])
        loss, flops, computed = (sums.pop(name) for name in ("loss", "flops", "tokens"))
        metrics = {"loss": loss} | {name: total / computed for name, total in sums.items()}
        if not math.isfinite(loss) or not math.isfinite(self._gradient_norm):
            raise RunError(
                f"The loss ({loss:.3g}) or the gradient's norm ({self._gradient_norm:.3g}) of step "
                f"{self.step + 1} is not finite; the weights are untouched. The log-probability gap was "
                f"{metrics['logprob_gap']:.3g}. Lower learner.lr or rollout.max_staleness, or set model.dtype=float32."
            )
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}  # JSON has no NaN
        return {**finite, "grad_norm": self._gradient_norm, "trained_tokens": sum(lengths), "flops": flops}

    def update(self) -> float:
        """Applies the last `backward`. Returns the learning rate."""
        self.step += 1
        lr, limit = learning_rate(self.step, self._config), self._config.max_grad_norm
        self.ranks.all(self.update_together, lr, self._gradient_norm / limit if limit else 1)
        return lr

    def save(self, folder: Path) -> None:
        """On the disk's thread."""
        self.ranks.all(self.save_together, folder, channel="disk")

    def restore(self, folder: Path, step: int) -> None:
        self.ranks.all(self.restore_together, folder)
        self.step = step

    def abandon(self) -> None:
        """From any thread: `backward` leaves before its next micro-batch, unless other ranks wait for it there."""
        if self.ranks.size == 1:
            self._abandoned.set()

    def backward_together(self, share: list[list[packing.SharedPrefix]], divisor: int) -> dict[str, float] | Overflow:
        """Returns the sums of the step's metrics over all ranks, or on every rank the micro-batch that did not fit."""
        self._optimizer.clear_gradient()
        sums: dict[str, Any] = {}
        for number, families in enumerate(share, start=1):
            if self._abandoned.is_set():
                raise Abandoned
            overflow = self._try_pass(families, divisor, sums, is_last=number == len(share))
            if overflow := next(filter(None, self.ranks.gather(overflow)), None):
                if self.policy.collectives:
                    self.policy.collectives.reset()
                return overflow
        on_device = {name: total for name, total in sums.items() if isinstance(total, Tensor)}
        # The step's one wait for the device.
        *totals, self._gradient_norm = torch.stack([*on_device.values(), self._optimizer.gradient_norm()]).tolist()
        everyones = self.ranks.gather(sums | dict(zip(on_device, totals, strict=True)))
        return {name: sum(sums.get(name, 0) for sums in everyones) for sums in everyones for name in sums}

    def checkpoint_activations_together(self) -> None:
        out_of_memory.checkpoint_activations(self.policy.root)

    def update_together(self, lr: float, shrink: float) -> None:
        self._optimizer.update(lr, shrink)
        self.policy.refresh()

    def save_together(self, folder: Path) -> None:
        self._optimizer.save(folder, self.ranks.groups["disk"])

    def restore_together(self, folder: Path) -> None:
        self._optimizer.load(folder, self.ranks.groups["learner"])
        self.policy.refresh()

    def _backward_within_memory(self, families: list[packing.SharedPrefix], divisor: int) -> dict[str, float]:
        """Repeats the step's passes, each time with a smaller footprint, until they fit. Later steps keep that."""
        size, first = self.ranks.size, self._footprint
        while True:
            plan = self._layout.plan(families, (tried := self._footprint).micro_batch_tokens, size)
            outcome = self.ranks.each(self.backward_together, [(plan[rank::size], divisor) for rank in range(size)])
            if not isinstance(outcome, Overflow):
                break
            self._footprint = self._smaller_footprint(outcome)
            message = "Step %d ran out of memory on a micro-batch of %d tokens. Repeating it with %s."
            log.info(message, self.step + 1, outcome.tokens, self._footprint)
            if self._footprint.activation_checkpointing != tried.activation_checkpointing:
                self.ranks.all(self.checkpoint_activations_together)
        if tried != first:
            log.warning(
                "Step %d fitted in memory with %s. Keep these settings for the next start.", self.step + 1, tried
            )
        return outcome

    def _smaller_footprint(self, overflow: Overflow) -> Footprint:
        return self._footprint.after(overflow, out_of_memory.can_checkpoint_activations(self.policy.root))

    def _try_pass(
        self, families: list[packing.SharedPrefix], divisor: int, sums: dict[str, Any], is_last: bool
    ) -> Overflow | None:
        if collectives := self.policy.collectives:
            collectives.begin_pass(is_last)
        try:
            self._pass(families, divisor, sums)
            return None
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory.is_out_of_memory(error):
                raise
            episodes = sum(len(of_prompt) for _, of_prompt in families)
            overflow = Overflow(sum(map(packing.size_of, families)), episodes, f"{type(error).__name__}: {error}")
        if collectives and not collectives.can_catch_up:
            raise RunError(
                f"Rank {self.ranks.rank} ran out of memory on a micro-batch of {overflow.tokens} tokens, and in this "
                f"torch a sharded step can't be repeated. Resume with {self._smaller_footprint(overflow)}, or upgrade "
                "to torch 2.13."
            )
        self._optimizer.clear_gradient()
        out_of_memory.free_memory()
        if collectives:
            collectives.restart_pass()
            self._pass([], divisor, sums)
        return overflow

    def _pass(self, families: list[packing.SharedPrefix], divisor: int, sums: dict[str, Any]) -> None:
        """Runs one micro-batch forward and backward, and adds its metrics to `sums`."""
        batch = self._layout.micro_batch(families or _FILLER)
        logprobs, entropy, reference = self._score(batch)
        if not families:
            (0 * logprobs.sum()).backward()
            return
        loss, metrics = self._loss(batch, logprobs, reference)
        (loss.sum() * (self.ranks.size / divisor)).backward()  # FSDP takes the mean over the ranks
        by_token = {"loss": loss / divisor, "entropy": entropy, **metrics}
        totals = {name: values.detach().float().sum() for name, values in by_token.items()}
        for name, total in (totals | {"tokens": len(batch.targets), "flops": self._flops(batch)}).items():
            sums[name] = total + sums.get(name, 0)

    def _score(self, batch: packing.MicroBatch) -> tuple[Tensor, Tensor, Tensor | None]:
        score, reference = partial(self._logprobs, batch=batch), None
        if self._reference:
            with self.policy.as_reference():
                reference, _ = self._reference(score)
        logprobs, entropy = self.policy.root(score)
        return logprobs, entropy, reference

    def _loss(self, batch: packing.MicroBatch, logprobs: Tensor, reference: Tensor | None) -> objective.Loss:
        config, log_ratio = self._config, logprobs.detach() - batch.sampled_logprobs
        # With truncated importance sampling, the weight stands for all that differs from the generator.
        old = logprobs.detach() if config.importance_cap else batch.sampled_logprobs
        tokens = (logprobs, old, batch.advantages, batch.episodes, batch.lengths)
        loss, metrics = self._objective(objective.Tokens(*tokens, config.clip_low, config.clip_high))
        metrics = {**metrics, "logprob_gap": log_ratio.abs()}
        if config.importance_cap:
            loss = loss * log_ratio.exp().clamp(max=config.importance_cap)
            metrics["capped_share"] = log_ratio.exp() > config.importance_cap
        if reference is not None:
            metrics["kl"] = objective.kl_estimate(logprobs, reference)
            loss = loss + config.kl_coef * metrics["kl"]
        return loss / batch.lengths if config.normalization == "episode" else loss, metrics

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        if self.step + 1 != self._run.profile_step:
            yield
            return
        with torch.profiler.profile() as profile:
            yield
        profile.export_chrome_trace(path := f"{self._run.dir}/logs/trace-step-{self.step + 1:06d}.json")
        log.info("The profiler's trace is in %s.", path)


def _compile(root: Root) -> None:
    """Layer by layer: they share one compiled graph, where a whole model's would take many minutes."""
    for layer in root.layers:
        # One compile thread, since more would be a pool of processes that the supervisor does not own.
        layer.compile(dynamic=True, options={"compile_threads": 1})
