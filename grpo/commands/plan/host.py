"""Estimates what a layout needs of its hosts' memory and of the disk."""

from dataclasses import dataclass

from grpo.commands.plan.cluster import Cluster
from grpo.commands.plan.layout import Layout
from grpo.commands.plan.workload import Workload
from grpo.model.expert_choices import RoutingShape
from grpo.orchestrator.limits import workers_bytes

# Assumed: a process with torch and CUDA's libraries, and the part of vLLM that serves one GPU.
_RANK_BYTES = 4e9
_SERVER_BYTES = 6e9
# The most that rented nodes commonly have for each GPU: a multiple of the GPU's own memory, up to a limit.
_MOST_TIMES_THE_GPUS = 4
_MOST_FOR_A_GPU = 256e9
_CHECKPOINT_BYTES = 12  # for each trained parameter
_ENTRY_BYTES = 41  # that Python adds to a string of bytes in a list


def largest_host(cluster: Cluster) -> float:
    """Returns the most bytes that a plan may ask of a node."""
    return min(_MOST_TIMES_THE_GPUS * cluster.card.bytes, _MOST_FOR_A_GPU) * cluster.per_node


def host_bytes(workload: Workload, layout: Layout) -> float:
    """Returns the bytes on the first node, which has the most ranks, and the users' code."""
    split = layout.split
    memory = workload.memory.using(layout.training.config)
    ranks = min(split.learners, split.cluster.per_node)
    sharded_over = layout.training.sharded_over
    for_a_rank = _RANK_BYTES + memory.loading(sharded_over) + memory.on_the_host(sharded_over)
    serving = split.generators if split.cluster.nodes == 1 else split.cluster.per_node - ranks
    total = ranks * for_a_rank + serving * _SERVER_BYTES + workers_bytes(workload.config)
    total += _routed_experts_bytes(workload)
    if split.is_shared or workload.config.generator.weight_sync == "files":  # two versions, in shared memory
        total += 2 * memory.weights
    return total


def _routed_experts_bytes(workload: Workload) -> float:
    """Returns the bytes of the generator's choices: for the episodes on their way, and the ranks' copy of a batch."""
    routing = RoutingShape.of(workload.source.config)
    if not routing or not workload.config.learner.replay_experts:
        return 0
    episodes = workload.config.max_episodes_in_flight + 2 * workload.episodes_per_step
    return episodes * workload.episode.context * (routing.entry_bytes + _ENTRY_BYTES)


def generator_host_bytes(cluster: Cluster) -> float:
    return cluster.per_node * _SERVER_BYTES


def snapshot_bytes(workload: Workload, layout: Layout) -> float:
    """Returns the bytes that a node must have free for steps to go on during a save: twice its part of a checkpoint."""
    ranks = min(layout.split.learners, layout.split.cluster.per_node)
    return 2 * _CHECKPOINT_BYTES * workload.memory.trained_parameters * ranks / layout.training.sharded_over


@dataclass(frozen=True)
class Disk:
    """Holds the most bytes that a run has on the disk at one time."""

    checkpoint: int
    checkpoints: int
    trained_model: int
    downloads: int

    @classmethod
    def of(cls, workload: Workload) -> "Disk":
        config = workload.config
        memory = workload.memory
        being_written = 1
        for_a_rollback = bool(config.learner.rollbacks_allowed)
        count = (
            config.checkpoint.keep + being_written + for_a_rollback + config.has_evaluation + bool(config.warm_start)
        )
        downloads = 2 * (memory.parameters + memory.teachers_parameters)  # models are published in 16 bits
        return cls(_CHECKPOINT_BYTES * memory.trained_parameters, count, memory.weights, downloads)

    @property
    def in_the_run_folder(self) -> int:
        return self.checkpoints * self.checkpoint + self.trained_model
