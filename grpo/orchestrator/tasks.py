"""Builds a run's tasks, each from the config that it would have alone, in the order in which errors are cheapest."""

import contextlib
import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING

from grpo.config import DataConfig
from grpo.config.root import Config
from grpo.data.demonstrations import Demonstrations
from grpo.data.prompts import Prompts
from grpo.data.rows import Data, Rows, read_data
from grpo.envs.environment import Environment
from grpo.envs.kinds import new_environment
from grpo.errors import InputError
from grpo.rollout.baselines import Baselines
from grpo.rollout.own_advantage import OwnAdvantage
from grpo.rollout.scorer import Scorer
from grpo.rollout.task import Task
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor
from grpo.types import ONLY_TASK, hashed_seed

if TYPE_CHECKING:
    from grpo.model.source import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """Holds all of a run's rows."""

    by_task: dict[str, Data]
    evals: dict[str, Rows]  # in a mix, each name begins with its task's
    demonstrations: Demonstrations | None = None

    @property
    def rows(self) -> int:
        return sum(len(data.train) for data in self.by_task.values())

    @property
    def has_images(self) -> bool:
        return any(part and part.has_images for part in (*self.by_task.values(), self.demonstrations))


def can_see(config: Config) -> bool:
    """Says whether the model takes images. That costs the import of transformers, so ask only if the data has some."""
    from grpo.model.source import takes_images

    return takes_images(config.model.name)


def read_demonstrations(config: Config) -> Demonstrations:
    assert config.warm_start
    assert config.warm_start.data
    named = (task.data for task in config.by_task.values() if task.data.images)
    return Demonstrations(
        config.warm_start.data,
        config.data if config.data.images else next(named, config.data),
        partial(can_see, config),
    )


def read_inputs(config: Config, for_training: bool = True) -> Inputs:
    by_task, evals, sees = {}, dict[str, Rows](), cache(partial(can_see, config))
    for name, task in config.by_task.items():
        with _naming_the_task(config.prefix_of(name)):
            by_task[name] = read_data(task.data, sees)
        evals |= {f"{name}/" * bool(config.tasks) + key: rows for key, rows in by_task[name].evals.items()}
    has_demonstrations = for_training and config.warm_start and config.warm_start.data
    return Inputs(by_task, evals, read_demonstrations(config) if has_demonstrations else None)


class TaskParts:
    def __init__(self, whole: Config, name: str, data: Data, supervisor: Supervisor, paths: RunPaths) -> None:
        """Makes the parts that run the users' code, which can start before there is a tokenizer."""
        self.config, self._name, self._data = (config := whole.by_task[name]), name, data
        self._in_mix, self._prefix = name * bool(whole.tasks), whole.prefix_of(name)
        columns, of_agent = config.reward_inputs(data.columns), config.agent.weights if config.agent else {}
        self.scorer = Scorer(
            config.rewards,
            config.reward_weights,
            columns,
            supervisor,
            paths,
            config.learner.steps,
            of_agent,
            self._in_mix,
        )
        self.environment = environment_of(config, data.columns, supervisor, paths, self._in_mix)

    def prepare(self, source: "Source", advantage: OwnAdvantage | None) -> None:
        """Renders its prompts, and makes `task` for training and `eval_tasks`, one for each evaluation set."""
        config, data, name = self.config, self._data, self._name
        with _naming_the_task(self._prefix):
            self.environment.vision = source.vision
            self.data_settings = self.environment.prepare_for_model(
                source.tokenizer, source.stop_ids, config.data, source.context
            )
            read = partial(read_prompts, config, source, self.data_settings)
            prompts, sets = read(data.train), {key: read(rows) for key, rows in data.evals.items()}
        if not self.environment.gives_reward:
            self.scorer.forget("environment")
        seed = config.run.seed if name == ONLY_TASK else hashed_seed(config.run.seed, zlib.crc32(name.encode()))
        # A teacher gives a flat group its advantages too.
        settings = config.rollout.model_copy(update={"drop_flat_groups": False} if config.teacher else {})
        needs_reward = not config.teacher or any(reward.weight for reward in config.rewards)
        scaled = config.learner.advantage_scaling == "std"
        self.task = Task(name, prompts, self.environment, self.scorer, settings, seed, scaled, advantage, needs_reward)
        temperature = config.eval.temperature or settings.temperature
        sampling = settings.model_copy(update={"group_size": config.eval.samples, "temperature": temperature})
        like = replace(self.task, settings=sampling, top_p=config.eval.top_p, top_k=config.eval.top_k)
        like.baselines = Baselines.of(data.train.answers()) if sets else None
        self.eval_tasks = [replace(like, name=f"{name}/" * bool(self._in_mix) + key, prompts=sets[key]) for key in sets]
        self.longest_prompt = max(one.longest for one in (prompts, *sets.values()))


def demonstration_settings(config: Config, of_tasks: list[DataConfig]) -> DataConfig:
    """Returns the top level's data settings with its environment's tools, which a task that has them has found."""
    for task, settings in zip(config.by_task.values(), of_tasks, strict=True):
        if task.environment is config.environment and (tools := settings.chat_template_args.get("tools")):
            return config.data.model_copy(
                update={"chat_template_args": config.data.chat_template_args | {"tools": tools}}
            )
    return config.data


def environment_of(
    config: Config, columns: list[str], supervisor: Supervisor, paths: RunPaths, task: str = ""
) -> Environment:
    settings, rewards = config.agent or config.environment, config.reward_weights
    return new_environment(
        settings, config.max_episode_tokens, columns, supervisor, paths, rewards, task, bool(config.teacher)
    )


@contextlib.contextmanager
def _naming_the_task(prefix: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix[:-1]}: {error}") if prefix else error from error.__cause__


def read_prompts(config: Config, source: "Source", settings: DataConfig, rows: Rows) -> Prompts:
    """Prepares the rows whose prompts fit the model's context beside a whole episode."""
    prompts = partial(Prompts, rows, settings, source.tokenizer, source.stop_ids, vision=source.vision)
    if config.agent:  # it writes its own messages, and each call has the room that is left
        return prompts(config.agent.context(source.context) - 1)
    context = source.context
    room = context - config.max_episode_tokens if context else None
    if room is not None and room < (settings.max_prompt_tokens or 1):
        raise InputError(
            f"{config.max_episode_tokens_key}: {config.max_episode_tokens} tokens and a prompt "
            f"(data.max_prompt_tokens: {settings.max_prompt_tokens}) don't fit the model's context "
            f"of {context}. Lower one of them."
        )
    return prompts(room)
