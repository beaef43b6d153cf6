"""`grpo generator`, and how a learner finds it. The two train together in tests/system/test_pool.py."""

import asyncio
import contextlib
import json
import os
import sys
import time

import pytest

from grpo import InputError, RunError
from grpo.commands.generator import _settings_and_devices
from grpo.generator.vllm import nodes
from grpo.model.placement import Devices
from grpo.model.weights import WeightStream
from grpo.storage import disk
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Thread
from tests.generator.test_contract import REQUEST, ROUNDING
from tests.support import naive, tiny
from tests.support.forked import Forked
from tests.support.project import command_line, wait_until
from tests.support.scripted_server import ScriptedServer

# All that the command itself asks of a server, without the seconds that torch takes.
HEALTHY = """
import http.server, os, sys, threading
if os.path.exists("fails-to-start"):
    os.remove("fails-to-start")
    sys.exit(1)
class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/weight_info" and os.path.exists("engine-is-held"):
            threading.Event().wait(60)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"weight_version": "default"}')
port = int(sys.argv[sys.argv.index("--port") + 1])
http.server.ThreadingHTTPServer(("127.0.0.1", port), Healthy).serve_forever()
"""


@pytest.fixture
def command(project):
    """Runs it to its end, with `meanwhile` once a server is ready. Gives its exit code and output."""

    def command(settings, meanwhile=None, program=("-m", "grpo.main")):
        config = project.configure(
            {"generator.command": [sys.executable, "-c", HEALTHY], "generator.nodes": 1} | settings
        )
        project.process = Forked([*program, "generator", "--config", config], project.folder, project.folder / "output")
        if meanwhile:
            project.wait_for(lambda: ready(project))
            meanwhile()
        code = project.process.wait(60)
        assert project.survivors() == []
        assert list(project.run_dir.glob("generators/*/")) == []
        return code, project.output

    return command


def ready(project):
    return sum(file.read_text().count("is ready") for file in project.run_dir.glob("logs/generator-*.log"))


def kill_the_server(project):
    next(process for process in project.survivors() if command_line(process)[1:3] == ["-c", HEALTHY]).kill()


def learner(project, state, steps=6):
    with RunFolder(project.run_dir, False) as folder:
        folder.begin(0, steps)
        error = {"task": "ranks", "message": "A rank is lost."} if state == "failed" else None
        folder.update_status(state=state, error=error)


@pytest.mark.parametrize("state", ["failed", "stopped"])
def test_it_ends_when_its_learner_does_not_come_back(project, command, state):
    code, said = command({"generator.linger": 0.5}, lambda: learner(project, state))
    assert (code, "within 0.5 s" in said, f"It had {state}: " in said) == (0, True, True)


def test_it_ends_when_the_run_folder_no_longer_answers(project, command):
    def block_the_status():
        os.mkfifo(project.run_dir / "status.json")  # reading it blocks, as on a network file system that is cut off

    code, said = command({"generator.linger": 2, "supervisor.stall_timeout": 8}, block_the_status)
    assert (code, "run.dir has not answered" in said) == (1, True)


@pytest.mark.parametrize("state", ["finished", "running"])
def test_an_earlier_jobs_status_is_no_learner(project, command, state):
    learner(project, state, steps=3)
    code, said = command({"generator.linger": 0.1, "supervisor.startup_timeout": 1.5})
    assert (code, "raise supervisor.startup_timeout" in said) == (1, True)


def test_it_starts_nothing_for_a_finished_run(project, command):
    learner(project, "finished")
    code, said = command({})
    assert (code, "learner.steps" in said, "Starting vLLM" in said) == (0, True, False)


def test_it_serves_a_run_that_goes_on_with_more_patience(project, command):
    with RunFolder(project.run_dir, False) as folder:
        folder.begin(0, 6)
        folder.update_status(state="finished", stop_reason="plateau", patience=1)
    settings = {"data.holdout": 2, "eval.every": 1, "eval.patience": 2}
    code, said = command(settings, lambda: project.process.terminate())
    assert (code, "Starting vLLM" in said) == (143, True)


def test_sigterm_ends_it(project, command):
    code, said = command({"generator.replicas": 2}, lambda: project.process.terminate())
    assert (code, said.count("Starting vLLM"), "Stopped by SIGTERM" in said) == (143, 2, True)


def test_a_server_is_restarted_within_its_budget_and_then_the_learner_is_told(project, command):
    def kill_twice():
        for life in (1, 2):
            wait_until(lambda life=life: ready(project) == life, 30)
            kill_the_server(project)

    code, said = command({"generator.max_restarts": 1}, kill_twice)
    assert (code, "Starting it again (1 of 1)" in said) == (1, True)
    assert "killed by SIGKILL), more often" in (project.run_dir / "generators" / "failure.txt").read_text()


def test_a_restart_that_fails_is_one_more_loss(project, command):
    def kill_and_spoil_a_start():
        (project.folder / "fails-to-start").touch()
        kill_the_server(project)
        project.wait_for(lambda: ready(project) == 2)
        project.process.terminate()

    code, said = command({}, kill_and_spoil_a_start)
    assert (code, "did not start again" in said, "(2 of 3)" in said) == (143, True, True)


def test_a_held_engine_is_a_loss_only_once_the_learner_has_started(project, command):
    def hold_it_through_a_first_load():
        with RunFolder(project.run_dir, False) as folder:
            folder.begin(0, 6)
            project.wait_for(lambda: "Serving the learner" in project.output)
            (project.folder / "engine-is-held").touch()
            time.sleep(4)  # twice as long as a running learner's engine may be held
            assert "was lost" not in project.output
            folder.update_status(state="running")

    code, said = command({"supervisor.stall_timeout": 4, "generator.max_restarts": 0}, hold_it_through_a_first_load)
    assert (code, "its engine has not answered" in said) == (1, True)


def test_an_unguarded_server_beyond_loopback_is_ended(project, command):
    script = project.folder / "no_loopback.py"
    script.write_text(
        "import grpo.main, grpo.commands.generator as it\nit.on_loopback = lambda _: False\ngrpo.main.run_and_exit()"
    )
    code, said = command({}, program=[script])
    assert (code, "answers without the run's token" in said) == (1, True)


@pytest.mark.parametrize(
    ("key", "value"),
    [("nodes", 0), ("host", "a" * 70 + "é"), ("command", ["/no/vllm"]), ("tensor_parallel", 1000)],
)
def test_bad_settings(command, key, value):
    code, said = command({f"generator.{key}": value})
    assert (code, f"generator.{key}" in said, "Traceback" in said) == (2, True, False)


def test_all_of_a_nodes_gpus_are_the_servers(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr("grpo.model.hardware.gpu_count", lambda: 4)
    settings = {"generator.backend": "vllm", "generator.replicas": 2, "generator.tensor_parallel": 2}
    servers = [Devices(("4", "5"), "cuda:0", 0.9), Devices(("6", "7"), "cuda:2", 0.9)]
    found, placed = _settings_and_devices(project.config(settings))
    assert (found.dtype, found.context, placed) == ("float32", 0, tuple(servers))
    assert _settings_and_devices(project.config({"data.max_prompt_tokens": 100}))[0].context == 106


@pytest.fixture
def announcing(project, supervisor, monkeypatch):
    monkeypatch.setattr(nodes, "_BEAT_SECONDS", 0.05)
    project.configure({"generator.backend": "vllm"})

    @contextlib.asynccontextmanager
    async def announcing(name, urls):
        folder = project.run_dir / "generators" / name
        folder.mkdir(parents=True)
        async with (
            Thread("disk") as thread,
            supervisor.service(name, nodes.keep_announcing(folder / "servers.json", lambda: urls, thread)),
        ):
            await asyncio.sleep(0.1)
            yield

    return announcing


async def test_a_learner_waits_for_all_live_nodes_and_follows_a_restarted_server(
    announcing, attach, project, scripted, tiny_model, caplog
):
    with ScriptedServer(tiny_model).running() as earlier:
        async with announcing("killed", [earlier.url]):
            nodes.announce_failure(RunPaths(project.run_dir), "its vLLM crashed")
        generator = await attach(nodes=2)
        model = tiny.model(seed=1)
        loading = asyncio.ensure_future(generator.sync_weights(WeightStream.of(model), 0))
        async with announcing("a", [scripted.url]), contextlib.AsyncExitStack() as stack:
            assert not (await asyncio.wait([loading], timeout=0.5))[0]
            with ScriptedServer(tiny_model).running() as second:
                urls = [second.url]
                await stack.enter_async_context(announcing("b", urls))
                await loading
            with ScriptedServer(tiny_model).running() as restarted:
                urls[0] = restarted.url
                async with asyncio.timeout(60):
                    while not restarted.requests:
                        replies = await asyncio.gather(*map(generator.generate, [REQUEST] * 2))
    assert max(naive.gap(model, REQUEST.prompt_ids, reply) for reply in replies) < ROUNDING
    assert not earlier.calls
    assert "Earlier, `grpo generator` failed" in caplog.text


async def test_a_learner_does_not_wait_for_a_node_that_has_failed(announcing, attach, project, supervisor):
    generator = await attach(nodes=2)
    async with announcing("a", []):
        await asyncio.sleep(0.2)
        nodes.announce_failure(RunPaths(project.run_dir), "its vLLM crashed")
        await supervisor.run("load", generator.sync_weights(WeightStream.of(tiny.model()), 0))
    assert isinstance(supervisor.failure.error, RunError)
    assert "its vLLM crashed" in str(supervisor.failure.error)


async def test_loopback_on_another_machine_is_refused(announcing, attach, project, scripted):
    folder = project.run_dir / "generators" / "far"
    folder.mkdir(parents=True)
    loading = asyncio.ensure_future((await attach(nodes=1)).sync_weights(WeightStream.of(tiny.model()), 0))
    for beat in range(1000):
        disk.replace_file(folder / "servers.json", json.dumps({"host": "far", "urls": [scripted.url], "beat": beat}))
        if (await asyncio.wait([loading], timeout=0.05))[0]:
            break
    with pytest.raises(InputError, match=r"generator\.host=0\.0\.0\.0"):
        await loading
