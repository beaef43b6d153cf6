"""Chooses the kind of environment that the settings ask for."""

from functools import partial

from grpo.config import EnvironmentConfig
from grpo.envs.class_env import ClassEnvironment
from grpo.envs.class_worker import Instances
from grpo.envs.environment import Environment, SingleTurn
from grpo.envs.tool_env import ToolEnvironment
from grpo.envs.tool_worker import Tools
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor, Thread


def new_environment(
    config: EnvironmentConfig | None,
    max_tokens: int,
    columns: list[str],
    supervisor: Supervisor,
    paths: RunPaths,
    tokenizer_thread: Thread,
) -> Environment:
    if config is None:
        return SingleTurn(tokenizer_thread)
    if config.use:
        load = partial(Instances, config.use, config.args, columns)
        return ClassEnvironment(config, max_tokens, load, supervisor, paths, tokenizer_thread)
    return ToolEnvironment(config, max_tokens, partial(Tools, config.tools), supervisor, paths, tokenizer_thread)
