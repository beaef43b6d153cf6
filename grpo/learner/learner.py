"""Takes training steps, each in two calls.

`backward` only reads the weights, so it may be abandoned, and may run while they are synced or saved. `update` alone
changes them: with learner.updates_per_step, `backward` has the first part of the batch, and `update` all the others.
Only rank 0 calls the public methods, and they have every rank run one that ends in `_on_rank`.
"""

import contextlib
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from grpo.errors import RunError
from grpo.learner import host_memory
from grpo.learner.backward import Abandoned, Backward, Update
from grpo.learner.distillation import add_advantages
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.episode_ratios import with_episode_ratios
from grpo.learner.flops import peak_flops
from grpo.learner.loss import Loss
from grpo.learner.optimizer import Optimizer, learning_rate
from grpo.learner.packing import Samples
from grpo.learner.policy import LearnerSettings, Policy, Root
from grpo.learner.scoring import FILLER, Scoring
from grpo.model.hardware import dtype_name, expect_changing_shapes
from grpo.model.source import Source
from grpo.types import TrainingSample

log = logging.getLogger(__name__)


class Learner:
    def __init__(
        self, source: Source, settings: LearnerSettings, device: torch.device, dtype: torch.dtype, ranks: Ranks
    ) -> None:
        """Loads the model. All ranks do this together."""
        config = settings.config
        self.step = 0  # counted before the update, so that a failed one is never saved
        self.ranks, self.dtype_name = ranks, dtype_name(dtype)
        self.peak_lr = config.lr  # a rollback lowers it
        self.on_micro_batch: Callable[[], None] = lambda: None  # called on the learner's thread
        self._config, self._settings = config, settings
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
        self._scoring = Scoring("learner", root, source, settings, device, dtype, ranks)
        if teacher := settings.teacher:
            self._teacher = Scoring("teacher", self.policy.new_frozen(teacher), teacher, settings, device, dtype, ranks)
        self._backward = Backward(
            self.policy, self._scoring, self._loss, self._optimizer, settings, ranks, lambda: self.on_micro_batch()
        )
        if config.compile:
            _compile(root)
        peak = peak_flops(device, dtype) if self._backward.flops.is_exact else None
        self.peak_flops = peak and peak * ranks.size
        ranks.register(self._update_on_rank, self._end_warm_start_on_rank, self._weight_norm_on_rank)
        ranks.register(self._take_snapshot_on_rank, self._save_on_rank, self._restore_on_rank)
        ranks.register(self._score_on_rank, self._teach_on_rank, self._probe_on_rank)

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
            later = [group for groups, _ in self._later_parts for group in groups]
            for sample, logprobs in self._scoring.score(later, self._micro_batch_tokens, self._score_on_rank):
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
            self._backward.abandoned.set()

    @property
    def _micro_batch_tokens(self) -> int:
        return self._backward.memory.micro_batch_tokens

    def _part(self, groups: list[Samples]) -> tuple[list[Samples], float]:
        """Returns the samples that one update must compute, and its loss's divisor."""
        divisor = self._loss.divisor([sample for group in groups for sample in group])
        if self._loss.needs_advantage:  # if no sample has one, some run anyway, for the metrics
            useful = [list(filter(self._affects_the_gradient, group)) for group in groups]
            groups = useful if any(useful) else groups[:1]
        return groups, divisor

    def _affects_the_gradient(self, sample: TrainingSample) -> bool:
        is_part_of_a_ratio = self._loss.has_episode_ratio and sample.episode_tokens > 0
        return any(sample.advantages) or is_part_of_a_ratio

    def _distil(self, batch: list[Samples]) -> dict[str, float]:
        if self._settings.teacher:  # at temperature 1, as a server gives them; the copies share their samples' lists
            copies = [[replace(sample, temperature=1.0) for sample in group] for group in batch]
            for sample, logprobs in self._teacher.score(copies, self._micro_batch_tokens, self._teach_on_rank):
                sample.teacher_logprobs[:] = logprobs
        return {"teacher_kl": add_advantages([*itertools.chain(*batch)], self._settings.teacher_weight)}

    def _apply_gradient(self, lr: float) -> None:
        limit = self._config.max_grad_norm
        if math.isfinite(self._gradient_norm):
            self.ranks.all(self._update_on_rank, lr, self._gradient_norm / limit if limit else 1)

    def _compute_gradient(
        self, groups: list[Samples], divisor: float, is_first: bool, is_supervised: bool = False
    ) -> None:
        version = self.step if is_first else self.step - 1  # `update` has counted the step by then
        if self._loss.has_episode_ratio:
            on_rank = self._score_on_rank if is_first else self._probe_on_rank
            score = partial(self._scoring.score, limit=self._micro_batch_tokens, on_rank=on_rank)
            groups = with_episode_ratios(groups, score, self._loss.is_decoupled)
        sums = self._backward(groups, Update(divisor, is_first, version, self._rounding_variance, is_supervised))
        if "ratio_max" in sums:
            self._sums["ratio_max"] = max(self._sums["ratio_max"], sums.pop("ratio_max"))  # type: ignore[assignment]
        self._gradient_norm = sums.pop("grad_norm")
        on_policy, squares = sums.pop("on_policy", 0), sums.pop("on_policy_squares", 0)
        if not math.isfinite(sums["loss"] + self._gradient_norm):
            self._gradient_norm, self._sums["skipped"] = math.nan, True
        elif on_policy:
            self._rounding_variance = squares / on_policy
        self._sums.update(sums | {"grad_norm": self._gradient_norm, "updates": 1})

    def _metrics(self) -> dict[str, float]:
        sums = dict(self._sums)
        updates, tokens = sums.pop("updates"), sums.pop("tokens")
        counts = {"loss": updates, "grad_norm": updates, "trained_tokens": 0, "flops": 0, "skipped": 0, "ratio_max": 0}
        metrics = {name: total / n if (n := counts.get(name, tokens)) else total for name, total in sums.items()}
        metrics |= self._teacher_metrics
        return {name: value for name, value in metrics.items() if math.isfinite(value)}  # JSON has no NaN

    def _drift(self) -> float:
        [(sample, now)] = self._scoring.score([[self._best_sample]], self._micro_batch_tokens, self._probe_on_rank)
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
        if self._backward.abandoned.is_set():
            raise Abandoned

    def _end_warm_start_on_rank(self) -> None:
        self._optimizer.forget()
        if reference := self._backward.reference:
            self.policy.copy_into(reference)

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
