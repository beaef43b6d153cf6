import asyncio
import contextlib
import threading
import urllib.request

import pytest

from grpo.config import Config
from grpo.generator.vllm.generator import VllmGenerator
from grpo.generator.vllm.server import Serving, new_server
from grpo.placement import Seat
from tests.support import real_vllm, tiny
from tests.support.project import wait_until
from tests.support.scripted_server import ScriptedServer

SERVING = Serving("float32", 512, tiny.VOCABULARY)


@pytest.fixture(scope="session")
def real_server(tiny_model, tmp_path_factory):
    """The URL of a real vLLM, started as a run starts it, but with the model's own sampling defaults on."""
    folder = tmp_path_factory.mktemp("vllm")
    command = ["sh", "-c", 'exec "$0" serve "$@" --generation-config auto', real_vllm.PROGRAM]
    config = Config(model={"name": str(tiny_model)}, data={"train": "-"}, rewards=["x"], generator={"command": command})
    with pytest.MonkeyPatch.context() as patch:
        for name, value in real_vllm.ENVIRONMENT.items():
            patch.setenv(name, value)
        server, url = new_server(config, SERVING, Seat(), folder, folder / "vllm.log")
    done = threading.Event()

    async def keep():
        async with server:
            await asyncio.to_thread(done.wait)

    def healthy():
        assert server.exit_code is None, "\n".join(server.log_lines())
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return True

    thread = threading.Thread(target=asyncio.run, args=(keep(),))
    thread.start()
    try:
        wait_until(healthy, 500)
        yield url
    finally:
        done.set()
        thread.join(10)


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
            return await stack.enter_async_context(VllmGenerator.open(supervisor, config, SERVING, []))

        yield attach
