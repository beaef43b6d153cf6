import contextlib

import pytest

from grpo.generator.vllm.generator import VllmGenerator
from tests.support.real_vllm import settings_of
from tests.support.scripted_server import ScriptedServer


@pytest.fixture
def scripted(tiny_model):
    with ScriptedServer(tiny_model).running() as server:
        yield server


@pytest.fixture
async def attach(project, supervisor):
    async with contextlib.AsyncExitStack() as stack:

        async def attach(*urls, **settings):
            (project.run_dir / "logs").mkdir(parents=True, exist_ok=True)
            config = project.config({"generator.urls": list(urls)} | {f"generator.{k}": v for k, v in settings.items()})
            return await stack.enter_async_context(VllmGenerator.open(supervisor, settings_of(config), []))

        attach.end_run = stack.aclose
        yield attach
