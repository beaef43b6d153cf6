"""Holds the model, and offers the few things that can be done with it. What to train on is its callers' business.

    score               log-probabilities of samples, by the policy, its reference or a teacher
    forward_backward    the gradient of a given loss function
    optimizer_step      one update by that gradient
    weights, save, restore

policy_trainer.py makes GRPO's steps of these, and supervised_trainer.py a warm start's. Only `optimizer_step` and
`restore` change the weights, so the rest may run while those are synced or saved.

Only rank 0 calls the public methods. They have every rank run a method that ends in `_on_rank`.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from grpo.learner import host_memory
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.flops import peak_flops
from grpo.learner.layout import with_sharding_chosen
from grpo.learner.optimizer import Optimizer
from grpo.learner.packing import Samples
from grpo.learner.passes import Backward, LossFunction, ModelName, Passes
from grpo.learner.policy import LearnerSettings, Policy, Root
from grpo.learner.scoring import ReferenceScoring, Scoring
from grpo.model.hardware import dtype_name, expect_changing_shapes
from grpo.model.source import Source
from grpo.model.weights import WeightStream

_CHECKPOINT_BYTES = 12  # for each trained parameter: its master and AdamW's two moments, in float32


class Abandoned(Exception):
    """The run is ending, and does not wait for the rest of this step."""


class Learner:
    """Owns the policy, its optimizer, and the frozen models that are run beside it."""

    def __init__(
        self,
        source: Source,
        settings: LearnerSettings,
        device: torch.device,
        dtype: torch.dtype,
        ranks: Ranks,
        on_micro_batch: Callable[[], None] = lambda: None,
    ) -> None:
        """Loads the models. All ranks do this together. `on_micro_batch` is a sign of life for the stall watch."""
        settings = with_sharding_chosen(source, settings, device, dtype, ranks)
        self.settings = settings
        self.ranks = ranks
        self.dtype_name = dtype_name(dtype)
        self._on_micro_batch = on_micro_batch
        self._abandoned = threading.Event()
        self._may_be_abandoned = True

        expect_changing_shapes(device)
        self.policy = Policy(source, settings, device, dtype, ranks)
        self._optimizer = Optimizer(self.policy.trained, settings.config)
        team = self.policy.team
        scoring = Scoring("learner", self.policy.root, source, settings, device, dtype, team)
        models: dict[ModelName, Scoring | ReferenceScoring] = {"policy": scoring}
        if settings.teacher:
            teacher = self.policy.new_frozen(settings.teacher)
            models["teacher"] = Scoring(
                "teacher", teacher, settings.teacher, settings, device, dtype, team, source.vocabulary
            )
        self._reference = self.policy.new_reference() if settings.config.kl_coef else None
        if self._reference:
            models["reference"] = ReferenceScoring(self._reference, self.policy, scoring)
        self._passes = Passes(self.policy, models, self._optimizer, settings, ranks, self._before_each_pass)
        if settings.config.compile:
            _compile(self.policy.root)

        peak = peak_flops(device, dtype) if self._passes.flops.is_exact else None
        self.peak_flops = peak and peak * ranks.size
        ranks.register(self._step_on_rank, self._weight_norm_on_rank, self._start_anew_on_rank)
        ranks.register(self._take_snapshot_on_rank, self._save_on_rank, self._restore_on_rank)

    def score(self, groups: list[Samples], into: str, model: ModelName = "policy") -> list[Samples]:
        """Returns the groups, with the model's log-probabilities as each sample's array of the name `into`."""
        scored = self._passes.score(groups, model)
        return [
            [sample.with_array(into, logprobs) for sample, logprobs in zip(group, of_group, strict=True)]
            for group, of_group in zip(groups, scored, strict=True)
        ]

    def forward_backward(self, groups: list[Samples], loss_function: LossFunction, divisor: float) -> Backward:
        """Computes the gradient of the tokens' summed losses over the divisor, in place of any earlier gradient."""
        return self._passes.forward_backward(groups, loss_function, divisor)

    def optimizer_step(self, lr: float, gradient_norm: float) -> None:
        """Updates the weights by the last gradient, which has this norm, clipped to learner.max_grad_norm."""
        limit = self.settings.config.max_grad_norm
        self.ranks.all(self._step_on_rank, lr, gradient_norm / limit if limit else 1)

    def weight_norm(self) -> float:
        return self.ranks.all(self._weight_norm_on_rank)

    def start_anew(self) -> None:
        """Takes the present weights for the starting model: they become the KL reference, and AdamW forgets."""
        self.ranks.all(self._start_anew_on_rank)

    @property
    def weights(self) -> WeightStream:
        return self.policy.weights

    @property
    def checkpoint_bytes(self) -> int:
        return _CHECKPOINT_BYTES * sum(weight.master.numel() for weight in self.policy.trained.values())

    @property
    def snapshot_bytes(self) -> int:
        """Returns what a snapshot takes on this node. With hybrid sharding, that is a whole checkpoint on each."""
        masters: list[Any] = [weight.master.detach() for weight in self.policy.trained.values()]
        shards = [master.to_local() if self.policy.collectives else master for master in masters]
        return _CHECKPOINT_BYTES * sum(shard.numel() for shard in shards) * self.ranks.on_this_node

    def take_snapshot(self) -> bool:
        """Copies what `save` writes to the host's memory, and returns whether that had room."""
        return self.ranks.all(self._take_snapshot_on_rank, channel="disk")

    def save(self, folder: Path, from_snapshot: bool = False) -> None:
        """Writes the master weights and the optimizer's state. Only a snapshot may be written while they change."""
        self.ranks.all(self._save_on_rank, folder, from_snapshot, channel="disk")

    def restore(self, folder: Path) -> None:
        self.ranks.all(self._restore_on_rank, folder)

    def abandon(self) -> None:
        """Makes the next micro-batch raise `Abandoned`, unless other ranks would wait for it. It is thread-safe."""
        if self.ranks.size == 1:
            self._abandoned.set()

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Keeps the work in the block from being abandoned. Use it where half of the work could not be saved."""
        self._may_be_abandoned = False
        try:
            yield
        finally:
            self._may_be_abandoned = True

    def _before_each_pass(self) -> None:
        self._on_micro_batch()
        if self._may_be_abandoned and self._abandoned.is_set():
            raise Abandoned

    def _step_on_rank(self, lr: float, shrink: float) -> None:
        self._optimizer.update(lr, shrink)
        self.policy.follow_masters()

    def _weight_norm_on_rank(self) -> float:
        return math.hypot(*self.ranks.gather(self._optimizer.weight_norm()))

    def _start_anew_on_rank(self) -> None:
        self._optimizer.forget()
        if self._reference:
            self.policy.copy_into(self._reference)

    def _take_snapshot_on_rank(self) -> bool:
        # Half of the memory stays free, since the kernel kills a job that runs out.
        fits_here = 2 * self.snapshot_bytes < host_memory.free_bytes()
        fits = all(self.ranks.gather(fits_here, "disk"))
        if fits:
            self._optimizer.take_snapshot()
            self.ranks.gather(None, "disk")  # no update may begin until every rank has its copy
        return fits

    def _save_on_rank(self, folder: Path, from_snapshot: bool) -> None:
        self._optimizer.save(folder, self.ranks.groups["disk"], from_snapshot)

    def _restore_on_rank(self, folder: Path) -> None:
        self._optimizer.load(folder, self.ranks.groups["learner"])
        self.policy.follow_masters()


def _compile(root: Root) -> None:
    """Compiles layer by layer. The layers share one graph, where a whole model's would take many minutes."""
    for layer in root.layers:
        # One compile thread, since more would be a pool of processes that the supervisor does not own.
        layer.compile(dynamic=True, options={"compile_threads": 1})
