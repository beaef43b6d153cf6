"""Chooses the kind of environment that a task's settings ask for."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

from grpo.config import TaskSettings
from grpo.envs.agents.endpoint import Endpoint
from grpo.envs.agents.environment import AgentEnvironment, AgentHost
from grpo.envs.agents.launcher import Launcher
from grpo.envs.class_env import ClassEnvironment
from grpo.envs.class_worker import Instances
from grpo.envs.environment import Environment, Shared, SingleTurn
from grpo.envs.tool_env import ToolEnvironment
from grpo.envs.tool_worker import Tools
from grpo.workers.job import Job


def environment_jobs(task: TaskSettings, columns: list[str]) -> list[Job]:
    """Returns the users' code that the task's environment runs, for the executor."""
    if task.agent:
        launch = partial(Launcher, task.agent, columns)
        return [Job("agent", task.title("agent"), task.key("agent"), task.agent, launch)]
    config = task.environment
    if not config:
        return []
    load = partial(Instances, config, columns) if config.use else partial(Tools, config)
    return [Job("environment", task.title("environment"), task.key("environment"), config, load)]


@dataclass(frozen=True)
class Environments:
    """Makes the environments of a run's tasks, and closes them with the run."""

    shared: Shared
    agents: AgentHost | None
    stack: AsyncExitStack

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
        elif task.environment.use:
            environment = ClassEnvironment(task, self.shared)
        else:
            environment = ToolEnvironment(task, self.shared)
        self.stack.push_async_callback(environment.close)
        return environment
