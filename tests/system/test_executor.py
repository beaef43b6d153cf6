"""The users' code of all tasks shares one set of worker processes."""

import contextlib
import os

import psutil
import pytest

from grpo import Config
from grpo.envs.kinds import environment_jobs
from grpo.rollout.scorer import Scorer, reward_jobs
from grpo.workers.executor import Executor
from grpo.workers.workplace import Bounds
from tests.rollout.test_scorer import scored
from tests.support.project import SUPPORT


@pytest.fixture
def loaded(supervisor, paths):
    @contextlib.asynccontextmanager
    async def load(tasks):
        """Yields each task's scorer, and the number of processes that have been started."""
        config = Config(model={"name": "m"}, tasks={name: {"data": {"train": "t"}} | tasks[name] for name in tasks})
        jobs = [job for task in config.by_task.values() for job in reward_jobs(task, []) + environment_jobs(task, [])]
        before = set(psutil.Process().children(recursive=True))
        async with Executor(jobs, Bounds(config.sandbox, [paths.root / "t"]), supervisor, paths) as executor:
            await supervisor.run("loading", executor.ready())
            assert not supervisor.failure
            scorers = {name: Scorer(task, executor, supervisor) for name, task in config.by_task.items()}
            yield scorers, len(set(psutil.Process().children(recursive=True)) - before)

    return load


def reward_in(folder, code):
    folder.mkdir(exist_ok=True)
    (folder / "reward.py").write_text(code)
    return {"use": f"{folder / 'reward.py'}:score"}


async def test_thirty_tasks_start_as_many_processes_as_one(loaded, tmp_path):
    tasks = {}
    for number in range(30):
        own = reward_in(tmp_path / str(number), f"def score(completions): return [{number}] * len(completions)")
        player = {"environment": {"use": f"{SUPPORT / 'task.py'}:Waiting"}}
        tasks[f"task{number}"] = {"rewards": [own], **player}
    async with loaded({"task0": tasks["task0"]}) as (_, of_one):
        assert of_one > 0
    async with loaded(tasks) as (scorers, of_thirty):
        assert of_thirty == of_one
        assert [await scored(scorer, "a") for scorer in scorers.values()] == [[number] for number in range(30)]


async def test_each_reward_gets_the_helper_that_is_beside_it(loaded, tmp_path):
    code = "def score(completions):\n    from utils import LEVEL\n    return [LEVEL]"
    tasks = {name: {"rewards": [reward_in(tmp_path / name, code) | {"workers": 1}]} for name in "ab"}
    for level, name in enumerate(tasks):
        (tmp_path / name / "utils.py").write_text(f"LEVEL = {level}")
    async with loaded(tasks) as (scorers, _):
        assert [await scored(scorer, "a") for scorer in scorers.values()] == [[0], [1]]


async def test_a_plain_function_does_not_share_a_process_with_async_ones(loaded, tmp_path):
    kinds = {"a": "async def", "b": "def", "c": "async def", "d": "def"}
    code = "import os\n{} score(completions): return [os.getpid()]"
    tasks = {n: {"rewards": [reward_in(tmp_path / n, code.format(kind)) | {"workers": 1}]} for n, kind in kinds.items()}
    async with loaded(tasks) as (scorers, _):
        a, b, c, d = [(await scored(scorer, "a"))[0] for scorer in scorers.values()]
    assert a == c != b == d != os.getpid()
