"""Where the tests find a real vLLM, and the one server that they share."""

import asyncio
import contextlib
import os
import shutil
import threading
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from grpo.config.root import Config
from grpo.generator.vllm.server import new_server
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.orchestrator.model_setup import vllm_settings
from grpo.storage.scratch import local_scratch
from grpo.storage.secret import run_token
from tests.support.project import SUPPORT, wait_until

_FOR_TESTS = Path(__file__).parents[2] / ".venv-vllm"
PROGRAM = os.environ.get("GRPO_TEST_VLLM") or ((_FOR_TESTS / "installed").exists() and str(_FOR_TESTS / "bin" / "vllm"))
# For generator.command, in the tests whose run must own its server.
FORKING = [str(Path(PROGRAM or "vllm").with_name("python")), str(SUPPORT / "forking_vllm.py"), "serve"]
# Each server would spend half a minute compiling its sampler.
ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCH_COMPILE_DISABLE": "1"}
MARKS = [pytest.mark.vllm, pytest.mark.xdist_group("vllm"), pytest.mark.timeout(600)]  # of a test that shares it


def settings_of(config):
    return vllm_settings(config, Source.open(config.model.name), torch.float32, 512)


@dataclass
class RealServer:
    run_dir: Path
    token: str
    url: str = ""
    child: object = None


@pytest.fixture(scope="session")
def real_server(tiny_model, tmp_path_factory):
    """Started as a run starts it, but with the model's own sampling defaults on. It takes grammars and top-k."""
    (folder := tmp_path_factory.mktemp("vllm")).joinpath("logs").mkdir()
    settings = map("=".join, ENVIRONMENT.items())
    command = ["env", *settings, "sh", "-c", 'exec "$0" serve "$@" --generation-config auto', PROGRAM]
    parts = {"model": {"name": str(tiny_model)}, "generator": {"command": command}, "run": {"dir": str(folder)}}
    config = Config(data={"train": "-"}, rewards=["x"], rollout={"choices": ["x", "y"], "top_k": 64}, **parts)
    server, done = RealServer(folder, run_token(folder)), threading.Event()

    async def keep():
        async with local_scratch(folder, locked=True) as scratch:
            server.child, server.url = new_server(settings_of(config), Devices(), scratch, folder / "vllm.log")
            async with server.child:
                await asyncio.to_thread(done.wait)

    def healthy():
        assert server.child.exit_code is None, "\n".join(server.child.log_lines())
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{server.url}/health", timeout=5):
            return True

    thread = threading.Thread(target=asyncio.run, args=(keep(),))
    thread.start()
    try:
        wait_until(lambda: server.url and healthy(), 500)
        server.child.unlink_shared_memory()
        yield server
    finally:
        done.set()
        thread.join(10)


@pytest.fixture
def real_url(real_server, project):
    """The shared server, for generator.urls. It takes files and broadcasts; the project's run gets its token."""
    project.run_dir.mkdir(parents=True, exist_ok=True)
    shutil.copy(real_server.run_dir / "token", project.run_dir)
    return real_server.url
