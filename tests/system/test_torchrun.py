"""Several ranks, through the shipped launcher."""

import contextlib
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from grpo.commands.control import run_command
from grpo.commands.export import export
from tests.support import naive
from tests.support.forked import Forked, rank_environments
from tests.support.project import ENDLESS, PRIVATE_NETWORK, ROOT, command_line
from tests.system.test_own_task import LORA
from tests.system.test_training import LEARNING, assert_learned

pytestmark = pytest.mark.timeout(400)


def start(project, ranks, settings=None, env=None):
    command = [*PRIVATE_NETWORK, ROOT / "launch" / "torchrun.sh", project.configure(settings or {})]
    return project.launch(command, {"GRPO_RANKS": str(ranks), "GRPO_PYTHON": sys.executable} | (env or {}))


@contextlib.contextmanager
def forked_ranks(project, ranks, settings=None, others_exit_with=0):
    """As torchrun would start them, but in a moment, and with this machine's loopback."""
    arguments = ["-m", "grpo.main", "--config", project.configure(settings or {})]
    with rank_environments(ranks) as environments:
        project.process, *others = (
            Forked(arguments, project.folder, project.folder / "output", e) for e in environments
        )
        yield others
        assert [other.wait(10) for other in others] == [others_exit_with] * (ranks - 1)


def rank(project, number):
    ranks = (
        p for p in project.survivors() if "grpo.main" in command_line(p) and p.environ().get("RANK") == str(number)
    )
    return next(ranks)


def test_two_ranks_learn_and_their_checkpoint_resumes_on_one_and_on_three(project):
    settings = LEARNING | {"rollout.max_staleness": 0, "learner.kl_coef": 0.01, "checkpoint.every": 40}
    start(project, 2, settings)
    project.expect(0, "on 2 ranks", seconds=300)
    assert_learned(project.metrics)
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
    export(project.run_dir, "last", None)
    assert (project.run_dir / "exports" / "step-000045" / "model.safetensors").read_bytes() == project.weights()
    expected, norms = naive.load(project.run_dir / "model"), [line["grad_norm"] for line in project.metrics]
    assert expected.lm_head.weight is expected.model.embed_tokens.weight
    for ranks in (1, 3):  # each takes the last five steps again
        shutil.rmtree(project.run_dir / "checkpoints" / "step-000045")
        shutil.rmtree(project.run_dir / "model")
        with forked_ranks(project, ranks):
            project.expect(0, "Resuming", seconds=300, hard_exit=True)
        assert [line["grad_norm"] for line in project.metrics] == pytest.approx(norms, rel=1e-2, abs=1e-4)
        torch.testing.assert_close(
            naive.load(project.run_dir / "model").state_dict(), expected.state_dict(), atol=2e-4, rtol=0
        )


def test_a_pause_trips_no_time_out_and_a_signal_saves(project):
    limits = {"supervisor.stall_timeout": 10}
    process = start(project, 2, ENDLESS | limits | {"data.holdout": 2})
    project.wait_for_step(2, 300)
    assert run_command("pause", project.run_dir, as_json=False) == 0
    project.wait_for(lambda: project.status["state"] == "paused")
    assert run_command("checkpoint", project.run_dir, as_json=False) == 0
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(11)
    step = len(project.metrics)
    assert project.status["checkpoint_step"] == step
    assert run_command("resume", project.run_dir, as_json=False) == 0
    project.wait_for_step(step + 2)
    process.terminate()
    project.expect(143, "Stopped by SIGTERM")
    assert "Traceback" not in project.output
    assert project.status["checkpoint_step"] == len(project.metrics)


def test_a_killed_rank_ends_the_job_and_is_named(project):
    start(project, 2, ENDLESS)
    project.wait_for_step(3, 300)
    lost = rank(project, 1)
    lost.kill()
    project.expect(1, hard_exit=True)
    assert project.status["error"]["message"].startswith(f"Rank 1 (process {lost.pid} on")


def test_a_stopped_rank_ends_the_job_and_is_named(project):
    with forked_ranks(project, 2, ENDLESS | {"supervisor.stall_timeout": 12}, -signal.SIGKILL) as [stopped]:
        project.wait_for_step(3, 300)
        stopped.send_signal(signal.SIGSTOP)
        project.process.wait(120)
        stopped.kill()  # as torchrun does, once another rank has failed
        project.expect(1, hard_exit=True)
    assert project.status["error"]["message"].startswith(f"Rank 1 (process {stopped.pid} on")


@pytest.mark.parametrize("most_tokens", [12, 3])
def test_when_one_rank_runs_out_of_memory_all_repeat_the_step_or_end_cleanly(project, most_tokens):
    (project.folder / "loss.py").write_text(
        "import os, torch\n"
        "def f(tokens):\n"
        f"    if os.environ['RANK'] == '1' and len(tokens.logprobs) > {most_tokens}:\n"
        "        raise torch.OutOfMemoryError('from outside')\n"
        "    return -tokens.advantages * tokens.logprobs\n"
    )
    with forked_ranks(project, 2, {"learner.loss": "loss.py:f", "learner.steps": 2}):
        if not hasattr(FSDPModule, "reset_iter_state"):
            project.expect(1, "Resume with learner.micro_batch_tokens=", hard_exit=True)
        elif most_tokens == 3:
            project.expect(1, "alone and with activation checkpointing", hard_exit=True)
        else:
            project.expect(0, "Keep these settings", "Finished 2 steps", hard_exit=True)


def test_a_ranks_own_error_is_the_jobs(project):
    (project.folder / "loss.py").write_text(
        "import os\n"
        "def f(tokens):\n"
        "    return -tokens.logprobs * (1 / 0 if os.environ['RANK'] == '1' and len(tokens.logprobs) > 3 else 1)\n"
    )
    with forked_ranks(project, 2, {"learner.loss": "loss.py:f"}):
        project.expect(1, hard_exit=True)
    message = project.status["error"]["message"]
    assert message.startswith("Rank 1 (")
    assert message.endswith("ZeroDivisionError: division by zero")


def test_the_other_ranks_do_not_outlive_rank_0(project):
    start(project, 2, ENDLESS)
    project.wait_for_step(3, 300)
    rank(project, 0).kill()
    project.expect(1, "Rank 0 (process", hard_exit=True)
    assert project.status["state"] == "failed"


def test_a_job_listens_only_on_loopback_and_does_not_outlive_its_launcher(project):
    """torchrun dies with the script, and the ranks with torchrun."""
    script = start(project, 2, ENDLESS)
    project.wait_for_step(1, 300)
    tables = [Path(f"/proc/{script.pid}/net/{name}") for name in ("tcp", "tcp6")]  # of its own network
    sockets = [row.split() for table in tables if table.exists() for row in table.read_text().splitlines()]
    listening = {address.partition(":")[0] for _, address, _, state, *_ in sockets if state == "0A"}
    assert listening == {"0100007F"}  # 127.0.0.1
    script.kill()
    project.expect(-signal.SIGKILL, hard_exit=True)
    assert (project.status["state"], project.status["stop_reason"]) == ("failed", "killed")


@pytest.mark.vllm
@pytest.mark.xdist_group("vllm")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_two_ranks_train_through_real_vllm_by_broadcast(project, real_url, lora):
    """A load whose checksum differs ends the run, and a load that did nothing would show in the gap."""
    settings = {"generator.urls": [real_url], "generator.weight_sync": "broadcast", "rollout.max_staleness": 0}
    settings |= {"learner.steps": 4, "learner.lr": 0.01}
    with forked_ranks(project, 2, (LORA if lora else {}) | settings):
        project.expect(0, "on 2 ranks", "by broadcast", seconds=500, hard_exit=True)
    assert max(line["logprob_gap"] for line in project.metrics) < 2e-3
    assert min(line["grad_norm"] for line in project.metrics) > 0
