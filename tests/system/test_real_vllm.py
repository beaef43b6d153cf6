"""The real command, with a real vLLM server that it owns."""

import signal
from pathlib import Path

import pytest

from tests.support import real_vllm
from tests.support.project import ENDLESS, command_line
from tests.system.test_training import LEARNING, assert_learned

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
OWNED = {"generator.command": real_vllm.FORKING, "model.dtype": "auto"}
PATIENCE = 600


def api_server(project):
    """The forked processes have its command line too, until they name themselves."""
    return min((p for p in project.survivors() if command_line(p)[:3] == real_vllm.FORKING), key=lambda p: p.pid)


def test_it_learns_through_vllm_and_survives_the_servers_death(project):
    settings = OWNED | LEARNING | {"rollout.max_staleness": 0, "rollout.temperature": 0.6}
    project.start(settings, ("backward holds", 10), env=real_vllm.ENVIRONMENT)
    project.wait_for((project.folder / "held").exists, PATIENCE)
    first = api_server(project)
    family = first.children(recursive=True)
    assert family  # the engine, which by itself would outlive the server
    first.kill()
    (project.folder / "released").touch()
    project.expect(0, "Generator: vLLM", "Starting it again (1 of 3)", seconds=PATIENCE)
    assert not any(process.is_running() for process in family)
    assert_learned(project.metrics)
    assert max(line["logprob_gap"] for line in project.metrics) < 0.06


def train_then_kill(project, settings):
    """Takes three steps, and checks that SIGKILL of the run ends vLLM and frees its shared memory."""
    process = project.start(OWNED | ENDLESS | settings, env=real_vllm.ENVIRONMENT)
    project.wait_for_step(3, PATIENCE)
    server = api_server(project)
    maps = [entry.path for member in server.children(recursive=True) for entry in member.memory_maps()]
    shared = {Path(path) for path in maps if path.startswith("/dev/shm/")}
    shared |= {Path(server.environ()[name]) for name in ("VLLM_RPC_BASE_PATH", "TMPDIR")}
    assert list(Path(server.environ()["TMPDIR"]).glob("vllm_dist_*"))  # which vLLM would leave in /tmp
    process.kill()
    project.expect(-signal.SIGKILL)
    assert [path for path in shared if path.exists()] == []
