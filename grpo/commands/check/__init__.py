"""Runs `grpo check`. Each part is tried on its own, so that one part's problem hides no other's.

task_trial.py tries each task, with reward_trial.py for its rewards. run_trial.py then tries what the tasks have in
common, with memory.py for the estimate. Both collect the problems that they find on the `Bench` of bench.py.
"""

import logging
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from grpo.commands.check.bench import TEMPORARY_FILES, Bench
from grpo.commands.check.run_trial import try_run
from grpo.commands.check.task_trial import TriedTask, try_task
from grpo.commands.forecast import TASKS_IN_FULL, forecast
from grpo.commands.own_generator import sampling_here
from grpo.config.root import Config
from grpo.errors import InputError
from grpo.monitor.console import Console
from grpo.orchestrator.inputs import Inputs, store_for
from grpo.orchestrator.limits import check_workers
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor, Thread

log = logging.getLogger(__name__)


async def check(config: Config, supervisor: Supervisor, stack: AsyncExitStack, sample: bool) -> None:
    """Raises an InputError that lists every problem. If there is none, `sample` asks for a forecast too."""
    console = Console()
    stack.enter_context(console.showing_log())
    check_workers(config)  # before any of them starts
    paths = _temporary_run_folder(stack)
    thread = await stack.enter_async_context(Thread("learner"))
    bench = Bench(config, thread, paths, store_for(config))

    with bench.keeping_the_list():
        tasks = await _try_tasks(bench, supervisor, console)
        with supervisor.starting("Checking"):
            run = await try_run(list(tasks.values()), bench)
    bench.raise_if_there_are_problems()

    if sample:
        log.info("")
        here = sampling_here(config).beside_the_run(str(paths.root))
        data = {name: tried.data for name, tried in tasks.items() if tried.data}
        inputs = Inputs(data, {}, bench.store, run.demonstrations)
        has_a_signal = await forecast(here, supervisor, stack, thread, inputs, run.can_train)
        if not has_a_signal:
            log.info("\nThe run would start, but no group of this sample would teach it anything.")
            return
    elif any(task.agent or task.environment for task in config.by_task.values()):
        log.info("\nNo episode was played, so the agent or environment was only loaded. --sample plays some.")
    more = "" if sample else " With --sample, it also says whether the model will learn, and how long that takes."
    log.info("\nNothing stops the run from starting, but read any warning above.%s", more)


def _temporary_run_folder(stack: AsyncExitStack) -> RunPaths:
    try:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="grpo-check-"))
        paths = RunPaths(Path(folder))
        paths.logs.mkdir()
    except OSError as error:
        raise InputError(f"{error.strerror}. {TEMPORARY_FILES}") from error
    return paths


async def _try_tasks(bench: Bench, supervisor: Supervisor, console: Console) -> dict[str, TriedTask]:
    """Tries every task. Of a large mix, only the first tasks get a section each."""
    settings = list(bench.config.by_task.values())
    tried = {}
    for task in settings[:TASKS_IN_FULL]:
        if task.is_listed:
            log.info("\nThe task %s:", task.name)
        with supervisor.starting("Checking"):
            tried[task.name] = await try_task(task, bench.for_task(task))
    others = settings[TASKS_IN_FULL:]
    if others:
        log.info("\nChecking the rest of the %d tasks. Only their warnings and problems are shown.", len(settings))
    for task in others:
        with supervisor.starting("Checking"), console.only_warnings(task.about):
            tried[task.name] = await try_task(task, bench.for_task(task))
    return tried
