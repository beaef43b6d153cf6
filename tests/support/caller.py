"""Holds a config's executor, without torch, for a test that needs it on another host.

It reads a job's key and a request from each line, and prints the outcome. Its argument is the config.
"""

import asyncio
import json
import logging
import sys

import grpo
from grpo.envs.kinds import environment_jobs
from grpo.envs.step import Call
from grpo.orchestrator.bounds import bounds_of
from grpo.rollout.scorer import reward_jobs
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor
from grpo.workers.executor import Executor


async def answer_lines(executor):
    await executor.ready()
    while line := await asyncio.to_thread(sys.stdin.readline):
        key, request = json.loads(line)
        is_a_tool = key == "environment"
        outcome = await executor[key].call([Call("python", {"code": request})] if is_a_tool else request, 0)
        if outcome.kind != "returned":
            result = outcome.detail
        else:
            result = outcome.value.messages[0]["content"] if is_a_tool else outcome.value.scores
        print(json.dumps([outcome.kind, result]), flush=True)


async def main(config):
    task = config.by_task["train"]
    paths = RunPaths(config.run.dir)
    paths.logs.mkdir(parents=True, exist_ok=True)
    jobs = reward_jobs(task, []) + environment_jobs(task, [])
    async with Supervisor(config.supervisor) as supervisor, Executor(jobs, bounds_of(config), supervisor, paths) as own:
        await supervisor.run("calls", answer_lines(own))
    if supervisor.failure:
        print(json.dumps(["ended", supervisor.failure.report()]), flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    asyncio.run(main(grpo.load_config(sys.argv[1])))
