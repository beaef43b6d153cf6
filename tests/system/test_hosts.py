"""Two learner hosts and a generator host, on a network that is slow and gets cut. They share only the run folder."""

import subprocess
import sys
import time
from collections import Counter

import pytest

from tests.support import hosts, scripted_server
from tests.support.project import ROOT, wait_until
from tests.support.scripted_server import RECEIVE, Fault

# Holds rank 1 as it writes its shard of a checkpoint, for as long as the file `saving` exists.
SLOW_DISK = """
import os, pathlib, time
def fsync(file, real=os.fsync):
    is_shard = "step-000002" in os.readlink(f"/proc/self/fd/{file}") and os.environ["RANK"] == "1"
    if is_shard and not os.path.exists("was-held"):
        pathlib.Path("was-held").touch()
        pathlib.Path("saving").touch()
        while os.path.exists("saving"):
            time.sleep(0.05)
    real(file)
os.fsync = fsync
def loss(tokens): return -tokens.advantages * tokens.logprobs
"""


class Job:
    """Starts each host's command as docs/how-to/cluster.md does."""

    def __init__(self, project, network, settings):
        self._project = project
        self._network = network
        config = project.configure(settings)
        first, second, generator = network.hosts
        self._processes = {}
        meeting = {"GRPO_PYTHON": sys.executable, "GRPO_NODES": "2", "GRPO_MASTER": f"{first.name}:29500"}
        for node, host in enumerate([first, second]):
            self._start(host, [ROOT / "launch/torchrun.sh", config], meeting | {"GRPO_NODE_RANK": str(node)})
        self._start(generator, [sys.executable, "-m", "grpo.main", "generator", "--config", config], {})

    def _start(self, host, command, env):
        with (self._project.folder / f"{host.name}.out").open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._processes[host.name] = host.start(*command, cwd=self._project.folder, env=env, **streams)

    def said(self, name):
        return (self._project.folder / f"{name}.out").read_text()

    @property
    def output(self):
        return "\n".join(f"On {name}:\n{self.said(name)}" for name in self._processes)

    def wait_for(self, condition):
        wait_until(lambda: condition() or any(process.poll() is not None for process in self._processes.values()), 400)
        assert condition(), self.output

    def exit_codes(self):
        """Waits for the end, and checks that it is a clean one on every host."""
        codes = [process.wait(400) for process in self._processes.values()]
        wait_until(lambda: not any(host.processes() for host in self._network.hosts), 30)
        assert "Traceback" not in self.output, self.output
        assert "Exception raised from" not in self.output, self.output  # which begins one from torch's C++
        return codes


@pytest.fixture
def network(tmp_path):
    with hosts.network("first", "second", "generator") as network:
        network.delay = 0.02
        for host in network.hosts:  # as on Debian, a host's own name leads to loopback
            others = [f"{other.address} {other.name}\n" for other in network.hosts if other is not host]
            names = tmp_path / f"{host.name}.hosts"
            names.write_text("".join([f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n", *others]))
            host.run("mount", "--bind", names, "/etc/hosts")
        yield network


@pytest.fixture
def spread(project):
    project.settings |= {"generator.nodes": 1, "generator.host": "0.0.0.0", "generator.weight_sync": "broadcast"}
    project.settings |= {"generator.backend": "vllm", "generator.command": scripted_server.command()}
    # Without staleness, a server that sampled from any weights but the newest would show in the gap.
    project.settings |= {"checkpoint.every": 1, "rollout.max_staleness": 0, "rollout.drop_flat_groups": False}
    return project


@pytest.mark.timeout(900)
def test_a_lasting_cut_ends_every_host_and_the_run_resumes_and_outlasts_a_short_one(network, spread):
    """To cut the first host off is to cut both links: that between the ranks, and that to the generator."""
    project = spread
    first = network.hosts[0]
    (project.folder / "slow_disk.py").write_text(SLOW_DISK)
    project.settings |= {"learner.loss": "slow_disk.py:loss", "learner.groups_per_step": 6, "learner.steps": 4}
    impatient = {"supervisor.stall_timeout": 24, "generator.linger": 1}

    job = Job(project, network, impatient)
    job.wait_for((project.folder / "saving").exists)
    first.is_cut = True
    (project.folder / "saving").unlink()
    assert job.exit_codes() == [1, 1, 0], job.output
    assert "on second) has died, is stopped or is cut off" in job.said("first")
    assert "first node, first, has not answered" in job.said("second")
    assert "It had failed: Rank 1" in job.said("generator")
    assert (project.status["state"], project.status["checkpoint_step"]) == ("failed", 1)

    first.is_cut = False
    for key in impatient:
        del project.settings[key]
    job = Job(project, network, {"generator.command": scripted_server.command(Fault(RECEIVE, "hold midway", 2, 1))})
    job.wait_for((project.folder / "held").exists)
    first.is_cut = True
    (project.folder / "released").touch()
    time.sleep(10)
    first.is_cut = False
    assert job.exit_codes() == [0, 0, 0], job.output
    assert "Resuming" in job.said("first")
    assert "was lost" not in job.output
    assert "was interrupted" not in job.output
    assert [line["step"] for line in project.metrics] == [1, 2, 3, 4]
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
    settled = Counter((episode["epoch"], episode["prompt_id"]) for episode in project.episodes)
    assert settled == {(0, row): 4 for row in range(24)}
    assert all(name.startswith("step-") and name[5:].isdigit() for name in project.checkpoints)
