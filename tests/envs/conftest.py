import contextlib
import textwrap

import pytest

from grpo import Config
from grpo.orchestrator.tasks import environment_of
from grpo.rollout.scorer import Scorer
from tests.support import tiny
from tests.support.project import SUPPORT
from tests.support.world import World, template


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
        (file := tmp_path / "mine.py").write_text(textwrap.dedent(code))
        if "tools" in settings:
            settings["tools"] = [f"{file}:{name}" for name in settings["tools"]]
        if "use" in settings:
            settings["use"] = f"{file}:{settings['use']}"
        elif not settings.keys() & {"tools", "mcp"}:
            arguments = {"folder": str(tmp_path / "instances"), "opening": opening}
            settings |= {"use": f"{SUPPORT / 'task.py'}:{kind}", "args": arguments}
        config = Config(
            model={"name": "tiny"},
            data={"train": "none"},
            rewards=[{"use": f"{file}:{name}", "workers": 1} for name in rewards],
            environment={"workers": 1, **settings},
            rollout={"max_new_tokens": 200},
        )
        scorer = Scorer(config.rewards, config.reward_weights, config.reward_inputs(["answer"]), supervisor, paths)
        await scorer.start(stack)
        environment = environment_of(config, ["answer"], supervisor, paths)
        await environment.start(stack)
        for part in (scorer, environment):
            await supervisor.run("start-up", part.ready())
        if supervisor.failure:
            raise supervisor.failure.error
        made = World(config, environment, scorer, tiny.tokenizer(chat or template()))
        made.again = lambda tokenizer: World(config, environment, scorer, tokenizer)
        return made

    return start
