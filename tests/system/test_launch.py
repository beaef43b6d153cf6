"""The shipped launchers and manifests."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support import scripted_server, slurm
from tests.support.project import ROOT, unless_gone, wait_until

LAUNCH = ROOT / "launch"
WHOLE_NODE = "cpu=4,mem=4000M"


@pytest.fixture
def cluster():
    # Not under tmp_path: Slurm's sockets need short paths.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, slurm.cluster(Path(folder)) as run:
        yield run


def submit(cluster, project, script, settings, *flags, variables=None):
    usual = {"GRPO_LAUNCH": str(LAUNCH), "GRPO_PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
    command = ["sbatch", "--parsable", "--output=output", *flags, LAUNCH / script, project.configure(settings)]
    return cluster(*command, cwd=project.folder, variables=usual | (variables or {}))


def job_field(cluster, job, name):
    time.sleep(0.3)  # each look starts two programs
    return cluster("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")


def step_resources(cluster, job):
    """Gives the cores and memory of each step that srun has started, which are at most the job's."""
    steps = cluster("scontrol", "--oneliner", "show", "step", job)
    return re.findall(r"StepId=\d+\.\d+ .* TRES=(cpu=\d+,mem=\w+)", steps)


def start_again(cluster, job):
    """Slurm would let a requeued job wait for two minutes."""
    wait_until(
        lambda: job_field(cluster, job, "RestartCnt") == "1" or job_field(cluster, job, "State") == "FAILED", 200
    )
    assert wait_until(lambda: {job_field(cluster, job, "State")} - {"COMPLETING"}) == {"PENDING"}
    time.sleep(3)  # the node refuses a start in the very second in which it revoked the last one
    cluster("scontrol", "update", f"JobId={job}", "StartTime=now")


@pytest.mark.slurm
@pytest.mark.timeout(900)
def test_a_preempted_job_on_two_nodes_is_requeued_and_settles_each_prompt_once(cluster, project):
    (project.folder / "gated.py").write_text(
        "import asyncio, os\n"
        "async def f(completion_ids, answer):\n"
        "    while answer[0] == 15 and not os.path.exists('go'):\n"
        "        await asyncio.sleep(0.1)\n"
        "    return [sum(ids) / 1e3 for ids in completion_ids]\n"
    )
    (project.folder / "slow_disk.py").write_text(  # slower than the 30 s that torchrun would allow after a signal
        "import os, time\n"
        "def fsync(file, real=os.fsync):\n"
        "    slow = os.readlink(f'/proc/self/fd/{file}').endswith('checkpoint.json') and not os.path.exists('go')\n"
        "    time.sleep(35 * slow)\n"
        "    real(file)\n"
        "os.fsync = fsync\n"
        "def loss(tokens): return -tokens.advantages * tokens.logprobs\n"
    )
    settings = {
        "learner.loss": "slow_disk.py:loss",
        "rewards": [{"use": "gated.py:f", "workers": 1, "timeout": 600}],
        "data.shuffle": False,
    }
    settings |= {"generator.command": scripted_server.command(), "learner.steps": 24, "generator.linger": 900}
    job = submit(cluster, project, "multi-node.sbatch", settings, "--gpus-per-node=1")
    wait_until(lambda: len(project.metrics) >= 7 or job_field(cluster, job, "State") == "FAILED", 300)
    assert len(project.metrics) >= 7, project.output
    assert step_resources(cluster, job) == [WHOLE_NODE] * 2
    # The job holds both of a node's GPUs, but its steps get only the one that was asked for.
    ranks = {unless_gone(lambda p=process: p.environ().get("WORLD_SIZE")) for process in project.survivors()}
    assert ranks - {None} == {"1"}
    urgent = cluster("sbatch", "--parsable", "--partition=high", "--nodes=2", "--wrap=true")
    wait_until(lambda: job_field(cluster, urgent, "State") == "COMPLETED", 200)
    assert (project.status["stop_reason"], project.status["checkpoint_step"]) == ("SIGTERM", len(project.metrics))
    assert project.survivors() == []

    (project.folder / "go").touch()
    start_again(cluster, job)
    wait_until(lambda: job_field(cluster, job, "State") not in ("PENDING", "RUNNING", "COMPLETING"), 300)
    assert (job_field(cluster, job, "State"), job_field(cluster, job, "RestartCnt")) == ("COMPLETED", "1"), (
        project.output
    )
    settled = Counter((episode["epoch"], episode["prompt_id"]) for episode in project.episodes)
    assert settled == {(epoch, row): 4 for epoch in range(2) for row in range(24)}
    # "planned" is idle too, with a mark that the backfill scheduler clears in its own time.
    assert set(cluster("sinfo", "--noheader", "--partition=low", "--format=%T").split()) <= {"idle", "planned"}
    assert project.survivors() == []


@pytest.mark.slurm
@pytest.mark.timeout(600)
def test_a_job_requeues_itself_at_its_time_limit_but_not_after_a_failure(cluster, project):
    (project.folder / "frail.py").write_text(
        "import os, time\n"
        "def f(completion_ids):\n"
        "    time.sleep(0.5)\n"
        "    return [] if os.environ.get('SLURM_RESTART_COUNT') else [sum(ids) / 1e3 for ids in completion_ids]\n"
    )
    settings = {"rewards": [{"use": "frail.py:f", "workers": 1}], "learner.steps": 10**6, "learner.lr": 1e-6}
    job = submit(cluster, project, "one-node.sbatch", settings, "--time=2")
    wait_until(lambda: project.metrics or job_field(cluster, job, "State") == "FAILED", 200)
    assert step_resources(cluster, job) == [WHOLE_NODE], project.output
    start_again(cluster, job)
    assert (project.status["stop_reason"], project.status["checkpoint_step"]) == ("time_limit", len(project.metrics))
    wait_until(lambda: job_field(cluster, job, "State") == "FAILED", 200)
    assert "returned 0 scores" in project.status["error"]["message"]


@pytest.mark.slurm
@pytest.mark.timeout(400)
def test_a_job_with_a_second_component_runs_the_rewards_there_on_ray(project):
    (project.folder / "where.py").write_text(
        "import os\ndef f(completions): return [float(os.environ['SLURMD_NODENAME'] == 'two')] * len(completions)"
    )
    settings = {"rewards": [{"use": "where.py:f", "workers": 1}], "learner.steps": 1, "rollout.drop_flat_groups": False}
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, slurm.cluster(Path(folder), for_ray=True) as cluster:
        variables = {"RAY_TMPDIR": folder}
        components = ["--nodelist=one", ":", "--nodelist=two", "--cpus-per-task=1", "--no-kill"]
        job = submit(cluster, project, "one-node.sbatch", settings, *components, variables=variables)
        wait_until(lambda: set(job_field(cluster, job, "State").split()) <= {"COMPLETED", "FAILED"}, 300)
        assert set(job_field(cluster, job, "State").split()) == {"COMPLETED"}, project.output
        assert {episode["reward"] for episode in project.episodes} == {1}
        assert project.survivors() == []
        assert list(Path(folder).glob("ray-*")) == []


@pytest.mark.parametrize(
    ("file", "checker"),
    [
        ("compose.yaml", ["check-jsonschema", "--builtin-schema", "vendor.compose-spec"]),
        ("kubernetes.yaml", ["kubernetes-validate", "--strict"]),
    ],
)
def test_a_manifest_fits_its_schema(tmp_path, file, checker):
    def passes(path):
        program = shutil.which(checker[0], path=Path(sys.executable).parent)
        return subprocess.run([program, *checker[1:], path], timeout=100, check=False).returncode == 0

    (misspelt := tmp_path / file).write_text((LAUNCH / file).read_text().replace("race", "rase"))
    assert passes(LAUNCH / file)
    assert not passes(misspelt)
