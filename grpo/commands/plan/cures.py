"""Says why a run does not fit a cluster, and what would fit. Each cure is one that has been planned through."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from grpo.commands.plan import host
from grpo.commands.plan.layout import Layout, Sampling
from grpo.commands.plan.report import hardware
from grpo.commands.plan.search import Search
from grpo.commands.plan.workload import Workload, longest_episode
from grpo.commands.sizes import counted, gigabytes
from grpo.config.root import Config
from grpo.errors import InputError

Reload = Callable[[list[str]], Config]  # reads the config with more overrides

_SHORTER_BY = (2, 4, 8)
_LORA = "model.lora={}"


def explain(search: Search, reload: Reload) -> str:
    cures = [
        *_fewer_settings(search),
        *_more_gpus(search),
        *_other_settings(search, reload),
    ]
    heading = f"{search.workload.source.name} does not fit {hardware(search.cluster)}. {_cause(search)}"
    if not cures:
        return f"{heading}\nNeither more of these GPUs, LoRA nor shorter episodes would do. Take a larger card."
    return "\n  ".join([f"{heading}\nIt would fit with any one of these:", *cures])


def _cause(search: Search) -> str:
    if layouts := list(search.layouts()):
        return _learners_shortfall(search, layouts)
    splits = [split for split in search.splits() if split.generators and any(search.trainings(split))]
    if samplings := [sampling for split in splits for sampling in search.samplings(split)]:
        return _servers_shortfall(search, samplings)
    given = {"generator.backend": search.workload.config.generator.backend} | search.given
    deciding = ("generator.", "learner.context_parallel", "learner.sharding")
    listed = [f"{key}={value}" for key, value in given.items() if key.startswith(deciding) and value != "auto"]
    return f"These GPUs can't be divided as the settings ask: {' '.join(listed)}."


def _learners_shortfall(search: Search, layouts: list[Layout]) -> str:
    """Describes the layout that comes nearest to fitting."""

    def distance(layout: Layout) -> tuple[bool, float]:
        lacking = search.learner_bytes(layout) - layout.learners_room
        return not search.fits_the_host(layout), lacking

    nearest = min(layouts, key=distance)
    if not search.fits_the_host(nearest):
        needed = gigabytes(host.host_bytes(search.workload, nearest))
        return f"A node would need an estimated {needed} of memory, which is more than such nodes have."
    beside = " beside the generator" if nearest.split.is_shared else ""
    return (
        f"With episodes of {search.workload.episode.context:,} tokens, the learner at best needs an estimated "
        f"{gigabytes(search.learner_bytes(nearest))} a GPU on {counted(nearest.split.learners, 'GPU')}, and has "
        f"{gigabytes(nearest.learners_room)}{beside}."
    )


def _servers_shortfall(search: Search, samplings: list[Sampling]) -> str:
    nearest = min(samplings, key=search.servers_shortfall)
    context = search.workload.servers_context(on_other_nodes=search.cluster.nodes > 1)
    return (
        f"To hold an episode of {context:,} tokens, a generator needs an estimated "
        f"{gigabytes(nearest.memory.needed(context))} a GPU on {counted(nearest.tensor_parallel, 'GPU')}, and gets "
        f"{gigabytes(nearest.share * search.cluster.card.bytes)}."
    )


def _fewer_settings(search: Search) -> Iterator[str]:
    """Yields the fewest of the user's settings that stand in the way, if without them the run fits."""
    freed = frozenset(search.given)
    if not (freed and replace(search, freed=freed).best()):
        return
    for key in search.given:
        if replace(search, freed=freed - {key}).best():
            freed -= {key}
    yield f"without your {' and '.join(sorted(freed))}, which the plan then chooses"


def _more_gpus(search: Search) -> Iterator[str]:
    for cluster in search.cluster.larger():
        if replace(search, cluster=cluster).best():
            yield f"--gpus {cluster.spelling}"
            return


def _other_settings(search: Search, reload: Reload) -> Iterator[str]:
    workload = search.workload
    config = workload.config

    def fits_with(overrides: list[str]) -> bool:
        try:
            return bool(replace(search, workload=Workload(reload(overrides), search.cluster.card)).best())
        except InputError:  # the model or another setting rules it out, so it is no cure
            return False

    changes = {
        "generator.backend=vllm": config.generator.backend == "transformers",
        "model.dtype=auto": config.model.dtype == "float32",
        "learner.kl_coef=0": workload.memory.has_reference,
        _LORA: not config.model.lora,
    }
    enough = [change for change, is_open in changes.items() if is_open and fits_with([change])]
    yield from enough
    if search.cluster.nodes > 1 and not workload.are_prompts_bounded:
        bound = f"data.max_prompt_tokens={workload.episode.prompt}"
        if fits_with([bound]):
            yield f"{bound}, without which servers on other nodes make room for the model's whole context"
    lengths = [workload.episode.completion // factor for factor in _SHORTER_BY]
    shorter = [_shorter_episodes(workload, tokens) for tokens in lengths if tokens]
    if changes[_LORA] and _LORA not in enough:
        shorter += [[_LORA, *overrides] for overrides in shorter]
    if overrides := next(filter(fits_with, shorter), None):
        yield " ".join(overrides)


def _shorter_episodes(workload: Workload, tokens: int) -> list[str]:
    """Returns the overrides with which at most so many tokens follow a prompt."""
    overrides = []
    for task in workload.config.by_task.values():
        episode = longest_episode(task, workload.source.context)
        if episode.completion <= tokens:
            continue
        if task.agent:
            overrides.append(f"{task.key('agent.max_context')}={episode.prompt + tokens}")
        else:
            overrides.append(f"{task.key(task.max_episode_tokens_key)}={tokens}")
    return overrides
