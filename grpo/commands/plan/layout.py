"""Describes one way to lay a run out on a cluster."""

import math
from dataclasses import dataclass

from grpo.commands.plan.cluster import Cluster
from grpo.config import LearnerConfig
from grpo.generator.vllm.memory import ServerMemory
from grpo.model.placement import share_beside_a_server


@dataclass(frozen=True)
class Split:
    """Gives the learner the cluster's first GPUs, and the generators its last."""

    cluster: Cluster
    learners: int  # GPUs, each with a rank
    generators: int  # GPUs

    @property
    def is_shared(self) -> bool:
        return self.learners + self.generators > self.cluster.gpus

    @property
    def learner_nodes(self) -> int:
        return math.ceil(self.learners / self.cluster.per_node)

    @property
    def divides_a_node(self) -> bool:
        """Says whether one of several nodes has both sides on it."""
        return self.cluster.nodes > 1 and self.generators % self.cluster.per_node != 0


@dataclass(frozen=True)
class Training:
    """Holds the learner's settings, and what follows from them."""

    config: LearnerConfig
    sharded_over: int  # the ranks that hold one copy of the model
    seconds: float  # for a step


@dataclass(frozen=True)
class Sampling:
    """Describes the generators."""

    servers: int
    tensor_parallel: int
    share: float  # of each GPU's memory
    memory: ServerMemory
    seconds: float  # for a step's episodes
    episode_seconds: float  # for the longest


@dataclass(frozen=True)
class Layout:
    """Says what runs on each GPU. There is no `sampling` for a run that attaches to servers elsewhere."""

    split: Split
    training: Training
    sampling: Sampling | None
    sync_seconds: float
    overlaps: bool  # sampling goes on during training

    @property
    def step_seconds(self) -> float:
        sides = [self.training.seconds, self.sampling.seconds if self.sampling else 0]
        return (max(sides) if self.overlaps else sum(sides)) + self.sync_seconds

    @property
    def learners_room(self) -> float:
        """Returns the bytes that a rank may use of its GPU."""
        share = share_beside_a_server(self.sampling.share) if self.sampling and self.split.is_shared else 1
        return share * self.split.cluster.card.bytes
