"""A Slurm job that is split by GPUs, and a node that waits in vain for the others."""

import io
import re
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from grpo.commands import split
from grpo.commands.plan import launch
from tests.plan.test_plan import search
from tests.support import scripted_server, slurm
from tests.support.project import PRIVATE_NETWORK, ROOT, command_line, unless_gone, wait_until
from tests.system.test_launch import job_field

NODES = "a 8\nb 8\nc 8\n"


@pytest.fixture
def divide(project, monkeypatch, capsys):
    """Runs the command as the script does. Returns its exit code and all that it printed."""

    def divide(wanted, *overrides, nodes=NODES):
        monkeypatch.setenv("GRPO_GENERATOR_GPUS", wanted)
        monkeypatch.setattr(sys, "stdin", io.StringIO(nodes))
        code = split.main(str(project.configure({"generator.backend": "vllm", "generator.replicas": 8})), *overrides)
        return code, "".join(capsys.readouterr())

    return divide


@pytest.mark.parametrize(
    ("wanted", "server_gpus", "ranks_and_servers"),
    [
        ("12", 2, "a 8 0\nb 4 2\nc 0 4\n"),
        ("8", 4, "a 8 0\nb 8 0\nc 0 2\n"),
        ("1", 1, "a 8 0\nb 8 0\nc 7 1\n"),
        ("23", 1, "a 1 7\nb 0 8\nc 0 8\n"),
    ],
)
def test_the_generators_get_the_last_gpus(divide, wanted, server_gpus, ranks_and_servers):
    assert divide(wanted, f"generator.tensor_parallel={server_gpus}") == (0, ranks_and_servers)


@pytest.mark.parametrize(
    ("wanted", "overrides", "cause", "cure"),
    [
        ("half", [], "no number", "Set it to 1 or 2."),
        ("0", [], "no number", "Set it to 1 or 2."),
        ("24", [], "none of the job's 24", "Set it to 22 or 23."),
        ("10", ["generator.tensor_parallel=4"], "2 of the GPUs on b", "Set it to 8 or 12."),
        ("12", ["generator.tensor_parallel=3"], "4 of the GPUs on b", "Set it to 3 or 6."),
        ("3", ["learner.context_parallel=2"], "learner 21 of", "Set it to 2 or 4."),
        ("16", ["generator.tensor_parallel=16"], "each server needs 16", "lower generator.tensor_parallel"),
        ("4", ["generator.replicas=4"], "decides each node's", "Remove it, or generator.replicas."),
    ],
)
def test_a_bad_split_is_refused_with_its_cure(divide, wanted, overrides, cause, cure):
    code, said = divide(wanted, *overrides)
    assert code == 2
    assert re.fullmatch(f"Error: GRPO_GENERATOR_GPUS: .*{cause}.*{cure}.*\n", said)


def test_a_split_needs_gpus_and_no_second_opinion(divide, monkeypatch):
    assert "no GPU on b. Give sbatch --gpus-per-node" in divide("1", nodes="a 2\nb 0\n")[1]
    monkeypatch.setenv("GRPO_NODES", "2")
    assert "Remove it, or GRPO_NODES" in divide("4")[1]


def environments(project, word):
    """Returns those of the processes that have this word in their command."""
    found = [unless_gone(process.environ) for process in project.survivors() if word in command_line(process)]
    return [environment for environment in found if environment]


@pytest.mark.slurm
@pytest.mark.timeout(600)
def test_a_plans_command_trains_with_both_sides_on_one_node(project):
    settings = {"generator.command": scripted_server.command(), "learner.steps": 2, "rollout.drop_flat_groups": False}
    config = str(project.configure(settings | {"rollout.max_staleness": 0}))
    found = search("2x2xH100", config)
    layout = next(layout for layout in found.layouts() if layout.split.generators == 1)
    command = shlex.split(launch.command(found.workload.config, layout, [config]))
    assert command[:2] == ["GRPO_GENERATOR_GPUS=1", "sbatch"]
    (project.folder / "launch").symlink_to(ROOT / "launch")
    # This Slurm does not tell CUDA of its GPUs. These names stand for them, and hide any real ones.
    variables = {"GRPO_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "GPU-first,GPU-last"}

    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, slurm.cluster(Path(folder)) as cluster:

        def submit(*words):
            job = cluster("env", *words, cwd=project.folder, variables=variables).split()[-1]
            return job, project.folder / f"slurm-{job}.out"

        def has_ended(job):
            return job_field(cluster, job, "State") in ("COMPLETED", "FAILED")

        job, output = submit("GRPO_GENERATOR_GPUS=4", *command[1:])
        wait_until(lambda: has_ended(job), 200)
        assert "none of the job's 4 GPUs. Set it to 2 or 3." in output.read_text()
        assert not project.run_dir.exists()

        job, output = submit(*command)
        wait_until(lambda: environments(project, scripted_server.__file__) or has_ended(job), 300)
        servers = environments(project, scripted_server.__file__)
        places = {(server["SLURMD_NODENAME"], server["CUDA_VISIBLE_DEVICES"]) for server in servers}
        assert places == {("two", "GPU-last")}, output.read_text()
        wait_until(lambda: (project.run_dir / "status.json").exists() or has_ended(job), 300)
        ranks = [environment for environment in environments(project, "grpo.main") if "RANK" in environment]
        places = {(rank["RANK"], rank["SLURMD_NODENAME"], rank["LOCAL_RANK"]) for rank in ranks}
        assert places == {("0", "one", "0"), ("1", "one", "1"), ("2", "two", "0")}, output.read_text()
        wait_until(lambda: has_ended(job), 300)
        assert job_field(cluster, job, "State") == "COMPLETED", output.read_text()
    assert "Traceback" not in output.read_text()
    assert [line["logprob_gap"] < 1e-3 for line in project.metrics] == [True, True]
    assert project.survivors() == []


def test_a_signal_ends_a_node_that_waits_for_the_others(project):
    meeting = {"GRPO_PYTHON": sys.executable, "GRPO_NODES": "2", "GRPO_MASTER": "127.0.0.1:29500"}
    script = project.launch([*PRIVATE_NETWORK, ROOT / "launch/torchrun.sh", project.configure({})], meeting)
    project.wait_for(lambda: environments(project, "grpo.commands.torchrun"))
    script.terminate()
    project.expect(143)
