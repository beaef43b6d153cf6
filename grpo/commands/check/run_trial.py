"""Tries what the tasks have in common: the warm start, the teacher, the learner's settings and the machine."""

import logging
from dataclasses import dataclass

from grpo.commands.check.bench import Bench
from grpo.commands.check.memory import check_server_here, show_memory
from grpo.commands.check.task_trial import TriedTask
from grpo.commands.check.token_text import marked
from grpo.config import SupervisorConfig, TeacherConfig
from grpo.config.root import Config
from grpo.data.demonstrations import Demonstrations
from grpo.errors import InputError
from grpo.generator.vllm.memory import check_tensor_parallel
from grpo.generator.vllm.server import generator_kind
from grpo.learner import objective
from grpo.model import hardware
from grpo.model.placement import Devices, Kind, Placement
from grpo.model.source import Source
from grpo.orchestrator.inputs import make_quick_to_read, read_demonstrations
from grpo.orchestrator.limits import check_agents_context
from grpo.orchestrator.model_setup import find_placement
from grpo.orchestrator.warm_start_batches import Batches, demonstration_batches, gold_batches
from grpo.rollout.own_advantage import advantage_jobs
from grpo.rollout.served_teacher import ServedTeacher
from grpo.service.sinks import require_extras
from grpo.supervisor import Supervisor

log = logging.getLogger(__name__)

_ON_THE_CPU = Placement(Devices(), ())


@dataclass(frozen=True)
class TriedRun:
    """Holds what a forecast needs from the trial of the whole run."""

    demonstrations: Demonstrations | None
    can_train: bool  # one rank of the learner fits this machine


async def try_run(tasks: list[TriedTask], bench: Bench) -> TriedRun:
    config = bench.config
    source = tasks[0].source
    knows_columns = tasks[0].data is not None
    context = max(task.context for task in tasks)

    demonstrations, batches = await _try_warm_start(tasks, bench)
    if batches and source:
        log.info("\nA demonstration, with ⟦ ⟧ around what is learned:\n%s\n", marked(batches(1)[0], source))
        context = max(context, batches.longest)
    if config.teacher and config.teacher.url and source:
        async with bench.isolated(knows_columns) as (supervisor, _):
            trial = _try_teacher(config.teacher, config.supervisor, supervisor, source, context)
            await supervisor.run("teacher", trial)
    if config.learner.advantage:
        async with bench.isolated(knows_columns) as (supervisor, stack):
            await bench.load(advantage_jobs(config.learner), supervisor, stack)
    await bench.attempt(objective.find, config.learner.loss)
    await bench.attempt(require_extras, config.service)

    placed = await bench.attempt(place_here, config)
    kind, placement = placed or ("embedded", _ON_THE_CPU)
    if not source:
        return TriedRun(demonstrations, can_train=False)
    await bench.attempt(source.check_context, context)
    await bench.attempt(check_agents_context, config, source.context)
    await bench.attempt(check_tensor_parallel, source.config, config.generator.tensor_parallel)
    if kind == "owned" and placement.generators:
        await bench.attempt(check_server_here, config, source, context, placement.generators[0])
    fits = await bench.attempt(show_memory, config, source, context, kind, placement)
    return TriedRun(demonstrations, can_train=bool(fits))


async def _try_warm_start(tasks: list[TriedTask], bench: Bench) -> tuple[Demonstrations | None, Batches | None]:
    config = bench.config
    source = tasks[0].source
    if not config.warm_start:
        return None, None
    if config.warm_start.from_answers:
        prompts = tasks[0].prompts
        if not (prompts and source):
            return None, None
        await make_quick_to_read(prompts.rows.stored_cells(), bench.store, bench.thread)
        return None, await bench.attempt(gold_batches, config, prompts, source)
    demonstrations = await bench.attempt(read_demonstrations, config, bench.store)
    if not (demonstrations and source):
        return demonstrations, None
    await make_quick_to_read(demonstrations.stored_cells(), bench.store, bench.thread)
    of_tasks = [task.data_settings for task in tasks]
    return demonstrations, await bench.attempt(demonstration_batches, config, demonstrations, source, of_tasks)


async def _try_teacher(
    config: TeacherConfig, limits: SupervisorConfig, supervisor: Supervisor, source: Source, context: int
) -> None:
    async with ServedTeacher(config, limits, supervisor) as teacher:
        await teacher.check(source.tokenizer, source.vocabulary, context)


def place_here(config: Config) -> tuple[Kind, Placement]:
    """Returns the kind of generator, and who gets which device. Without a GPU, a lack of either is only a warning."""
    try:
        kind = generator_kind(config.generator)
        return kind, find_placement(config, kind, learners=1)
    except InputError as error:
        if hardware.gpu_count():
            raise
        log.warning("It could not train on this machine, which has no GPU. %s", error)
        return "owned", _ON_THE_CPU  # only vLLM can be missing, or lack a place
