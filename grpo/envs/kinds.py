"""Chooses the kind of environment that the settings ask for."""

from collections.abc import Mapping
from functools import partial

from grpo.config import AgentConfig, EnvironmentConfig
from grpo.envs.agents.environment import AgentEnvironment
from grpo.envs.class_env import ClassEnvironment
from grpo.envs.class_worker import Instances
from grpo.envs.environment import Environment, SingleTurn
from grpo.envs.tool_env import ToolEnvironment
from grpo.envs.tool_worker import Tools
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor
from grpo.workers.budget import Job
from grpo.workers.pool import Pool


def new_environment(
    config: EnvironmentConfig | AgentConfig | None,
    max_tokens: int,
    columns: list[str],
    supervisor: Supervisor,
    paths: RunPaths,
    rewards: Mapping[str, float],
    task: str = "",
    has_teacher: bool = False,
) -> Environment:
    if config is None:
        return SingleTurn()
    if isinstance(config, AgentConfig):
        return AgentEnvironment(config, rewards, columns, supervisor, paths, task)
    load = partial(Instances, config, columns) if config.use else partial(Tools, config)
    pool = Pool(Job("environment", "environment", config, load).of(task), supervisor, paths)
    if config.use:
        return ClassEnvironment(config, max_tokens, pool, supervisor, has_teacher or len(rewards) > 1)
    return ToolEnvironment(config, max_tokens, pool, supervisor)
