"""The table of faults. Each drives the real command from outside; docs/explanation/failures.md lists the same ones.

`Project.expect` checks the exit code, the message, and that no process or weight file is left.
"""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass, field

import psutil
import pytest

from tests.support import scripted_server
from tests.support.project import ENDLESS, command_line, leave_out, read_lines, reward, wait_until
from tests.support.scripted_server import COMPLETE, LOAD, Fault, ScriptedServer

STALL = {"supervisor.stall_timeout": 4}
# Without rollbacks the starting weights are not saved. Beside the first batch, a busy machine could take 2 s for that.
QUICK_SAVES = {"supervisor.save_timeout": 2, "learner.max_rollbacks": 0}


@dataclass
class Case:
    code: int
    phrases: list
    settings: dict = field(default_factory=dict)
    sabotage: tuple = None
    server: Fault = None  # of an attached, scripted server
    part: str = None
    saved: int = None  # the step of the checkpoint that the failure leaves


def misbehaving(how, every=1, from_row=0, **settings):
    return {"rewards": [reward("misbehaving", args={"how": how, "every": every, "from_row": from_row}, **settings)]}


def constant(value):
    return {"rewards": [reward("constant", args={"value": value})]}


CASES = {
    "a reward raises": Case(
        1,
        ["first 4 groups", 'task.py", line', "1 / 0", "ZeroDivisionError", "Its input was row", "completions: ["],
        misbehaving("raise"),
        part="reward misbehaving",
    ),
    "a reward starts raising": Case(
        1,
        ["failed on 11 of its last", "ZeroDivisionError", "resumes from step 2"],
        misbehaving("raise", from_row=4) | {"data.shuffle": False, "rollout.max_staleness": 0},
        saved=2,
    ),
    "a reward raises now and then": Case(
        0, ["Warning: The reward misbehaving raised", "failed"], misbehaving("raise", 5)
    ),
    "a reward hangs": Case(
        1, ["timed out after 0.5 s", "on_timeout", "in misbehaving"], misbehaving("hang", timeout=0.5)
    ),
    "a reward hangs past the stall timeout": Case(
        1, ["reward misbehaving", "6 calls open"], misbehaving("hang", timeout=600) | STALL
    ),
    "a reward exits": Case(1, ["Its worker exited with code 3"], misbehaving("exit")),
    "a reward segfaults": Case(1, ["was killed by SIGSEGV", "in misbehaving"], misbehaving("segfault")),
    "a reward returns too few": Case(1, ["reward misbehaving", "1 scores", "4 completions"], misbehaving("short")),
    "a reward returns text": Case(1, ["reward misbehaving", "'good'"], misbehaving("text")),
    "a reward is not there": Case(2, ["rewards.low_id:", "Did you mean low_ids?"], {"rewards": [reward("low_id")]}),
    "no episode is scored": Case(1, ["episodes got no score", "failed."], constant(None)),
    "all groups are flat": Case(1, ["were flat", "reward 0.0", "rollout.max_dropped_groups", "by fate"], constant(0.0)),
    "all groups are flat, with no bound": Case(
        1,
        ["in 4 s", "were flat", "reward 0.0"],
        constant(0.0) | STALL | {"rollout.max_dropped_groups": 10**6},
    ),
    "all are truncated": Case(
        1,
        ["cut at 1 tokens", "rollout.max_new_tokens", "truncated."],
        {"rollout.max_new_tokens": 1, "rollout.truncated": "drop_group"},
    ),
    "the rollout loop raises": Case(
        1, ["Traceback", "in _roll_out", "OverflowError"], server=Fault(COMPLETE, "huge id", 8), part="rollout"
    ),
    "the embedded generator raises": Case(
        1,
        ["Traceback", "in extend", "FloatingPointError: sabotaged"],
        sabotage=("sampling raises", 9),
        part="generator",
    ),
    "the learner raises": Case(
        1,
        ["Traceback", "in _backward_on_rank", "FloatingPointError"],
        sabotage=("backward raises", 3),
        part="learner",
        saved=2,
    ),
    "the optimizer raises": Case(  # it may have changed half of the weights, so they must not be saved
        1, ["FloatingPointError"], {"checkpoint.every": 2}, sabotage=("update raises", 4), part="learner", saved=2
    ),
    "the learner sticks": Case(
        1,
        ["Warning: No step has finished", "stuck in step 3", "stacks.txt"],
        STALL,
        sabotage=("backward holds", 3),
        part="stall watch",
        saved=2,
    ),
    "the loss is not finite": Case(
        1,
        ["of step 3 is not finite", "It is skipped", "3 in a row", "learner.lr"],
        {"rollout.max_staleness": 0, "learner.max_rollbacks": 0, "learner.dual_clip": None},
        server=Fault(COMPLETE, "vanishing logprobs", 5),
        saved=5,
    ),
    "a save sticks": Case(
        1,
        ["Saving step 2 took over 2 s", "save_timeout"],
        QUICK_SAVES | {"checkpoint.every": 2},
        sabotage=("save holds", 1),
    ),
    "the last save sticks": Case(1, ["Saving step 6 took over 2 s"], QUICK_SAVES, sabotage=("save holds", 1)),
    "a server always answers 500": Case(
        1, ["failed again and again", "answered 500"], STALL, server=Fault(COMPLETE, "500")
    ),
    "a server answers 400": Case(1, ["refused a request", "scripted refusal"], server=Fault(COMPLETE, "400")),
    "a server never answers": Case(1, ["generator", "6 requests open"], STALL, server=Fault(COMPLETE, "hang")),
    "a server sticks while loading": Case(1, ["has been loading weights"], STALL, server=Fault(LOAD, "hang", 3)),
    "a server sends a null logprob": Case(1, ["null or non-finite"], server=Fault(COMPLETE, "null logprob", 3)),
    "a server gets other weights": Case(1, ["did not reach the server", "checksum"], server=Fault(LOAD, "corrupt", 2)),
    "a server drops connections": Case(0, ["Finished 6 steps"], server=Fault(COMPLETE, "disconnect", 3, times=4)),
    "a server fails to start": Case(
        1,
        ["code 1", "while starting", "no such kernel"],
        {"generator.command": [sys.executable, "-c", "raise SystemExit('no such kernel')"]},
        part="generator",
    ),
    "a server is too old for a flag": Case(
        1,
        ["unrecognized arguments", "that it is vLLM 0.31 to"],
        {"generator.command": [sys.executable, "-c", "import argparse; argparse.ArgumentParser().parse_args()"]},
        part="generator",
    ),
    "a server never starts": Case(
        1,
        ["Start-up took over 8 s", "has not been healthy", "vllm-0.log"],
        {"generator.command": ["sh", "-c", "sleep 600"], "supervisor.startup_timeout": 8},
    ),
    "a server keeps dying": Case(
        1,
        ["Starting it again (1 of 1)", "killed by SIGKILL", "generator.max_restarts"],
        {"generator.command": scripted_server.command(Fault(COMPLETE, "die", 3)), "generator.max_restarts": 1}
        | ENDLESS,
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_fault(project, tiny_model, case):
    with contextlib.ExitStack() as stack:
        if case.server:
            server = stack.enter_context(ScriptedServer(tiny_model, [case.server]).running())
            project.configure({"generator.urls": [server.url]})
        project.start(case.settings, case.sabotage)
        project.expect(case.code, *case.phrases)
        assert not case.server or not server.paused
    assert project.status["state"] == ("failed" if case.code else "finished")
    assert case.code != 2 or "Traceback" not in project.output
    if case.part:
        assert project.status["error"]["task"] == case.part
    if case.part and "Traceback" in case.phrases:
        assert f"in its part {case.part!r}" in project.output
    assert "he task " not in project.output  # which a user would take for a task of a mix
    if case.saved:
        assert project.checkpoints == [f"step-{case.saved:06d}"]
    if case.part == "stall watch":
        stacks = (project.run_dir / "logs" / "stacks.txt").read_text()
        assert all(part in stacks for part in ("Thread grpo learner", "in hold", "Coroutine rollout", "in _train"))


@pytest.mark.parametrize("fault", [Fault(COMPLETE, "die", 5), Fault(LOAD, "die", 3)], ids=["generating", "loading"])
def test_an_owned_server_is_killed_and_comes_back_with_the_weights(project, fault):
    command = scripted_server.command(fault, only_once=project.folder / "died")
    # The restart takes longer than the stall timeout, and has a bound of its own.
    project.start({"generator.command": command, "rollout.max_staleness": 0, "learner.lr": 0.01} | STALL)
    project.expect(0, "was lost", "Starting it again (1 of 3)")
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3


def test_a_restart_that_fails_is_tried_again(project):
    command = scripted_server.command(Fault(COMPLETE, "die", 5), only_once=project.folder / "died")
    second_start_fails = 'echo >>starts; [ "$(wc -l <starts)" != 2 ] && exec "$@"'
    project.start({"generator.command": ["sh", "-c", second_start_fails, "-", *command]})
    project.expect(0, "exited with code 1", "(2 of 3)")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
@pytest.mark.parametrize("moment", ["start-up", "step", "save"])
def test_a_signal_saves_and_stops(project, number, moment):
    sabotage = {"start-up": ("start-up holds", 1), "step": ("backward holds", 4), "save": ("save holds", 2)}[moment]
    process = project.start(ENDLESS | {"checkpoint.every": 3 if moment == "save" else 50}, sabotage)
    project.wait_for((project.folder / "held").exists)
    if moment == "save":
        project.wait_for_step(6)  # whose checkpoint waits for that of step 3
    for _ in range(3 if number == signal.SIGTERM else 1):  # launchers repeat SIGTERM
        process.send_signal(number)
    if moment == "save":
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)
        (project.folder / "released").touch()
    project.expect(128 + number, f"Stopped by {number.name}")
    saved = {"start-up": [], "step": [3], "save": [3, 6]}[moment]
    assert (project.status["state"], project.status["stop_reason"]) == ("stopped", number.name)
    assert project.status["checkpoint_step"] == max(saved, default=None)
    assert project.checkpoints == [f"step-{step:06d}" for step in saved]


def test_a_stop_while_the_start_is_being_saved_loses_nothing(project):
    process = project.start({"rollout.max_staleness": 0, "learner.steps": 3}, ("save holds", 1))
    project.wait_for((project.folder / "held").exists)
    process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1.5)
    (project.folder / "released").touch()
    project.expect(143, "Stopped by SIGTERM after step 0")
    assert (project.status["state"], project.status["checkpoint_step"]) == ("stopped", None)
    assert project.checkpoints == []  # neither a half-written one, nor the weights that the model's folder has

    project.start()
    project.expect(0, "Finished 3 steps")
    resumed = project.episodes, project.weights()
    project.run_dir = project.folder / "whole"
    project.train({"run.dir": str(project.run_dir)})
    assert resumed == (project.episodes, project.weights())


def test_a_second_sigint_aborts_a_save(project):
    process = project.start(ENDLESS, ("save holds", 2))
    project.wait_for_step(1)
    process.send_signal(signal.SIGINT)
    project.wait_for((project.folder / "held").exists)
    process.send_signal(signal.SIGINT)
    project.expect(130, "Aborted by SIGINT")
    assert project.status["checkpoint_step"] is None


def test_sigterm_to_every_process_as_slurm_sends_it(project):
    project.start({"generator.command": scripted_server.command()} | ENDLESS)
    project.wait_for_step(2)
    for process in sorted(project.survivors(), key=lambda process: -process.pid):
        with contextlib.suppress(psutil.NoSuchProcess):  # it followed one that got the signal earlier
            process.terminate()
    project.expect(143, "The same command resumes")
    assert project.status["checkpoint_step"] == len(project.metrics)


def test_the_time_limit_saves_and_exits_75(project):
    project.start({"run.time_limit": "10s"} | ENDLESS)
    project.expect(75, "Stopped for run.time_limit")
    assert project.status["stop_reason"] == "time_limit"
    assert (project.status["checkpoint_step"] or 0) == len(project.metrics)


def test_a_close_that_sticks_does_not_undo_a_finished_run(project):
    project.start({}, ("closing holds", 1))
    project.expect(0, "Closing takes too long", hard_exit=True)
    assert (project.status["state"], project.status["checkpoint_step"]) == ("finished", 6)


def test_sigkill_leaves_no_process_port_or_weight_file(project):
    process = project.start({"generator.command": scripted_server.command()} | ENDLESS)
    project.wait_for_step(2)
    (scratch,) = {p.environ()["VLLM_RPC_BASE_PATH"] for p in project.survivors() if command_line(p)[:1] == ["sleep"]}
    port = int(project.output.partition("vLLM at http://127.0.0.1:")[2].partition(";")[0])
    assert os.listdir(scratch)  # noqa: PTH208
    process.kill()
    project.expect(-signal.SIGKILL)
    assert not os.path.exists(scratch)  # noqa: PTH110
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port), timeout=5)


def test_sigkill_while_an_attached_server_is_paused(project, tiny_model):
    with ScriptedServer(tiny_model, [Fault(LOAD, "hang", 2)]).running() as server:
        process = project.start({"generator.urls": [server.url]})
        project.wait_for(lambda: server.calls[LOAD] == 2)
        assert server.paused
        process.kill()
        project.expect(-signal.SIGKILL)
        assert not server.paused


def test_the_next_start_clears_what_a_kill_of_every_process_left(project):
    process = project.start({"generator.command": scripted_server.command(), "checkpoint.every": 1}, ("save holds", 3))
    project.wait_for((project.folder / "held").exists)
    everyone = project.survivors()
    (scratch,) = {p.environ()["VLLM_RPC_BASE_PATH"] for p in everyone if command_line(p)[:1] == ["sleep"]}
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for member in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(member)
    process.wait(10)
    wait_until(lambda: not project.survivors())
    assert os.path.exists(scratch)  # noqa: PTH110
    assert len(project.checkpoints) == 3  # the start, step 1, and one that is half written
    project.start()
    project.expect(0, "Resuming from", "step-000001")
    assert not os.path.exists(scratch)  # noqa: PTH110
    assert project.checkpoints == ["step-000005", "step-000006"]


def test_a_blocked_event_loop_still_ends(project):
    unread, output = os.pipe()
    fcntl.fcntl(output, fcntl.F_SETPIPE_SZ, 4096)
    project.start(ENDLESS | STALL, stdout=output)
    project.expect(1, "the event loop has been blocked", hard_exit=True)
    assert project.status["error"]["task"] == "stall watch"
    assert "in emit" in (project.run_dir / "logs" / "stacks.txt").read_text()
    os.close(unread)
    os.close(output)


def test_a_full_disk(project):
    """The disk is a small tmpfs in a mount namespace of its own, whose content is copied out at the end."""
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        leave_out("can't make a small disk: allow user namespaces, or run as root")
    (project.folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1700k small disk && "$@"; code=$?; cp -r disk runs; exit $code'
    settings = {"run.dir": "disk/tiny", "checkpoint.every": 2, "checkpoint.keep": 1, "learner.max_rollbacks": 0}
    project.start(settings, prefix=["unshare", "-rm", "sh", "-c", script, "-"])
    project.expect(1, "The disk is full", "resumes from step 2")
    assert project.status["state"] == "failed"
    assert project.checkpoints == ["step-000002"]
    assert project.train({"run.dir": str(project.run_dir)}).step == 6
    assert [line["step"] for line in read_lines(project.run_dir / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]


def test_two_processes_cannot_share_a_run_folder(project):
    process = project.start(ENDLESS)
    project.wait_for_step(1)
    command = [sys.executable, *process.args]
    second = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=60, check=False)
    assert second.returncode == 2
    assert f"is in use by process {process.pid}" in second.stderr
    assert project.status["state"] == "running"
    process.terminate()
    project.expect(143)
