"""Builds a run's parts in order, those that find bad input first. Each is entered on the run's one exit stack.

The parts that need torch are imported only after `set_up` has imported that, on a thread.
"""

import asyncio
import importlib
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from grpo.config.root import Config
from grpo.data.doubts import go_on, refuse
from grpo.orchestrator.context import RunContext
from grpo.orchestrator.inputs import Inputs, read_inputs
from grpo.orchestrator.limits import check_agents_context, check_ranks
from grpo.orchestrator.loop import BatchSource, TrainingLoop
from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.resume import Start, begin, find_start
from grpo.orchestrator.setup import Setup, set_up
from grpo.service.live import RunInfo
from grpo.service.server import serving
from grpo.service.settings import comparable_settings
from grpo.service.sinks import require_extras
from grpo.storage.run_folder import HEARTBEAT_SECONDS
from grpo.supervisor import Thread
from grpo.supervisor.process import torchrun_rank

if TYPE_CHECKING:
    from grpo.learner.distributed.ranks import Ranks
    from grpo.learner.learner import Learner
    from grpo.orchestrator.reinforcement import Reinforcement
    from grpo.orchestrator.warm_start import WarmStartCheckpoints

_EVALUATION_SECONDS = 3600  # how long a command such as `grpo pause` waits for an evaluation to end


@dataclass(frozen=True)
class Training:
    """Holds a run's loop, and the source that knows how the run has gone."""

    loop: TrainingLoop
    reinforcement: "Reinforcement"


async def build(run: RunContext) -> Training | None:
    """Returns the training, ready to run, or None if the run in this folder has finished already."""
    ranks = await _join_the_other_ranks(run)  # first, so that they hear of any end
    await run.disk_thread.call(require_extras, run.config.service)
    resumes = await run.disk_thread.call(run.checkpoints.trained_steps)
    inputs = await run.disk_thread.call(read_inputs, run.config, on_doubt=go_on if resumes else refuse)
    start = await run.disk_thread.call(find_start, run.config, inputs, run.folder, run.checkpoints)
    if not start:
        return None
    check_ranks(run.config, ranks.size if ranks else 1)
    run = replace(run, config=run.config.with_steps(start.steps))
    start = await run.disk_thread.call(begin, start, run.config.learner.epochs, run.folder, run.checkpoints)
    await _show_to_the_outside(run)
    learners = ranks.on_this_node if ranks else 1
    setup = await set_up(run.config, inputs, run.supervisor, run.stack, run.learner_thread, learners)
    if not resumes:  # a run that has begun goes on with the model's context, as its settings may not change
        check_agents_context(run.config, setup.model.source.context)
    return await _load(run, start, inputs, setup, ranks)


async def _load(run: RunContext, start: Start, inputs: Inputs, setup: Setup, ranks: "Ranks | None") -> Training:
    from grpo.orchestrator.engines import start_engines
    from grpo.orchestrator.reinforcement import Reinforcement
    from grpo.orchestrator.warm_start import WarmStart, WarmStartCheckpoints

    warm_checkpoints = None
    if run.config.warm_start:
        warm_checkpoints = await run.learner_thread.call(WarmStartCheckpoints, run, start, setup)
    restore = partial(_restore, run.config, start, warm_checkpoints)
    engines = await start_engines(setup, run.supervisor, run.stack, run.learner_thread, ranks, restore)
    recorder = await run.on_disk(Recorder, run, start, inputs, engines.learner.peak_flops)
    reinforcement = Reinforcement(run, start, setup, engines, recorder)
    sources: list[BatchSource] = [reinforcement]
    if warm_checkpoints and not start.checkpoint:
        sources.insert(0, WarmStart(run, setup, engines, recorder, warm_checkpoints))
    return Training(TrainingLoop(run, engines.learner, sources), reinforcement)


def _restore(config: Config, start: Start, warm_checkpoints: "WarmStartCheckpoints | None", learner: "Learner") -> int:
    """Gives the learner any saved weights, and returns their policy version."""
    if not start.checkpoint:
        return warm_checkpoints.resume(learner) if warm_checkpoints else 0
    if warm_checkpoints and config.learner.kl_coef:
        warm_checkpoints.restore_the_reference(learner)
    learner.restore(start.checkpoint.folder)
    return start.state.step


async def _join_the_other_ranks(run: RunContext) -> "Ranks | None":
    if torchrun_rank() is None:
        return None
    await run.disk_thread.call(importlib.import_module, "grpo.orchestrator.distributed")
    from grpo.orchestrator.distributed import leading

    return await run.stack.enter_async_context(leading(run.config.supervisor, run.supervisor))


async def _show_to_the_outside(run: RunContext) -> None:
    """Starts the status's heartbeat, and the dashboard with its controls."""
    enter = run.stack.enter_async_context
    thread = await enter(Thread("heartbeat"))

    async def keep_status_fresh() -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await thread.call(run.folder.update_status)

    await enter(run.supervisor.service("heartbeat", keep_status_fresh()))
    await enter(serving(run.config.service, run_info(run.config), run.supervisor, run.folder, run.controls))


def run_info(config: Config) -> RunInfo:
    limits = config.supervisor
    longest_command = limits.startup_timeout + limits.stall_timeout + _EVALUATION_SECONDS + 2 * limits.save_timeout
    return RunInfo(comparable_settings(config.model_dump(mode="json")), limits.stall_timeout, longest_command)
