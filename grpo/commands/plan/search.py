"""Finds the best layout that fits a cluster, and keeps to the settings that the user has given."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpo.commands.plan import host, speed
from grpo.commands.plan.cluster import Cluster
from grpo.commands.plan.layout import Layout, Sampling, Split, Training
from grpo.commands.plan.workload import Workload
from grpo.config import LearnerConfig
from grpo.errors import InputError
from grpo.generator.vllm.memory import Served, ServerMemory
from grpo.model.placement import ALONE, BESIDE_LEARNER, LEAST_FOR_THE_LEARNER, share_beside_a_server
from grpo.model.shape import cached_per_token
from grpo.orchestrator.limits import check_workers

LEARNERS_KEYS = (
    "micro_batch_tokens",
    "activation_checkpointing",
    "offload_activations",
    "offload_optimizer",
    "context_parallel",
    "sharding",
)
_GENERATORS_KEYS = ("replicas", "tensor_parallel", "gpu_memory", "nodes")

_DEFAULTS = LearnerConfig()
_LARGE_MICRO_BATCH = 16384
_SHARES_OF_A_GPU = (BESIDE_LEARNER, 0.1, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8)
_MOST_NODES_TO_DIVIDE = 8  # with more, a whole node is a small enough step
_TIGHT = 0.93  # of the learner's room
# A layout must be faster by these factors to be worth each of these.
_TIGHT_FIT = 1.5
_MOVING_PART = 1.2  # offloading, context parallelism, or a node with both sides on it
_WIDER_SERVER = 1.1  # of twice the GPUs
_SETTING = 1.02


class _EmbeddedMemory(ServerMemory):
    """Estimates the transformers generator, which caches all of every layer, and sets a fifth of its room aside."""

    def __init__(self, model: Served, gpu_bytes: float, episodes: int, share: float) -> None:
        super().__init__(model, 1, gpu_bytes, episodes)
        self._token_bytes = model.width * cached_per_token(model.config)
        self._set_aside = share * gpu_bytes / 5

    @property
    def working(self) -> float:
        return self._set_aside

    def episode(self, tokens: int) -> float:
        return tokens * self._token_bytes

    def least_cache(self, context: int) -> float:
        return self.episode(context)


@dataclass(frozen=True)
class Search:
    """Lists the layouts of one run on one cluster."""

    workload: Workload
    cluster: Cluster
    freed: frozenset[str] = frozenset()  # keys to treat as if the user had not given them

    @cached_property
    def given(self) -> dict[str, Any]:
        """Returns by key the settings of the layout that the user has chosen."""
        config = self.workload.config
        given: dict[str, Any] = {}
        for name, keys in {"learner": LEARNERS_KEYS, "generator": _GENERATORS_KEYS}.items():
            section = getattr(config, name)
            given |= {f"{name}.{key}": getattr(section, key) for key in keys if key in section.model_fields_set}
        leave_it_open = {"learner.sharding": "auto", "generator.gpu_memory": None, "generator.nodes": 0}
        open_keys = {key for key, value in leave_it_open.items() if given.get(key) == value}
        return {key: value for key, value in given.items() if key not in open_keys | self.freed}

    def best(self) -> Layout | None:
        self._check_settings()
        ranked = sorted(self.layouts(), key=_cost)
        first = next(filter(self.fits, ranked), None)
        if not first:
            return None
        is_shared, cost = _cost(first)
        nearly_as_good = [layout for layout in ranked if _cost(layout) <= (is_shared, _TIGHT_FIT * cost)]
        return next((layout for layout in nearly_as_good if self.fits(layout, _TIGHT)), first)

    def layouts(self) -> Iterator[Layout]:
        """Yields the layouts whose generators fit. Whether the learner does takes longer to find out."""
        config = self.workload.config
        sync = speed.sync_seconds(self.workload)
        for split in self.splits():
            overlaps = config.rollout.max_staleness > 0 and not split.is_shared
            samplings: Sequence[Sampling | None] = self._samplings_that_fit(split) if split.generators else [None]
            for sampling in samplings:
                yield from (Layout(split, training, sampling, sync, overlaps) for training in self.trainings(split))

    def fits(self, layout: Layout, share_of_the_room: float = 1) -> bool:
        room = share_of_the_room * layout.learners_room
        memory = self.workload.memory.using(layout.training.config)
        if memory.state(layout.training.sharded_over) > room:  # which needs no dry run
            return False
        return self.learner_bytes(layout) <= room and self.fits_the_host(layout)

    def fits_the_host(self, layout: Layout) -> bool:
        return host.host_bytes(self.workload, layout) <= host.largest_host(self.cluster)

    def learner_bytes(self, layout: Layout) -> float:
        try:
            return self.workload.memory.using(layout.training.config).learner(layout.training.sharded_over)
        except RuntimeError as error:
            raise InputError(
                f"model.name: {self.workload.source.name} can't run without its weights, so there is no plan for it. "
                f"Try it on a GPU, with learner.steps=1. {error}"
            ) from error

    def _check_settings(self) -> None:
        config = self.workload.config
        memory = self.workload.memory
        check_workers(config, host.largest_host(self.cluster))
        memory.check_context_parallel()
        if config.learner.activation_checkpointing and not memory.can_checkpoint:
            raise InputError("learner.activation_checkpointing: this model does not support it. Set it to false.")

    def _options(self, key: str, usual: Sequence[Any]) -> Sequence[Any]:
        return [self.given[key]] if key in self.given else usual

    def splits(self) -> list[Split]:
        cluster = self.cluster
        team = self.given.get("learner.context_parallel", 1)  # the ranks come in multiples of this
        if cluster.nodes > 1:
            splits = [Split(cluster, cluster.gpus - gpus, gpus) for gpus in self._generators_on_several_nodes()]
            return [split for split in splits if split.learners % team == 0]
        counts = self._generators_on_one_node()
        splits = [Split(cluster, (cluster.gpus - gpus) // team * team, gpus) for gpus in counts]
        splits += [Split(cluster, cluster.gpus // team * team, gpus) for gpus in counts]
        return [split for split in dict.fromkeys(splits) if split.learners]

    def _generators_on_one_node(self) -> Sequence[int]:
        """Returns the numbers of GPUs that the generators may have."""
        generator = self.workload.config.generator
        if "generator.nodes" in self.given:
            return []
        if generator.urls:
            return [0]
        return [1] if generator.backend == "transformers" else range(1, self.cluster.gpus + 1)

    def _generators_on_several_nodes(self) -> Sequence[int]:
        cluster = self.cluster
        generator = self.workload.config.generator
        if generator.urls:
            return [0]
        if generator.backend == "transformers":  # it lives in the learner's first process
            return []
        whole_nodes = self._options("generator.nodes", range(1, cluster.nodes))
        counts_nodes = {"generator.nodes", "generator.replicas"} & self.given.keys()  # replicas are those of each node
        if counts_nodes or cluster.nodes > _MOST_NODES_TO_DIVIDE:
            return [nodes * cluster.per_node for nodes in whole_nodes if nodes < cluster.nodes]
        return range(1, cluster.gpus)

    def _samplings_that_fit(self, split: Split) -> list[Sampling]:
        """Returns the fastest for each share of a GPU. It takes wider servers only for a real gain."""
        fitting = [sampling for sampling in self.samplings(split) if self.servers_shortfall(sampling) <= 0]
        fitting.sort(key=lambda sampling: sampling.seconds * _WIDER_SERVER ** math.log2(sampling.tensor_parallel))
        return list({sampling.share: sampling for sampling in reversed(fitting)}.values())

    def servers_shortfall(self, sampling: Sampling) -> float:
        """Returns the bytes that a server lacks on each of its GPUs, if that is positive."""
        context = self.workload.servers_context(on_other_nodes=self.cluster.nodes > 1)
        return sampling.memory.needed(context) - sampling.share * self.cluster.card.bytes

    def samplings(self, split: Split) -> Iterator[Sampling]:
        workload = self.workload
        card = self.cluster.card
        sizes = self._options("generator.tensor_parallel", workload.server_sizes)
        shares = self._options("generator.gpu_memory", _SHARES_OF_A_GPU if split.is_shared else [ALONE])
        for gpus, share in itertools.product(sizes, shares):
            servers = self._servers(split, gpus)
            crowds_the_learner_out = split.is_shared and share_beside_a_server(share) < LEAST_FOR_THE_LEARNER
            if not servers or crowds_the_learner_out:
                continue
            episodes = math.ceil(workload.config.max_episodes_in_flight / servers)
            memory = ServerMemory(workload.served, gpus, card.bytes, episodes)
            if workload.config.generator.backend == "transformers":
                memory = _EmbeddedMemory(workload.served, card.bytes, episodes, share)
            cache = memory.cache(share * card.bytes)
            seconds, episode_seconds = speed.sampling_seconds(workload, card, servers, gpus, memory, cache)
            yield Sampling(servers, gpus, share, memory, seconds, episode_seconds)

    def _servers(self, split: Split, gpus: int) -> int:
        """Returns how many servers of so many GPUs the generators' GPUs make, or 0 if they don't come out even."""
        per_node = self.cluster.per_node
        replicas: int | None = self.given.get("generator.replicas")
        if self.cluster.nodes == 1:
            servers = replicas or split.generators // gpus
            return servers if servers * gpus == split.generators else 0
        if split.divides_a_node:  # no server spans two nodes
            return 0 if per_node % gpus or split.generators % gpus else split.generators // gpus
        on_each = replicas or per_node // gpus
        return on_each * split.generators // per_node if on_each * gpus <= per_node else 0

    def trainings(self, split: Split) -> Iterator[Training]:
        for settings in self._memory_settings(split):
            for sharding, sharded_over in self._shardings(split).items():
                config = self.workload.config.learner.model_copy(update=settings | {"sharding": sharding})
                yield Training(config, sharded_over, speed.training_seconds(self.workload, split, config, sharded_over))

    def _shardings(self, split: Split) -> dict[str, int]:
        """Returns each value of learner.sharding that may be taken, with the ranks that then hold one copy."""
        per_node = self.cluster.per_node
        if split.learner_nodes == 1 or per_node == 1:  # where the setting makes no difference
            return {self.workload.config.learner.sharding: split.learners}
        possible = {"full": split.learners}
        if split.learners % per_node == 0:
            possible["hybrid"] = per_node
        return {name: possible[name] for name in self._options("learner.sharding", list(possible)) if name in possible}

    def _memory_settings(self, split: Split) -> Iterator[dict[str, Any]]:
        workload = self.workload
        memory = workload.memory
        context = workload.episode.context
        # The longest episode sets the peak anyway, so micro-batches of that size cost nothing.
        sizes = sorted({max(tokens, context) for tokens in (1, _DEFAULTS.micro_batch_tokens, _LARGE_MICRO_BATCH)})
        together = math.gcd(split.learners, self.cluster.per_node) if self.cluster.nodes > 1 else split.learners
        teams = [size for size in (1, 2, 4, 8) if together % size == 0 and memory.can_share(size)]
        checkpointing = self._options("learner.activation_checkpointing", sorted({False, memory.can_checkpoint}))
        micro_batches = self._options("learner.micro_batch_tokens", sizes)
        for tokens, checkpoints in itertools.product(micro_batches, checkpointing):
            # Activations are offloaded or shared out only when these two have done what they can.
            is_lean = tokens == min(micro_batches) and checkpoints == max(checkpointing)
            options = {
                "micro_batch_tokens": [tokens],
                "activation_checkpointing": [checkpoints],
                "offload_activations": self._options("learner.offload_activations", sorted({False, is_lean})),
                "context_parallel": self._options("learner.context_parallel", teams if is_lean else [1]),
                "offload_optimizer": self._options("learner.offload_optimizer", [False, True]),
            }
            for values in itertools.product(*options.values()):
                yield dict(zip(options, values, strict=True))


def _cost(layout: Layout) -> tuple[bool, float]:
    """Ranks layouts by their speed and their simplicity. The two sides share GPUs only if nothing else fits."""
    config = layout.training.config
    sampling = layout.sampling
    moving_parts = [
        config.offload_activations,
        config.offload_optimizer,
        config.context_parallel > 1,
        layout.split.divides_a_node,
    ]
    settings = [
        config.activation_checkpointing,
        config.micro_batch_tokens != _DEFAULTS.micro_batch_tokens,
        bool(sampling and sampling.share not in (ALONE, BESIDE_LEARNER)),
    ]
    # The estimates are rough, so time to spare on the faster side is worth something too.
    both_sides = layout.training.seconds + (sampling.seconds if sampling else 0)
    seconds = layout.step_seconds + both_sides / 10
    return layout.split.is_shared, seconds * _MOVING_PART ** sum(moving_parts) * _SETTING ** sum(settings)
