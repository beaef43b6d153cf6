"""Puts a layout into words."""

import math

from grpo.commands.plan import host, launch, speed
from grpo.commands.plan.cluster import Cluster
from grpo.commands.plan.layout import Layout, Sampling
from grpo.commands.plan.workload import Workload
from grpo.commands.sizes import counted, gigabytes
from grpo.model.hardware import dtype_name


def describe(workload: Workload, layout: Layout, arguments: list[str]) -> str:
    parts = [
        _heading(workload, layout),
        _learner(workload, layout),
        _generators(workload, layout, layout.sampling) if layout.sampling else ["Generators: at generator.urls"],
        _hosts(workload, layout),
        _step(workload, layout),
        _launch(workload, layout, arguments),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts)


def hardware(cluster: Cluster) -> str:
    card = cluster.card
    size = f"{card.gigabytes:.3g} GB"
    name = f"{card.name} ({size})" if cluster.is_card_known else size
    nodes = f" in {cluster.nodes} nodes" if cluster.nodes > 1 else ""
    return f"{cluster.gpus} x {name}{nodes}"


def _row(label: str, text: str) -> str:
    return f"  {label:<13}{text}"


def _heading(workload: Workload, layout: Layout) -> list[str]:
    episode = workload.episode
    parameters = workload.memory.parameters
    size = f"{parameters / 1e9:,.1f} billion" if parameters >= 1e9 else f"{parameters / 1e6:,.1f} million"
    lines = [
        f"{workload.source.name} fits {hardware(layout.split.cluster)}.",
        f"It has {size} parameters, in {dtype_name(workload.dtype)}, and episodes of up to {episode.context:,} tokens.",
    ]
    if episode.is_prompt_assumed:
        lines.append(f"That assumes prompts of up to {episode.prompt:,} tokens. Set data.max_prompt_tokens to yours.")
    return [*lines, "Figures with ~ are estimates, which no GPU has checked."]


def _learner(workload: Workload, layout: Layout) -> list[str]:
    config = layout.training.config
    ranks = layout.training.sharded_over
    memory = workload.memory.using(config)
    copies = layout.split.learners // ranks
    parallelism = [f"weights sharded over {ranks} ranks" if ranks > 1 else "one rank"]
    if copies > 1:
        parallelism.append(f"a copy on each of {copies} nodes")
    if config.context_parallel > 1:
        parallelism.append(f"context parallelism {config.context_parallel}")
    passes = {
        f"micro-batches of {config.micro_batch_tokens:,} tokens": True,
        "activation checkpointing": config.activation_checkpointing,
        "activations on the host": config.offload_activations,
        "the optimizer on the host": config.offload_optimizer,
    }
    held = {
        "weights, gradients and the optimizer": True,
        "the reference": memory.has_reference,
        "the teacher": bool(workload.teacher),
    }
    return [
        f"Learner: {counted(layout.split.learners, 'GPU')}",
        _row("parallelism", ", ".join(parallelism)),
        _row("passes", ", ".join(text for text, is_so in passes.items() if is_so)),
        _row("memory", f"~{gigabytes(memory.learner(ranks))} of {gigabytes(layout.learners_room)} on each GPU"),
        _row("", f"~{gigabytes(memory.state(ranks))} for " + ", with ".join(text for text in held if held[text])),
        _row("", f"~{gigabytes(memory.passes(ranks))} for a pass over the fullest micro-batch"),
    ]


def _generators(workload: Workload, layout: Layout, sampling: Sampling) -> list[str]:
    split = layout.split
    memory = sampling.memory
    room = sampling.share * split.cluster.card.bytes
    cache = memory.cache(room)
    gpus = sampling.servers * sampling.tensor_parallel
    title = f"Generators: {counted(gpus, 'GPU')}"
    if split.is_shared:
        title += ", shared with the learner"
    elif idle := split.cluster.gpus - split.learners - gpus:
        title += f", which leaves {idle} idle"
    kind = f"{counted(sampling.servers, 'vLLM server')}, tensor parallelism {sampling.tensor_parallel}"
    if workload.config.generator.backend == "transformers":
        kind = "transformers, in the learner's first process"

    def episodes_of(tokens: int) -> str:
        return f"~{sampling.servers * int(cache // max(memory.episode(tokens), 1)):,} episodes of {tokens:,} tokens"

    average = math.ceil(speed.average_length(workload.episode))
    in_flight = workload.config.max_episodes_in_flight
    return [
        title,
        _row("parallelism", kind),
        _row(
            "memory",
            f"{gigabytes(room)} of each GPU: ~{gigabytes(memory.weights)} of weights, ~{gigabytes(cache)} of KV cache",
        ),
        _row("KV cache", f"holds {episodes_of(workload.episode.context)} in all, or {episodes_of(average)}"),
        _row("", f"up to {in_flight:,} are in flight, and those without room wait"),
    ]


def _hosts(workload: Workload, layout: Layout) -> list[str]:
    split = layout.split
    memory = f"~{gigabytes(host.host_bytes(workload, layout))}"
    if split.cluster.nodes > 1:
        memory += " on a learner's node"
    if split.learner_nodes < split.cluster.nodes:
        memory += f", ~{gigabytes(host.generator_host_bytes(split.cluster))} on a generators' node"
    disk = host.Disk.of(workload)
    checkpoints = f"up to {disk.checkpoints} checkpoints of {gigabytes(disk.checkpoint)}"
    return [
        "Hosts",
        _row("memory", memory),
        _row("", f"with ~{gigabytes(host.snapshot_bytes(workload, layout))} more, steps don't wait for a checkpoint"),
        _row("disk", f"~{gigabytes(disk.in_the_run_folder)} in run.dir, for {checkpoints} and the trained model"),
        _row("", f"~{gigabytes(disk.downloads)} for the starting weights"),
    ]


def _step(workload: Workload, layout: Layout) -> list[str]:
    config = workload.config
    card = layout.split.cluster.card
    lines = [f"A step of {workload.episodes_per_step:,.0f} episodes: ~{_duration(layout.step_seconds)}"]
    if layout.sampling:
        when = "beside" if layout.overlaps else "before"
        lines.append(_row("sampling", f"~{_duration(layout.sampling.seconds)}, {when} the training"))
    lines.append(_row("training", f"~{_duration(layout.training.seconds)}"))
    lines.append(_row("weight sync", f"~{_duration(layout.sync_seconds)}"))
    if not config.learner.epochs:
        total = config.learner.steps * layout.step_seconds
        lines.append(_row("the run", f"~{_duration(total)} for {counted(config.learner.steps, 'step')}"))
    lines.append(_row("assumed", "episodes average half of their limit; no group is dropped; rewards take no time"))
    if not layout.split.cluster.is_card_known:
        lines.append(_row("", f"the card has the speed of NVIDIA's {card.name}"))
    return lines


def _launch(workload: Workload, layout: Layout, arguments: list[str]) -> list[str]:
    how = "Start it with:"
    if layout.split.cluster.nodes > 1 and not layout.sampling:
        how = "Start it on each node, with NODE counting from 0, and FIRST_NODE as the address of node 0:"
    return [how, f"  {launch.command(workload.config, layout, arguments)}"]


def _duration(seconds: float) -> str:
    """Gives two digits at most, as an estimate has no more."""
    for unit, size in {"days": 86400, "h": 3600, "min": 60}.items():
        if seconds >= 2 * size:
            return f"{float(f'{seconds / size:.2g}'):,g} {unit}"
    return f"{float(f'{seconds:.2g}'):g} s" if seconds >= 0.1 else "0.1 s"
