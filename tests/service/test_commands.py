import asyncio
import json
import shutil
import socket
import subprocess

import pytest

from grpo.commands import control as commands
from grpo.commands.control import run_command
from grpo.commands.dashboard import serve
from grpo.errors import InputError, RunError
from grpo.storage.mailbox import Mailbox
from grpo.storage.paths import RunPaths
from tests.service.staged import HOSTILE, Staged, until


def started(name, run):
    return asyncio.ensure_future(asyncio.to_thread(run_command, name, run.path, False))


def rewrite_status(run, **changes):
    (run.path / "status.json").write_text(json.dumps(run.folder.status | changes))


async def test_a_command_returns_only_once_it_has_had_its_effect(run, capsys):
    run.add_steps(3)
    effects = {
        "pause": (lambda: run.controls.wants_pause, {"state": "paused"}, "paused at step 3 of 100"),
        "checkpoint": (lambda: run.controls.wants_checkpoint, {"checkpoint_step": 3}, "checkpoint  step 3"),
        "resume": (lambda: not run.controls.wants_pause, {"state": "running"}, " left"),
        "stop": (lambda: run.supervisor.stop, {"state": "stopped", "stop_reason": "request"}, "(request)"),
    }
    for name, (asked, change, said) in effects.items():
        command = started(name, run)
        await until(asked)
        await asyncio.wait([command], timeout=0.3)
        assert not command.done()
        run.folder.update_status(**change)
        assert await command == 0
        assert said in capsys.readouterr().out
    assert await started("stop", run) == 0
    with pytest.raises(RunError, match="it was stopped at step 3"):
        await started("pause", run)
    assert list((run.path / ".commands").iterdir()) == []


async def test_a_run_that_fails_before_the_effect_ends_the_wait(run):
    command = started("pause", run)
    await until(lambda: run.controls.wants_pause)
    run.folder.update_status(state="failed")
    with pytest.raises(RunError, match="it failed at step 0"):
        await command


async def test_a_request_needs_the_token_and_holds_for_one_start(run):
    for token, start_id in [("not the token", run.folder.status["start_id"]), (run.token, "an earlier start")]:
        with Mailbox(run.folder.paths, token, start_id).sending("stop") as look:
            assert "error" in await until(look)
    assert not run.supervisor.ending


def test_a_request_that_nobody_takes_is_withdrawn(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "_REPLY_SECONDS", 0.2)
    with Staged(tmp_path).opened() as run:
        Mailbox(RunPaths(tmp_path), "token", "frozen").clear()
        run.folder.update_status(start_id="frozen")
        with pytest.raises(RunError, match="did not answer"):
            run_command("stop", tmp_path, as_json=False)
    assert list((tmp_path / ".commands").iterdir()) == []


def test_status_tells_a_live_run_from_a_killed_one_and_prints_only_text(tmp_path, capsys):
    def status():
        assert run_command("status", tmp_path, as_json=True) == 0
        status = json.loads(capsys.readouterr().out)
        return status["state"], status["alive"], status["seconds_left"]

    with Staged(tmp_path).opened() as run:
        run.rewind()
        run.add_steps(9, step_seconds=2)
        run.add_steps(1, step_seconds=3602, pause_seconds=3600)
    assert status() == ("running", True, 180)
    with subprocess.Popen(["true"]) as gone:
        pass
    rewrite_status(run, pid=gone.pid)
    assert status() == ("killed", False, None)
    rewrite_status(run, pid=gone.pid, process_space="another node")
    assert status() == ("running", True, 180)
    rewrite_status(run, process_space="another node", updated="2020-01-01T00:00:00+00:00")
    assert status() == ("killed", False, None)

    warnings = [{"name": "entropy", "message": "Entropy fell."}]
    rewrite_status(run, state="failed", error={"task": "rewards", "message": HOSTILE}, warnings=warnings)
    run_command("status", tmp_path, as_json=False)
    said = capsys.readouterr().out
    assert all(phrase in said for phrase in ("failed at step 10", "Entropy fell.", r"\x1b[2J \u202e"))
    assert said.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["status", "stop"])
def test_a_path_that_is_no_run_is_refused_and_left_alone(tmp_path, name):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "missing", tmp_path / "file"):
        with pytest.raises(InputError, match="Give a run's folder"):
            run_command(name, path, as_json=False)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_dashboard_refuses_bad_input_before_it_serves(tmp_path):
    with Staged(tmp_path / "run").opened() as run, socket.create_server(("127.0.0.1", 0)) as other:
        damaged = shutil.copytree(run.path, tmp_path / "damaged")
        (damaged / "config.yaml").write_text("[")
        for run_dirs, port, cure in [
            ([damaged], 0, "Put it back"),
            ([run.path, tmp_path], 0, "Give a run's folder"),
            ([run.path] * 9, 0, "Give fewer"),
            ([run.path], 70_000, "--port: 70000 is no port"),
            ([run.path], other.getsockname()[1], "in use. Give --host"),
        ]:
            with pytest.raises(InputError, match=cure):
                serve(run_dirs, "127.0.0.1", port)
