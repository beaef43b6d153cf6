"""Takes optimizer steps, each in two calls.

`backward` only reads the weights, so it may be abandoned, and may run while they are synced or saved. `update` alone
changes them. Only rank 0 calls the public methods, and they have every rank run one that ends in `_on_rank`.
"""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo.errors import InputError, RunError
from grpo.learner import host_memory, objective, out_of_memory, packing
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.flops import FlopCount, peak_flops
from grpo.learner.logprobs import Logprobs
from grpo.learner.optimizer import Optimizer, learning_rate
from grpo.learner.out_of_memory import MemorySettings, OutOfMemory
from grpo.learner.policy import LearnerSettings, Policy, Root
from grpo.model.hardware import dtype_name, expect_changing_shapes
from grpo.model.packs import use_packed_attention
from grpo.model.source import Source
from grpo.types import TrainingSample

log = logging.getLogger(__name__)

# For probing, and for a rank that has nothing to train on: it must still take part in every collective.
_FILLER = [packing.SharedPrefix([3, 1, 4], [TrainingSample([1, 5, 9], [True] * 3, [0.0] * 3, [0.0] * 3)])]


class Abandoned(Exception):
    """The run is ending, and does not wait for the rest of this step."""


class Learner:
    def __init__(
        self, source: Source, settings: LearnerSettings, device: torch.device, dtype: torch.dtype, ranks: Ranks
    ) -> None:
        """Loads the model. All ranks do this together."""
        config, context = settings.config, settings.context
        self.step = 0  # counted before the update, so that a failed one is never saved
        self.ranks, self.dtype_name = ranks, dtype_name(dtype)
        self._config, self._settings = config, settings
        self._abandoned = threading.Event()
        self._gradient_norm = math.nan
        self._rounding_variance = 0.0  # of a token's log-ratio, in the last on-policy samples
        self._objective = objective.find(config.loss)
        expect_changing_shapes(device)
        self.policy = Policy(source, settings, device, dtype, ranks)
        self._optimizer = Optimizer(self.policy.by_checkpoint_name, config)
        root = self.policy.root
        with torch.no_grad():
            if reason := root(partial(use_packed_attention, context=context)):
                log.info("The learner computes each episode's prompt anew, which is slower: %s.", reason)
            self._packer = (packing.Padded if reason else packing.Packed)(device, dtype)
            probe = self._packer.micro_batch(_FILLER)
            self._logprobs = root(partial(Logprobs, temperature=settings.temperature, probe=probe))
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
        ranks.register(self._take_snapshot_on_rank, self._save_on_rank, self._restore_on_rank)

    @property
    def checkpoint_bytes(self) -> int:
        return 3 * 4 * sum(weight.master.numel() for weight in self.policy.trained.values())

    def backward(self, batch: list[list[TrainingSample]]) -> dict[str, float]:
        """Computes the gradient of the step's loss, and returns its metrics. Each inner list may share a prefix."""
        lengths = [sum(sample.loss_mask) for samples in batch for sample in samples]
        most_tokens = len(lengths) * self._settings.max_episode_tokens
        divisor = {"token": sum(lengths), "episode": len(lengths), "constant": most_tokens}[self._config.normalization]
        if not self._reference and self._config.loss in objective.BUILT_IN:
            # A sample with no advantage adds nothing to the gradient. If all are so, some run anyway, for the metrics.
            useful = [[sample for sample in samples if any(sample.advantages)] for samples in batch]
            batch = useful if any(useful) else batch[:1]
        prefixes = [prefix for samples in batch for prefix in packing.share_prefixes(samples)]
        with self._tracing():
            sums = self._backward_within_memory(prefixes, divisor)
        on_policy, squares = sums.pop("on_policy"), sums.pop("on_policy_squares")
        self._rounding_variance = squares / on_policy if on_policy else self._rounding_variance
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
        self.ranks.all(self._update_on_rank, lr, self._gradient_norm / limit if limit else 1)
        return lr

    def take_snapshot(self) -> bool:
        """Copies what `save` writes, and returns whether the host had room. It may run beside `backward`."""
        return self.ranks.all(self._take_snapshot_on_rank, channel="disk")

    def save(self, folder: Path, from_snapshot: bool = False) -> None:
        """Writes the master weights and the optimizer's state. Only a snapshot may be written beside `update`."""
        self.ranks.all(self._save_on_rank, folder, from_snapshot, channel="disk")

    def restore(self, folder: Path, step: int) -> None:
        self.ranks.all(self._restore_on_rank, folder)
        self.step = step

    def abandon(self) -> None:
        """Makes `backward` leave before its next micro-batch, unless other ranks wait for it. It is thread-safe."""
        if self.ranks.size == 1:
            self._abandoned.set()

    def _backward_on_rank(
        self, share: list[list[packing.SharedPrefix]], divisor: int, policy_version: int, rounding_variance: float
    ) -> dict[str, float] | OutOfMemory:
        """Returns the sums of the step's metrics over all ranks, or on every rank the micro-batch that did not fit."""
        self._policy_version, self._rounding_variance = policy_version, rounding_variance
        self._optimizer.clear_gradient()
        sums: dict[str, Any] = {}
        for number, prefixes in enumerate(share, start=1):
            if self._abandoned.is_set():
                raise Abandoned
            failure = self._try_pass(prefixes, divisor, sums, is_last=number == len(share))
            if failure := next(filter(None, self.ranks.gather(failure)), None):
                if self.policy.collectives:
                    self.policy.collectives.reset()
                return failure
        on_device = {name: total for name, total in sums.items() if isinstance(total, Tensor)}
        # The step's one wait for the device.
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

    def _backward_within_memory(self, prefixes: list[packing.SharedPrefix], divisor: int) -> dict[str, float]:
        """Repeats the step's passes, each time in less memory, until they fit. Later steps keep those settings."""
        size, first = self.ranks.size, self._memory_settings
        while True:
            plan = self._packer.plan(prefixes, (tried := self._memory_settings).micro_batch_tokens, size)
            outcome = self.ranks.each(
                self._backward_on_rank,
                [(plan[rank::size], divisor, self.step, self._rounding_variance) for rank in range(size)],
            )
            if not isinstance(outcome, OutOfMemory):
                break
            self._memory_settings = self._smaller_settings(outcome)
            message = "Step %d ran out of memory on a micro-batch of %d tokens. Repeating it with %s."
            log.info(message, self.step + 1, outcome.tokens, self._memory_settings)
            if self._memory_settings.activation_checkpointing != tried.activation_checkpointing:
                self.ranks.all(self._checkpoint_activations_on_rank)
        if tried != first:
            log.warning(
                "Step %d fitted in memory with %s. Keep these settings for the next start.", self.step + 1, tried
            )
        return outcome

    def _smaller_settings(self, failure: OutOfMemory) -> MemorySettings:
        return self._memory_settings.after(failure, out_of_memory.can_checkpoint_activations(self.policy.root))

    def _try_pass(
        self, prefixes: list[packing.SharedPrefix], divisor: int, sums: dict[str, Any], is_last: bool
    ) -> OutOfMemory | None:
        if collectives := self.policy.collectives:
            collectives.begin_pass(is_last)
        try:
            self._pass(prefixes, divisor, sums)
            return None
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory.is_out_of_memory(error):
                raise
            tokens, samples = sum(prefix.size for prefix in prefixes), sum(len(prefix.suffixes) for prefix in prefixes)
            failure = OutOfMemory(tokens, samples, f"{type(error).__name__}: {error}")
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
            self._pass([], divisor, sums)
        return failure

    def _pass(self, prefixes: list[packing.SharedPrefix], divisor: int, sums: dict[str, Any]) -> None:
        """Runs one micro-batch forward and backward, and adds its metrics to `sums`."""
        batch = self._packer.micro_batch(prefixes or _FILLER)
        logprobs, entropy, reference = self._score(batch)
        if not prefixes:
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
        tokens = objective.Tokens(
            logprobs, old, batch.advantages, batch.samples, batch.lengths, config.clip_low, config.clip_high
        )
        on_policy = batch.policy_versions == self._policy_version
        if config.loss == "gspo":
            tokens = objective.without_rounding(tokens, on_policy, self._rounding_variance)
        loss, metrics = self._objective(tokens)
        metrics = {**metrics, "logprob_gap": log_ratio.abs()}
        metrics |= {"on_policy": on_policy, "on_policy_squares": torch.where(on_policy, log_ratio.square(), 0)}
        if config.importance_cap:
            loss = loss * log_ratio.exp().clamp(max=config.importance_cap)
            metrics["capped_share"] = log_ratio.exp() > config.importance_cap
        if reference is not None:
            metrics["kl"] = objective.kl_estimate(logprobs, reference)
            loss = loss + config.kl_coef * metrics["kl"]
        return loss / batch.lengths if config.normalization == "episode" else loss, metrics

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


def _compile(root: Root) -> None:
    """Compiles layer by layer. The layers share one graph, where a whole model's would take many minutes."""
    for layer in root.layers:
        # One compile thread, since more would be a pool of processes that the supervisor does not own.
        layer.compile(dynamic=True, options={"compile_threads": 1})
