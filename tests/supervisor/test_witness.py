"""A run that can't record its own end. Whole jobs are in tests/system/test_torchrun.py."""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from grpo import InputError, RunError
from grpo.commands.control import run_command
from grpo.service.summary import status_of
from grpo.storage.run_folder import RunFolder, read_status
from tests.support.project import wait_until

RUN = """
import asyncio, ctypes, sys, types
from pathlib import Path
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import witnessed

async def main():
    watch = types.SimpleNamespace(patience=2)
    witnessed._MARGIN_SECONDS = 0
    with RunFolder(Path(sys.argv[1]), False) as folder:
        folder.begin(0, 10)
        async with witnessed.witnessed(watch, folder.paths.status, folder.paths.run_log, may_kill=True):
            await asyncio.sleep(0.2)  # for the first beat
            print(flush=True)
            if input() == "freeze":
                ctypes.PyDLL(None).sleep(100)  # which keeps the interpreter's lock
            folder.update_status(state="finished")

asyncio.run(main())
"""


@contextlib.contextmanager
def running(folder, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RUN, folder], env=os.environ | variables, **pipes) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_a_kill_is_recorded(tmp_path):
    with running(tmp_path) as process:
        process.kill()
        wait_until(lambda: read_status(tmp_path)["state"] == "failed", 30)
    assert status_of(tmp_path)["state"] == "killed"


def test_a_run_in_which_no_thread_can_run_is_ended(tmp_path):
    with running(tmp_path) as process:
        process.communicate(b"freeze\n", timeout=60)
    assert process.returncode == -signal.SIGKILL
    assert status_of(tmp_path)["state"] == "failed"
    assert "the interpreter's lock" in status_of(tmp_path)["error"]["message"]


def test_a_suspended_run_is_waited_for_but_a_rank_that_stops_alone_is_ended(tmp_path):
    with running(tmp_path / "plain") as plain, running(tmp_path / "rank", TORCHELASTIC_RUN_ID="none") as rank:
        plain.send_signal(signal.SIGSTOP)
        wait_until(lambda: status_of(tmp_path / "plain")["state"] == "suspended", 30)
        rank.send_signal(signal.SIGSTOP)
        assert rank.wait(60) == -signal.SIGKILL
        assert status_of(tmp_path / "rank")["state"] == "failed"
        with pytest.raises(RunError, match=f"kill -CONT {plain.pid}"):
            run_command("stop", tmp_path / "plain", as_json=False)
        plain.send_signal(signal.SIGCONT)
        plain.communicate(b"\n", timeout=60)
    assert status_of(tmp_path / "plain")["state"] == "finished"


def test_without_locks_the_status_keeps_a_second_run_out(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with RunFolder(tmp_path, False) as first:
        first.begin(0, 10)
        with pytest.raises(InputError, match="is in use by process"), RunFolder(tmp_path, False):
            pass
        first.update_status(state="stopped")
    with RunFolder(tmp_path, False) as second:
        assert second.previous_status["state"] == "stopped"
