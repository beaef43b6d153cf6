"""Divides a Slurm job's GPUs between the learner and the generators, for launch/multi-node.sbatch.

    python -m grpo.commands.split CONFIG [section.key=value ...]

It reads a line with the name and the number of GPUs of each node. For each it prints the name, the learner's ranks
there, and the number of vLLM servers. The generators get the last GRPO_GENERATOR_GPUS GPUs.
"""

import os
import sys
from dataclasses import dataclass

from grpo.config.files import load_config
from grpo.config.root import Config
from grpo.errors import InputError

_VARIABLE = "GRPO_GENERATOR_GPUS"


@dataclass(frozen=True)
class Node:
    """Says how many of a node's GPUs each side gets. The learner's come first."""

    name: str
    for_learner: int
    for_generators: int


def split(gpus: dict[str, int], wanted: str, config: Config) -> list[Node]:
    """Takes each node's GPUs in the job's order, and the generators' number as the user wrote it."""
    if without := [name for name, count in gpus.items() if not count]:
        raise InputError(f"{_VARIABLE}: the job has no GPU on {', '.join(without)}. Give sbatch --gpus-per-node.")
    total = sum(gpus.values())
    if not wanted.isdecimal() or not int(wanted):
        problem = "which is no number of GPUs"
    elif int(wanted) >= total:
        problem = f"which leaves the learner none of the job's {total} GPUs"
    else:
        nodes = _divide(gpus, int(wanted))
        problem = _problem_with(nodes, config)
        if not problem:
            return nodes
    possible = [count for count in range(1, total) if not _problem_with(_divide(gpus, count), config)]
    raise InputError(f"{_VARIABLE}: is {wanted}, {problem}. {_cure(possible, wanted)}")


def _divide(gpus: dict[str, int], for_generators: int) -> list[Node]:
    nodes = []
    ranks_left = sum(gpus.values()) - for_generators
    for name, count in gpus.items():
        ranks = min(ranks_left, count)
        nodes.append(Node(name, ranks, count - ranks))
        ranks_left -= ranks
    return nodes


def _problem_with(nodes: list[Node], config: Config) -> str:
    """Returns why the run can't use this division, or nothing if it can."""
    server_gpus = config.generator.tensor_parallel
    for node in nodes:
        if node.for_generators % server_gpus:
            return (
                f"which gives the generators {node.for_generators} of the GPUs on {node.name}, "
                f"where each server needs {server_gpus} (generator.tensor_parallel)"
            )
    ranks = sum(node.for_learner for node in nodes)
    team = config.learner.context_parallel
    if ranks % team:
        return f"which leaves the learner {ranks} of the GPUs, and no multiple of learner.context_parallel ({team})"
    return ""


def _cure(possible: list[int], wanted: str) -> str:
    if not possible:
        return (
            "No number fits this job: ask for more GPUs, or lower generator.tensor_parallel or "
            "learner.context_parallel. `grpo check --gpus` finds a layout."
        )
    target = int(wanted) if wanted.isdecimal() else 0
    nearest = sorted(possible, key=lambda count: abs(count - target))[:2]
    return f"Set it to {' or '.join(map(str, sorted(nearest)))}."


def _refuse_another_split(overrides: list[str]) -> None:
    """The same settings in the config file are replaced, as that file also serves other launches."""
    keys = [override.partition("=")[0] for override in overrides]
    given = [key for key in keys if key in ("generator.nodes", "generator.replicas")]
    given += [name for name in ("GRPO_NODES", "GRPO_RANKS") if os.environ.get(name)]
    if given:
        raise InputError(f"{_VARIABLE}: decides each node's ranks and servers. Remove it, or {' and '.join(given)}.")


def main(file: str, *overrides: str) -> int:
    gpus = {name: int(count) for name, count in map(str.split, sys.stdin)}
    try:
        _refuse_another_split(list(overrides))
        config = load_config(file, overrides)
        nodes = split(gpus, os.environ[_VARIABLE], config)
    except InputError as error:
        print("Error:", error, file=sys.stderr)
        return 2
    for node in nodes:
        print(node.name, node.for_learner, node.for_generators // config.generator.tensor_parallel)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
