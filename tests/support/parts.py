"""Builds single parts of a run, on real worker processes."""

from grpo import Config
from grpo.config import SandboxConfig
from grpo.data.rendering import Encoder
from grpo.envs.environment import Shared
from grpo.envs.kinds import Environments, environment_jobs
from grpo.rollout.scorer import reward_jobs
from grpo.supervisor import Thread
from grpo.workers.executor import Executor
from grpo.workers.workplace import Bounds


def task_settings(**sections):
    return Config(model={"name": "tiny"}, data={"train": "none"}, **sections).by_task["train"]


async def executor_of(task, columns, supervisor, stack, paths):
    jobs = reward_jobs(task, columns) + environment_jobs(task, columns)
    sandbox = SandboxConfig(read=task.other_pythons, write=[str(paths.root)])
    executor = await stack.enter_async_context(Executor(jobs, Bounds(sandbox, []), supervisor, paths))
    await supervisor.run("start-up", executor.ready())
    if supervisor.failure:
        raise supervisor.failure.error
    return executor


async def environments_of(task, tokenizer, stop_ids, executor, supervisor, stack, context=None):
    thread = await stack.enter_async_context(Thread("tokenizer"))
    shared = Shared(Encoder(tokenizer, stop_ids), context, thread, executor, supervisor)
    return await Environments.open([task], shared, stack)
