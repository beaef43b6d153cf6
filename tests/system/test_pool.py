"""The real commands, with several scripted servers or a node of their own, and deaths in the middle of a broadcast."""

import signal

import psutil
import pytest

from grpo.generator.vllm.client import Client, is_torn
from tests.support import scripted_server
from tests.support.forked import Forked
from tests.support.project import ENDLESS, command_line, wait_until
from tests.support.scripted_server import RECEIVE, Fault

pytestmark = pytest.mark.timeout(400)
# At this rate and staleness, a server that sampled from any weights but the newest would show in the gap.
BROADCAST = {"generator.weight_sync": "broadcast", "rollout.max_staleness": 0, "learner.lr": 0.01}


def servers(project):
    """Oldest first."""
    found = psutil.process_iter(["cwd", "cmdline", "create_time"])
    found = [p for p in found if p.info["cwd"] == str(project.folder) and p.info["cmdline"]]
    found = [p for p in found if p.info["cmdline"][1:2] == [scripted_server.__file__]]
    return sorted(found, key=lambda p: p.info["create_time"])


def carries_on_alone(project, survivor):
    """Returns the other server, which was started again and is held meanwhile."""
    restarted = project.wait_for(lambda: servers(project)[1:])[0]
    restarted.suspend()
    project.wait_for_step(len(project.metrics) + 3)
    assert servers(project) == [survivor, restarted]
    return restarted


def port(server):
    return int(server.cmdline()[server.cmdline().index("--port") + 1])


def test_a_replica_is_killed_among_two(project):
    command = scripted_server.command(Fault(RECEIVE, "die midway", 3), only_once=project.folder / "died")
    process = project.start({"generator.command": command, "generator.replicas": 2} | BROADCAST | ENDLESS)
    project.wait_for(lambda: "Starting it again (1 of 3)" in project.output, 200)
    survivor = servers(project)[0]
    restarted = carries_on_alone(project, survivor)
    restarted.resume()
    project.wait_for(lambda: sum(c.status == psutil.CONN_LISTEN for c in restarted.net_connections()) > 1)  # in a group
    survivor.kill()
    survivor.wait(10)
    carries_on_alone(project, restarted)
    process.terminate()
    project.expect(143, "by broadcast, over gloo", "was interrupted")
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3


async def test_the_learner_is_killed_in_the_middle_of_a_broadcast_and_relaunched(project):
    command = scripted_server.command(Fault(RECEIVE, "hold midway", 4, times=1))
    settings = {"generator.command": command, "generator.nodes": 1, "checkpoint.every": 1} | BROADCAST
    arguments = ["-m", "grpo.main", "generator", "--config", project.configure(settings)]
    node = Forked(arguments, project.folder, project.folder / "node")
    learner = project.start()
    project.wait_for((project.folder / "held").exists, 200)
    learner.kill()
    assert learner.wait(10) == -signal.SIGKILL
    (project.folder / "released").touch()

    (server,), token = servers(project), (project.run_dir / "token").read_text()
    async with Client(f"http://127.0.0.1:{port(server)}", token) as client:
        assert is_torn(await client.label())
        assert not await client.answers_without_token()
    assert not any(token in word for process in project.survivors() for word in command_line(process))

    wait_until(lambda: "The learner has gone" in (project.folder / "node").read_text())
    project.start()
    wait_until(lambda: node.poll() is not None or project.process.poll(), 200)
    project.expect(0, "Resuming from", f"Found vLLM at {client.url}")
    said = (project.folder / "node").read_text()
    assert node.poll() == 0, said
    assert "The run has finished" in said
    assert [line["step"] for line in project.metrics] == [1, 2, 3, 4, 5, 6]
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
    assert list((project.run_dir / "generators").iterdir()) == []
    assert not any(token in file.read_text() for file in (project.run_dir / "logs").glob("*.log"))
