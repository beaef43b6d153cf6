"""Runs `grpo eval`, which scores any model on a config's evaluation sets."""

import logging
from contextlib import AsyncExitStack
from pathlib import Path

from grpo.commands.own_generator import sampling_here
from grpo.config.root import Config
from grpo.errors import InputError
from grpo.monitor.console import Console
from grpo.orchestrator.engines import start_generator
from grpo.orchestrator.inputs import read_inputs
from grpo.orchestrator.setup import set_up
from grpo.rollout.evaluation import Scores
from grpo.rollout.figures import log_evaluation
from grpo.storage.lines import all_lines
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Supervisor, Thread

log = logging.getLogger(__name__)


async def score(config: Config, supervisor: Supervisor, stack: AsyncExitStack) -> None:
    if not config.has_evaluation:
        raise InputError("data.eval: there is nothing to evaluate on. Set data.eval or data.holdout.")
    config = config.beside_the_run(config.evaluation_dir)
    console = Console(len(config.by_task))
    stack.enter_context(console.showing_log())
    folder = stack.enter_context(RunFolder(Path(config.run.dir), config.run.save_tokens))
    stack.enter_context(console.writing_log(folder.paths.run_log))
    config = sampling_here(config)
    thread = await stack.enter_async_context(Thread("learner"))
    with supervisor.starting("Start-up"):
        inputs = await thread.call(read_inputs, config, for_training=False)
        setup = await set_up(config, inputs, supervisor, stack, thread, learners=0)
        generator = await start_generator(setup, supervisor, stack, thread)
    console.point_to_the_rest()
    scores = await setup.evaluation(generator, supervisor).run(0)
    await thread.call(_write, scores, config.model.name, folder)


def _write(scores: list[Scores], model: str, folder: RunFolder) -> None:
    """Adds the scores to those of earlier calls, so that models can be compared."""
    earlier = list(all_lines(folder.paths.eval_scores))
    call = 1 + max((line.get("call", 0) for line in earlier), default=0)
    log_evaluation([of_set.line for of_set in scores])
    folder.write_eval_episodes(call, {of_set.line["set"]: of_set.groups for of_set in scores}, in_training=False)
    added = [{"call": call, "model": model} | of_set.line for of_set in scores]
    folder.write_eval_scores([*earlier, *added])
    log.info("The scores and the episodes are in %s", folder.path)
