"""Writes the command that starts a layout."""

import math
import shlex
from typing import Any

from grpo.commands.plan.layout import Layout
from grpo.commands.plan.search import LEARNERS_KEYS
from grpo.config.root import Config
from grpo.model.placement import ALONE, BESIDE_LEARNER

_THREADS_FOR_ADAMW = 8  # on each rank; torchrun would give it one
_STALLS_IN_A_STEP = 10  # a step may take this many stall time-outs
_SAFETY = 3  # of a time-out over an estimate


def command(config: Config, layout: Layout, arguments: list[str]) -> str:
    """Takes the config and the overrides as the user gave them, and adds the plan's."""
    split = layout.split
    cluster = split.cluster
    variables: dict[str, object] = {}
    if layout.training.config.offload_optimizer and split.learners > 1:
        variables["OMP_NUM_THREADS"] = _THREADS_FOR_ADAMW
    if cluster.nodes == 1 and split.learners == 1:
        program = "grpo train --config"
    elif cluster.nodes == 1:
        variables["GRPO_RANKS"] = split.learners
        program = "launch/torchrun.sh"
    elif not layout.sampling:
        variables |= {"GRPO_NODES": cluster.nodes, "GRPO_RANKS": cluster.per_node}
        variables |= {"GRPO_NODE_RANK": "$NODE", "GRPO_MASTER": "$FIRST_NODE:29500"}
        program = "launch/torchrun.sh"
    else:
        if split.divides_a_node:
            variables["GRPO_GENERATOR_GPUS"] = split.generators
        else:
            variables["GRPO_NODES"] = split.learner_nodes
        program = f"sbatch --nodes={cluster.nodes} --gpus-per-node={cluster.per_node} launch/multi-node.sbatch"
    assignments = [f"{name}={value}" for name, value in variables.items()]
    return " ".join([*assignments, program, shlex.join([*arguments, *overrides(config, layout)])])


def overrides(config: Config, layout: Layout) -> list[str]:
    """Returns the settings in which the layout differs from the config."""
    wanted = {f"learner.{key}": getattr(layout.training.config, key) for key in LEARNERS_KEYS}
    wanted |= _generators_settings(config, layout)
    if "stall_timeout" not in config.supervisor.model_fields_set:
        longest_episode = layout.sampling.episode_seconds if layout.sampling else 0
        longest_wait = _SAFETY * max(longest_episode, layout.step_seconds / _STALLS_IN_A_STEP)
        wanted["supervisor.stall_timeout"] = max(config.supervisor.stall_timeout, 900 * math.ceil(longest_wait / 900))
    changed = []
    for key, value in wanted.items():
        section, _, name = key.partition(".")
        if value != getattr(getattr(config, section), name):
            changed.append(f"{key}={str(value).lower()}")
    return changed


def _generators_settings(config: Config, layout: Layout) -> dict[str, Any]:
    sampling = layout.sampling
    split = layout.split
    if not sampling:
        return {}
    settings: dict[str, Any] = {"generator.tensor_parallel": sampling.tensor_parallel}
    if split.cluster.nodes == 1:
        settings["generator.replicas"] = sampling.servers
    elif not split.divides_a_node:  # else the nodes' numbers differ, and the script works them out
        settings["generator.replicas"] = sampling.servers * split.cluster.per_node // split.generators
    if sampling.share != (BESIDE_LEARNER if split.is_shared else ALONE):
        settings["generator.gpu_memory"] = sampling.share
    if config.generator.backend == "auto" and split.generators == 1:  # which without vLLM would go on with transformers
        settings["generator.backend"] = "vllm"
    return settings
