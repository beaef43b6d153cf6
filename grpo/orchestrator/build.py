"""Builds a run's parts from its config, those that find bad input first. Each is entered on the run's one exit stack.

torch takes seconds to import. It is imported late and on a thread, so errors come at once and signals are heard.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.config.files import dump_config
from grpo.config.root import Config
from grpo.data.rows import Data, read_data
from grpo.envs.environment import Environment
from grpo.envs.kinds import new_environment
from grpo.monitor.console import Console
from grpo.orchestrator.loop import TrainingLoop
from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.resume import find_start, in_epochs_of
from grpo.rollout.buffer import Batching
from grpo.rollout.loop import Rollout
from grpo.rollout.own_advantage import OwnAdvantage
from grpo.rollout.prompt_source import Order
from grpo.rollout.scorer import Scorer
from grpo.service.controls import Controls
from grpo.service.live import RunInfo
from grpo.service.server import serving
from grpo.service.sinks import require_extras
from grpo.service.summary import comparable_settings
from grpo.storage.checkpoints import Checkpoints
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import HEARTBEAT_SECONDS, RunFolder
from grpo.supervisor import Supervisor, Thread
from grpo.supervisor.process import torchrun_rank

if TYPE_CHECKING:
    from grpo.learner.distributed.ranks import Ranks
    from grpo.orchestrator.setup import Setup

log = logging.getLogger(__name__)


async def build(
    config: Config, supervisor: Supervisor, stack: AsyncExitStack, folder: RunFolder, console: Console
) -> TrainingLoop | None:
    """Returns the loop, ready to run, or None if the run in this folder has finished already."""
    enter = stack.enter_async_context
    disk_thread, ranks = await enter(Thread("disk")), None
    if torchrun_rank() is not None:  # first, so that the other ranks hear of any end
        ranks = await enter((await disk_thread.call(_import_leading))(config.supervisor, supervisor))
    await disk_thread.call(require_extras, config.service)
    data = await disk_thread.call(read_data, config.data)
    checkpoints = Checkpoints(folder.paths.checkpoints, config.checkpoint.keep, folder.check_still_ours)
    start = await disk_thread.call(find_start, config, data.train.fingerprint, folder, checkpoints)
    if start.finished:
        return None
    if start.checkpoint:
        log.info("Resuming from %s.", start.checkpoint)
    await disk_thread.call(folder.begin, start.state.step, config.learner.steps)
    await enter(supervisor.service("heartbeat", _keep_status_fresh(folder, await enter(Thread("heartbeat")))))
    controls = Controls(supervisor, can_evaluate=bool(data.evals))
    await enter(serving(config.service, run_info(config), supervisor, folder, controls))

    thread = await enter(Thread("learner"))
    setup = await set_up(config, supervisor, stack, thread, data, ranks.on_this_node if ranks else 1)
    learner, generator = await setup.start_learner_and_generator(
        stack, thread, ranks, start.checkpoint, start.state.step
    )
    fingerprints = {name: rows.fingerprint[:16] for name, rows in data.evals.items()}
    recorder = Recorder(
        config.checkpoint,
        folder,
        checkpoints,
        start,
        fingerprints,
        config.eval.metric,
        learner,
        console,
        disk_thread,
        await enter(Thread("checkpoint")),
        supervisor,
    )
    await recorder.begin(dump_config(config))

    task, order = setup.task, Order(setup.task.prompts.usable_ids, config.run.seed, config.data.shuffle)
    # A batch's make-up changes its rounding. Where nothing else depends on timing, this must not either.
    one_request = task.environment.max_requests(config.rollout.group_size) == 1
    in_lockstep = setup.kind == "embedded" and config.rollout.max_staleness == 0 and one_request
    state = in_epochs_of(len(order), start.state)
    rollout = Rollout(task, generator, batching(config, in_lockstep), order, state, supervisor)
    supervisor.watch.explain_drops, controls.pipeline = rollout.explain_drops, rollout.groups_by_stage
    return TrainingLoop(
        steps=config.learner.steps,
        rollout=rollout,
        learner=learner,
        learner_thread=thread,
        generator=generator,
        generator_may_run=setup.generator_may_run,
        evaluation=setup.evaluation(generator),
        recorder=recorder,
        controls=controls,
        supervisor=supervisor,
    )


async def set_up(
    config: Config, supervisor: Supervisor, stack: AsyncExitStack, thread: Thread, data: Data, learners: int
) -> "Setup":
    """Starts the workers for the users' code, imports torch while they load, and then reads the model's tokenizer."""
    paths = RunPaths(Path.cwd() / config.run.dir)
    steps, agent_weights = config.learner.steps, config.agent.weights if config.agent else {}
    columns = config.reward_inputs(data.columns)
    scorer = Scorer(config.rewards, config.reward_weights, columns, supervisor, paths, steps, agent_weights)
    environment = environment_of(config, data.columns, supervisor, paths)
    advantage = OwnAdvantage(use, supervisor, paths) if (use := config.learner.advantage) else None
    parts: list[Scorer | Environment | OwnAdvantage] = [scorer, environment, *filter(None, [advantage])]
    for part in parts:
        await part.start(stack)
    setup = await thread.call(_import_setup)
    for part in parts:
        await part.ready()
    return await thread.call(setup, config, supervisor, data, environment, scorer, advantage, learners)


def environment_of(config: Config, columns: list[str], supervisor: Supervisor, paths: RunPaths) -> Environment:
    settings, rewards = config.agent or config.environment, list(config.reward_weights)
    return new_environment(settings, config.max_episode_tokens, columns, supervisor, paths, rewards)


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
