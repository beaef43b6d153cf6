"""Builds a run's parts from its config, those that find bad input first. Each is entered on the run's one exit stack.

torch takes seconds to import. It is imported late and on a thread, so errors come at once and signals are heard.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.config.root import Config
from grpo.envs.environment import Environment
from grpo.generator.protocol import Generator
from grpo.monitor.console import Console
from grpo.monitor.scoreboard import Scoreboard
from grpo.monitor.webhook import Webhook
from grpo.orchestrator.loop import TrainingLoop
from grpo.orchestrator.recorder import OnStep, Recorder
from grpo.orchestrator.resume import Start, begin, find_start, in_epochs_of, state_at
from grpo.orchestrator.rollback import Rollbacks
from grpo.orchestrator.saver import Saver
from grpo.orchestrator.tasks import Inputs, TaskParts, read_inputs
from grpo.orchestrator.warm_start import WarmStart
from grpo.rollout.buffer import Batching
from grpo.rollout.loop import Rollout
from grpo.rollout.mix import Mix
from grpo.rollout.own_advantage import OwnAdvantage
from grpo.rollout.prompt_source import Order, PromptSource
from grpo.rollout.scorer import Scorer
from grpo.rollout.task import Task
from grpo.service.controls import Controls
from grpo.service.live import RunInfo
from grpo.service.server import serving
from grpo.service.settings import comparable_settings
from grpo.service.sinks import require_extras
from grpo.storage.checkpoints import Checkpoint, Checkpoints
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import HEARTBEAT_SECONDS, RunFolder
from grpo.supervisor import Supervisor, Thread
from grpo.supervisor.process import torchrun_rank
from grpo.types import DataState

if TYPE_CHECKING:
    from grpo.learner.distributed.ranks import Ranks
    from grpo.learner.learner import Learner
    from grpo.orchestrator.setup import Setup


async def build(
    config: Config,
    supervisor: Supervisor,
    stack: AsyncExitStack,
    folder: RunFolder,
    console: Console,
    webhook: Webhook,
    on_step: OnStep | None,
) -> TrainingLoop | None:
    """Returns the loop, ready to run, or None if the run in this folder has finished already."""
    enter = stack.enter_async_context
    disk_thread, ranks = await enter(Thread("disk")), None
    if torchrun_rank() is not None:  # first, so that the other ranks hear of any end
        ranks = await enter((await disk_thread.call(_import_leading))(config.supervisor, supervisor))
    await disk_thread.call(require_extras, config.service)
    inputs = await disk_thread.call(read_inputs, config)
    checkpoints = Checkpoints(folder.paths.checkpoints, config.checkpoint.keep, folder.check_still_ours)
    start = await disk_thread.call(find_start, config, inputs, folder, checkpoints)
    if start.finished:
        return None
    config, console.steps = config.with_steps(start.steps), start.steps
    start = await disk_thread.call(begin, start, config.learner.epochs, folder, checkpoints)
    await enter(supervisor.service("heartbeat", _keep_status_fresh(folder, await enter(Thread("heartbeat")))))
    controls = Controls(supervisor, can_evaluate=bool(inputs.evals))
    await enter(serving(config.service, run_info(config), supervisor, folder, controls))

    thread = await enter(Thread("learner"))
    setup = await set_up(config, supervisor, stack, thread, inputs, ranks.on_this_node if ranks else 1)
    await setup.start_served_teacher(stack)
    warm_start = _warm_start(config, setup, start, folder, supervisor)
    restore = partial(_restore, config, start, warm_start)
    learner, generator = await setup.start_learner_and_generator(stack, thread, ranks, restore)

    fingerprints = {name: rows.fingerprint[:16] for name, rows in inputs.evals.items()}
    scores = Scoreboard(config.eval, config.checkpoint.keep_best, fingerprints, start.scoring)
    recorder = Recorder(
        scores, config, start, folder, learner.peak_flops, console, webhook, on_step, disk_thread, supervisor
    )
    await recorder.go_on_from(start.state, start.checkpoint)
    threads = disk_thread, await enter(Thread("checkpoint"))
    saver = Saver(config.checkpoint, start.settings, folder, checkpoints, recorder, learner, *threads, supervisor)

    def mix_at(checkpoint: Checkpoint) -> Mix:
        return mix_of(config, setup.tasks, state_at(checkpoint, config, start.settings, list(Config.model_fields))[0])

    rollbacks = Rollbacks(config.learner, folder, checkpoints, mix_at, learner, thread, recorder, webhook, supervisor)
    rollout = _rollout(config, setup, generator, start.state, supervisor)
    controls.pipeline, learner.on_micro_batch = rollout.groups_by_stage, supervisor.watch.working
    return TrainingLoop(
        steps=config.learner.steps,
        warm_start=None if start.checkpoint else warm_start,
        rollout=rollout,
        learner=learner,
        learner_thread=thread,
        generator=generator,
        generator_may_run=setup.generator_may_run,
        evaluation=setup.evaluation(generator),
        recorder=recorder,
        saver=saver,
        rollbacks=rollbacks,
        controls=controls,
        supervisor=supervisor,
    )


async def set_up(
    config: Config, supervisor: Supervisor, stack: AsyncExitStack, thread: Thread, inputs: Inputs, learners: int
) -> "Setup":
    """Starts the workers for the users' code, imports torch while they load, and then reads the model's tokenizer."""
    paths = RunPaths(Path.cwd() / config.run.dir)
    tasks = [TaskParts(config, name, data, supervisor, paths) for name, data in inputs.by_task.items()]
    advantage = OwnAdvantage(use, supervisor, paths) if (use := config.learner.advantage) else None
    parts: list[Scorer | Environment | OwnAdvantage] = [advantage] if advantage else []
    parts += [part for task in tasks for part in (task.scorer, task.environment)]
    for part in parts:
        await part.start(stack)
    setup = await thread.call(_import_setup)
    for part in parts:
        await part.ready()
    return await thread.call(setup, config, supervisor, tasks, inputs, advantage, learners)


def _restore(config: Config, start: Start, warm_start: WarmStart | None, learner: "Learner") -> int:
    """Gives the learner any saved weights, and returns their policy version."""
    if warm_start and (config.learner.kl_coef or not start.checkpoint):
        warm_start.restore(learner, has_begun=bool(start.checkpoint))
    if start.checkpoint:
        learner.restore(start.checkpoint, start.state.step)
    return warm_start.policy_version if warm_start and not start.checkpoint else learner.step


def _rollout(config: Config, setup: "Setup", generator: Generator, state: DataState, supervisor: Supervisor) -> Rollout:
    # A batch's make-up changes its rounding. Where nothing else depends on timing, this must not either.
    one_request = all(task.environment.max_requests(task.settings.group_size) == 1 for task in setup.tasks)
    in_lockstep = setup.kind == "embedded" and config.rollout.max_staleness == 0 and one_request
    mix = mix_of(config, setup.tasks, state)
    rollout = Rollout(setup.tasks, mix, generator, batching(config, in_lockstep), state.step, supervisor)
    supervisor.watch.explain_drops, supervisor.watch.works_in_vain = rollout.explain_drops, rollout.samples_in_vain
    return rollout


def mix_of(config: Config, tasks: list[Task], state: DataState) -> Mix:
    sources = {}
    for task, own in zip(tasks, config.by_task.values(), strict=True):
        order = Order(task.prompts.usable_ids, task.seed, own.data.shuffle, task.name)
        sources[task.name] = PromptSource(order, in_epochs_of(len(order), state.of(task.name)), own.rollout.curriculum)
    return Mix(sources, config.task_shares, state, config.max_dropped_groups, config.learner.epochs)


def _warm_start(
    config: Config, setup: "Setup", start: Start, folder: RunFolder, supervisor: Supervisor
) -> WarmStart | None:
    if not (config.warm_start and setup.warm_start_batches):
        return None
    lr = config.warm_start.lr or config.learner.lr
    # A demonstration's tokens stand for the system prompt, the tools and the template's arguments.
    settings = start.warm_start_settings | {
        "lr": lr,
        "tokens": [*map(int, setup.warm_start_batches(1)[0].token_ids[:1000])],
    }
    if config.warm_start.from_answers:
        settings |= {key: value for key, value in start.settings.items() if key.startswith("data.")}
    return WarmStart(config.warm_start, lr, setup.warm_start_batches, settings, config.checkpoint, folder, supervisor)


def batching(config: Config, in_lockstep: bool = False) -> Batching:
    return Batching(
        steps=config.learner.steps,
        groups_per_step=config.learner.groups_per_step,
        max_staleness=config.rollout.max_staleness,
        on_stale=config.rollout.on_stale,
        max_dropped_groups=config.max_dropped_groups,
        max_groups_in_flight=config.max_groups_in_flight,
        in_lockstep=in_lockstep,
    )


def run_info(config: Config) -> RunInfo:
    limits = config.supervisor
    longest = limits.startup_timeout + limits.stall_timeout + config.eval.timeout + 2 * limits.save_timeout
    return RunInfo(comparable_settings(config.model_dump(mode="json")), limits.stall_timeout, longest)


async def _keep_status_fresh(folder: RunFolder, thread: Thread) -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        await thread.call(folder.update_status)


def _import_setup() -> "type[Setup]":
    from grpo.orchestrator.setup import Setup

    return Setup


def _import_leading() -> Callable[..., AbstractAsyncContextManager["Ranks"]]:
    from grpo.orchestrator.distributed import leading

    return leading
