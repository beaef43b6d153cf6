"""Decides which GPUs the learner and the generators get, and how much of their memory."""

from dataclasses import dataclass
from typing import Literal

from grpo.config import GeneratorConfig
from grpo.errors import InputError

Kind = Literal["embedded", "owned", "attached"]

_LEAST_SHARED_MEMORY = 512 << 20
# A generator's share of a GPU's memory, unless generator.gpu_memory is set.
ALONE = 0.9
BESIDE_LEARNER = 0.3
LEAST_FOR_THE_LEARNER = 0.1
_CUDA_CONTEXTS = 0.05  # memory that neither side's allocator counts


@dataclass(frozen=True)
class Devices:
    """Names the GPUs of the learner or of one generator. With none, it runs on the CPU."""

    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES spells them, for a child process
    device: str = "cpu"  # the first of them, as torch spells it in this process
    memory: float = 1.0  # the share of each
    threads: int | None = None  # on a CPU that is shared, for torch


@dataclass(frozen=True)
class Placement:
    """Says which of this node's devices the learner and each generator get."""

    learner: Devices  # with the GPUs of all of its ranks on this node
    generators: tuple[Devices, ...]
    idle: tuple[str, ...] = ()

    @property
    def shares_a_gpu(self) -> bool:
        return any(set(devices.gpus) & set(self.learner.gpus) for devices in self.generators)


def visible_gpus(cuda_visible_devices: str | None, count: int) -> list[str]:
    """Returns the indices or UUIDs of the `count` GPUs that this process sees, in its order."""
    if cuda_visible_devices is None:
        return [str(index) for index in range(count)]
    # CUDA stops reading at the first entry that is no device, so the visible ones are a prefix.
    return [name.strip() for name in cuda_visible_devices.split(",")][:count]


def place(
    gpus: list[str], config: GeneratorConfig, kind: Kind, learners: int = 1, cores: int | None = None
) -> Placement:
    """Gives the learner's ranks the first GPUs and the generators the next ones. If too few are left, they share.

    `cores` are divided if servers and the learner work on a CPU at once: with all cores each, their threads would spin.
    """
    count = {"embedded": 1, "owned": config.replicas, "attached": 0}[kind]
    width = config.tensor_parallel
    if not gpus:
        if width > 1 and count:
            raise InputError(f"generator.tensor_parallel: is {width}, but no GPU is visible. Set it to 1.")
        if kind == "owned" and cores:
            return _divide_cores(cores, learners, count)
        return Placement(Devices(), (Devices(),) * count)
    if learners > len(gpus):
        raise InputError(
            f"torchrun started {learners} ranks on this node, but only these GPUs are visible: {', '.join(gpus)}. "
            "Lower --nproc-per-node."
        )
    needed = count * width
    if needed > len(gpus):
        raise InputError(
            f"generator.replicas times generator.tensor_parallel needs {needed} GPUs, but only these are "
            f"visible: {', '.join(gpus)}. Lower one of them, or widen CUDA_VISIBLE_DEVICES."
        )
    shared = learners + needed > len(gpus)
    # An embedded generator is in rank 0's process, so that is the rank that it shares with.
    start = 0 if shared and kind == "embedded" else min(learners, len(gpus) - needed)
    generators = []
    for first in range(start, start + needed, width):
        default_memory = BESIDE_LEARNER if first < learners else ALONE
        own_gpus = tuple(gpus[first : first + width])
        generators.append(Devices(own_gpus, f"cuda:{first}", config.gpu_memory or default_memory))
    learner_memory = 1.0
    # An embedded generator draws on the learner's own allocator, so no cap divides them.
    if shared and kind == "owned":
        learner_memory = share_beside_a_server(generators[0].memory)
    if learner_memory < LEAST_FOR_THE_LEARNER:
        raise InputError(
            f"generator.gpu_memory: {config.gpu_memory} leaves no room for the learner on GPU {gpus[start]}, "
            f"which they share. Lower it ({BESIDE_LEARNER} is the default), or add a GPU."
        )
    learner = Devices(tuple(gpus[:learners]), "cuda:0", learner_memory)
    return Placement(learner, tuple(generators), idle=tuple(gpus[learners + needed :]))


def share_beside_a_server(servers_share: float) -> float:
    """Returns the learner's share of the memory of a GPU that a server uses too."""
    return round(1 - servers_share - _CUDA_CONTEXTS, 4)


def _divide_cores(cores: int, learners: int, servers: int) -> Placement:
    """Gives the servers half of the cores, or all of them on a node with no learner."""
    if learners:
        for_servers = cores // 2
        learner = Devices(threads=max((cores - for_servers) // learners, 1))
    else:
        for_servers = cores
        learner = Devices()
    server = Devices(threads=max(for_servers // servers, 1))
    return Placement(learner, (server,) * servers)


def check_shared_memory(placement: Placement, kind: Kind, size: int) -> None:
    """Refuses a /dev/shm that is too small for vLLM's workers or for NCCL, such as a container's 64 MB."""
    servers = placement.generators if kind == "owned" else ()
    gpus = {gpu for devices in (placement.learner, *servers) for gpu in devices.gpus}
    uses_nccl = len(gpus) > 1
    has_cpu_servers = bool(servers) and not gpus
    if size < _LEAST_SHARED_MEMORY and (uses_nccl or has_cpu_servers):
        raise InputError(
            f"/dev/shm has {size >> 20} MB, too little for {'NCCL' if gpus else 'vLLM'}. Give Docker --shm-size 16g, "
            "or in Kubernetes mount an emptyDir with `medium: Memory` there."
        )
