"""Chooses the kind of environment that a task's settings ask for."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from grpo.config import AgentConfig, TaskSettings
from grpo.config.libraries import OPENENV, VERIFIERS, OpenEnvArgs, arguments
from grpo.envs.agents.endpoint import Endpoint
from grpo.envs.agents.environment import AgentEnvironment, AgentHost
from grpo.envs.agents.launcher import Launcher
from grpo.envs.class_env import ClassEnvironment
from grpo.envs.class_worker import Instances
from grpo.envs.environment import Environment, Shared, SingleTurn
from grpo.envs.libraries import verifiers
from grpo.envs.libraries.openenv import OpenEnvEnvironment, SessionLimit
from grpo.envs.libraries.openenv_worker import OpenEnvSessions
from grpo.envs.tool_env import ToolEnvironment
from grpo.envs.tool_worker import Tools
from grpo.workers.job import Job
from grpo.workers.worker import Service


def environment_jobs(task: TaskSettings, columns: list[str]) -> list[Job]:
    """Returns the users' code that the task's environment runs, for the executor."""
    if task.agent:
        agent = _agent_of_verifiers(task.agent) if task.agent.use == VERIFIERS else task.agent
        return [Job("agent", task.title("agent"), task.key("agent"), agent, partial(Launcher, agent, columns))]
    config = task.environment
    if not config:
        return []
    load: Callable[[], Service]
    if config.use == OPENENV:
        load = partial(OpenEnvSessions, config)
        # One worker holds all sessions. The sandbox opens the files of its command as it does an MCP server's.
        config = config.model_copy(update={"workers": 1, "mcp": [arguments(OpenEnvArgs, config.args).command]})
    else:
        load = partial(Instances, config, columns) if config.use else partial(Tools, config)
    return [Job("environment", task.title("environment"), task.key("environment"), config, load)]


def _agent_of_verifiers(config: AgentConfig) -> AgentConfig:
    args = {"args": config.args, "weighted_by_the_user": list(config.weights)}
    return config.model_copy(update={"use": f"{verifiers.__name__}:play", "args": args})


@dataclass(frozen=True)
class Environments:
    """Makes the environments of a run's tasks, and closes them with the run."""

    shared: Shared
    agents: AgentHost | None
    stack: AsyncExitStack
    session_limits: dict[str, SessionLimit] = field(default_factory=dict)  # of OpenEnv's servers

    @classmethod
    async def open(cls, tasks: list[TaskSettings], shared: Shared, stack: AsyncExitStack) -> Self:
        """Starts the endpoint that agents call, if any task has one."""
        if not any(task.agent for task in tasks):
            return cls(shared, None, stack)
        endpoint = Endpoint(shared.supervisor)
        url = await stack.enter_async_context(endpoint.serving(shared.executor.own_address))
        return cls(shared, AgentHost(endpoint, url), stack)

    def of(self, task: TaskSettings) -> Environment:
        """Returns the task's environment. It tries the chat template, so it blocks."""
        environment: Environment
        if task.agent:
            assert self.agents
            environment = AgentEnvironment(task, self.shared, self.agents)
        elif not task.environment:
            environment = SingleTurn(task, self.shared)
        elif task.environment.use == OPENENV:
            environment = OpenEnvEnvironment(task, self.shared, self.session_limits)
        elif task.environment.use:
            environment = ClassEnvironment(task, self.shared)
        else:
            environment = ToolEnvironment(task, self.shared)
        self.stack.push_async_callback(environment.close)
        return environment
