"""Tries one task: its data, the model's tokenizer, its environment, its prompts and its rewards."""

import logging
import random
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from grpo.commands.check.bench import Bench
from grpo.commands.check.reward_trial import try_reward
from grpo.commands.check.token_text import readable
from grpo.config import DataConfig, TaskSettings
from grpo.config.root import Config
from grpo.data.doubts import refuse
from grpo.data.prompts import Prompts
from grpo.data.rows import Data, read_data
from grpo.envs.environment import Environment
from grpo.envs.kinds import environment_jobs
from grpo.errors import shorten
from grpo.model.source import Source
from grpo.orchestrator.inputs import can_see
from grpo.orchestrator.tasks import open_environments, read_prompts
from grpo.rollout.scorer import Scorer, reward_jobs

log = logging.getLogger(__name__)

_ROWS_MEASURED = 2000
_IMAGE_ROWS_MEASURED = 20


@dataclass(frozen=True)
class TriedTask:
    """Holds what the trial of a task has read. A part is None if a problem kept it from being read."""

    data: Data | None
    source: Source | None
    prompts: Prompts | None
    data_settings: DataConfig  # that its prompts are rendered with
    context: int  # the most tokens in one of its training samples


async def try_task(task: TaskSettings, bench: Bench) -> TriedTask:
    data = await bench.attempt(read_data, task.data, partial(can_see, bench.config), refuse, bench.store)
    source = await _try_model(data, bench)
    if data:
        for rows in (data.train, *data.evals.values()):
            await bench.attempt(rows.check_every_image)

    environment, prompts = await _try_environment_and_prompts(task, data, source, bench)
    if prompts and source and task.data.train:
        await bench.thread.call(_show_first_prompt, task, prompts, source)
        await bench.thread.call(_show_lengths, task, prompts, source, bench.config)

    rewards_read_state = environment and environment.shows_state
    can_make_up_episodes = task.data.train and not rewards_read_state
    await _try_rewards(task, data, source, prompts if can_make_up_episodes else None, bench)
    await bench.thread.call(bench.store.cells.close_the_file)

    longest_prompt = task.data.max_prompt_tokens or (prompts.longest if prompts else 0)
    context = task.context(longest_prompt, source.context if source else None)
    return TriedTask(data, source, prompts, _data_settings(task, environment), context)


async def _try_model(data: Data | None, bench: Bench) -> Source | None:
    model = bench.config.model
    source = await bench.attempt(Source.of, model)
    if source and (model.vision or (data and data.has_images)):
        return await bench.attempt(_expecting_images, source)
    return source


def _expecting_images(source: Source) -> Source:
    source.expect_images()
    return source


async def _try_environment_and_prompts(
    task: TaskSettings, data: Data | None, source: Source | None, bench: Bench
) -> tuple[Environment | None, Prompts | None]:
    """Returns the environment and the training prompts. The environment comes first, as prompts show its tools."""
    environment = None
    prompts = None
    async with bench.isolated(knows_columns=data is not None) as (supervisor, stack):
        executor = await bench.load(environment_jobs(task, _columns(data)), supervisor, stack)
        if data and source and not supervisor.failure:
            environments = await open_environments([task], source, executor, supervisor, stack)
            environment = await bench.attempt(environments.of, task)
            data_settings = _data_settings(task, environment)
            prompts = await bench.attempt(read_prompts, task, source, data_settings, data.train)
            for rows in data.evals.values():
                await bench.attempt(read_prompts, task, source, data_settings, rows)
    return environment, prompts


async def _try_rewards(
    task: TaskSettings, data: Data | None, source: Source | None, prompts: Prompts | None, bench: Bench
) -> None:
    """Loads each reward on its own. If there are prompts, the reward also scores made-up replies to them."""
    for reward, job in zip(task.rewards, reward_jobs(task, _columns(data)), strict=True):
        async with bench.isolated(knows_columns=data is not None) as (supervisor, stack):
            executor = await bench.load([job], supervisor, stack)
            if prompts and source and not supervisor.failure:
                scorer = Scorer(replace(task, rewards=[reward], environment=None), executor, supervisor)
                await supervisor.run("trial", try_reward(reward, scorer, prompts, source))


def _columns(data: Data | None) -> list[str]:
    return data.columns if data else ["answer"]


def _data_settings(task: TaskSettings, environment: Environment | None) -> DataConfig:
    return environment.data_settings if environment else task.data


def _show_first_prompt(task: TaskSettings, prompts: Prompts, source: Source) -> None:
    row = prompts.usable_ids[0]
    prompt = prompts[row]
    if task.agent:
        log.info("\nThe agent gets row %d as the prompt %s\n", row, shorten(repr(prompt.as_in_the_row), 2000))
    else:
        log.info("\nThe model reads row %d as:\n%s\n", row, shorten(readable(prompt.model_input, source), 2000))


def _show_lengths(task: TaskSettings, prompts: Prompts, source: Source, config: Config) -> None:
    count = len(prompts.usable_ids)
    most_measured = _IMAGE_ROWS_MEASURED if source.vision.is_expected else _ROWS_MEASURED
    measured = random.Random(0).sample(prompts.usable_ids, min(count, most_measured))
    lengths = [len(prompts[row].token_ids) for row in sorted(measured)]
    message = f"{count:,} prompts of {min(lengths):,} to {prompts.longest:,} tokens (median {median(lengths):,.0f})."
    if not task.is_listed:
        epochs = config.learner.epochs or config.learner.steps * config.learner.groups_per_step / count
        message += f" The run trains on {epochs:,.2f} epochs of them."
    log.info(message)
