import contextlib
import textwrap
from dataclasses import replace

import pytest

from grpo.data.rendering import Encoder
from grpo.rollout.scorer import Scorer
from tests.support import tiny
from tests.support.parts import environments_of, executor_of, task_settings
from tests.support.project import SUPPORT
from tests.support.world import STOPS, World, template


@pytest.fixture
def instances(tmp_path):
    (tmp_path / "instances").mkdir()
    return lambda: list((tmp_path / "instances").glob("open-*"))


@pytest.fixture
async def stack(supervisor):
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def world(supervisor, stack, tmp_path, paths, instances):
    async def start(kind="Scripted", chat=None, opening=None, code="", rewards=(), **settings):
        file = tmp_path / "mine.py"
        file.write_text(textwrap.dedent(code))
        if "tools" in settings:
            settings["tools"] = [f"{file}:{name}" for name in settings["tools"]]
        if "use" in settings:
            settings["use"] = f"{file}:{settings['use']}"
        elif not settings.keys() & {"tools", "mcp"}:
            arguments = {"folder": str(tmp_path / "instances"), "opening": opening}
            settings |= {"use": f"{SUPPORT / 'task.py'}:{kind}", "args": arguments}
        task = task_settings(
            rewards=[{"use": f"{file}:{name}", "workers": 1} for name in rewards],
            environment={"workers": 1, **settings},
            rollout={"max_new_tokens": 200},
        )
        executor = await executor_of(task, ["answer"], supervisor, stack, paths)
        environments = await environments_of(task, None, STOPS, executor, supervisor, stack)

        def with_tokenizer(tokenizer):
            shared = replace(environments.shared, encoder=Encoder(tokenizer, STOPS))
            environment = replace(environments, shared=shared).of(task)
            return World(task, environment, Scorer(task, executor, supervisor), tokenizer)

        made = with_tokenizer(tiny.tokenizer(chat or template()))
        made.again = with_tokenizer
        return made

    return start
