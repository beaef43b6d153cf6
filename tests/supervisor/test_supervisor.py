import asyncio
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from grpo.config import SupervisorConfig
from grpo.supervisor import Child, Stop, Supervisor, Thread, Wait
from tests.support.project import unless_gone, wait_until


def is_alive(process):
    return process.is_running() and unless_gone(process.status) not in (None, "zombie")


async def forever():
    await asyncio.Event().wait()


async def test_the_first_exception_ends_the_rest(supervisor):
    async def crash(error):
        raise error

    first = ValueError("first")
    async with supervisor.service("one", crash(first)), supervisor.service("two", crash(KeyError())):
        assert await supervisor.run("main", forever()) is None
    assert (supervisor.failure.part, supervisor.failure.error) == ("one", first)


async def test_a_service_that_dies_of_the_same_signal_does_not_turn_a_stop_into_a_failure(supervisor):
    async def server():
        raise ConnectionError

    supervisor.request_stop(Stop("SIGTERM", 143))
    async with supervisor.service("server", server()):
        await asyncio.sleep(0.01)
    assert supervisor.failure is None


@pytest.mark.parametrize("way", ["returns", "leaks a cancellation"])
async def test_a_service_that_ends_early_is_a_failure(supervisor, way):
    async def leave():
        if way != "returns":
            raise asyncio.CancelledError

    async with supervisor.service("producer", leave()):
        await supervisor.run("main", forever())
    assert "'producer' ended early" in str(supervisor.failure.error)


@pytest.mark.parametrize("error", [StopIteration, SystemExit])
async def test_a_thread_hands_over_even_what_asyncio_would_choke_on(error):
    def fail():
        raise error

    async with Thread("test") as thread:
        with pytest.raises(RuntimeError) as caught:
            await thread.call(fail)
    assert isinstance(caught.value.__cause__, error)


async def test_a_slow_phase_is_no_stall_but_the_clock_runs_again_after_it():
    async with Supervisor(SupervisorConfig(stall_timeout=1)) as supervisor:
        with supervisor.saving("Saving"):
            await asyncio.sleep(2)
        assert supervisor.failure is None
        with supervisor.watch.waiting(Wait("{count} thing has been awaited", "Hurry.")):
            await supervisor.run("main", forever())
    assert str(supervisor.failure.error) == "No step finished in 1 s: 1 thing has been awaited. Hurry."


async def test_the_time_for_a_save_follows_its_size():
    async with Supervisor(SupervisorConfig(save_timeout=0.1)) as supervisor:
        with supervisor.saving("Saving", 400 * 10**9):
            await supervisor.run("main", forever())
    assert str(supervisor.failure.error).startswith("Saving took over 0.8 s")


async def test_work_that_only_trickles_ends_after_ten_stall_timeouts():
    async def trickle():
        while True:
            supervisor.watch.working()
            await asyncio.sleep(0.02)

    async with Supervisor(SupervisorConfig(stall_timeout=0.6)) as supervisor:
        await supervisor.run("main", trickle())
    assert re.search(r"6 s.*10 stall timeouts.*trickled", str(supervisor.failure.error))


async def test_the_watch_works_while_the_loop_is_blocked():
    async with Supervisor(SupervisorConfig(stall_timeout=1)) as supervisor:
        wait_until(lambda: supervisor.failure, 20)
    assert "the event loop has been blocked" in str(supervisor.failure.error)


@pytest.mark.parametrize("victim", [None, "child", "keeper"])
async def test_no_descendant_outlives_a_child(tmp_path, victim):
    detach = "" if victim == "keeper" else "setsid"  # only the keeper can know of those
    script = f"trap '' TERM; ({detach} sleep 600 & echo $!); echo $$; echo $PPID; exec sleep 600"
    async with Child.running(["sh", "-c", script], tmp_path / "log", os.environ) as child:
        wait_until(lambda: len(child.log_lines()) == 3)
        processes = [psutil.Process(int(line)) for line in child.log_lines()]
        orphan, shell, keeper = processes
        assert os.getsid(shell.pid) != os.getsid(0)
        assert orphan.is_running()
        if victim:
            killed = keeper if victim == "keeper" else shell
            killed.kill()
            await child.wait()
            assert child.how_it_ended() == "was killed by SIGKILL"
    if victim == "keeper":
        time.sleep(0.2)
    assert not any(map(is_alive, processes))


async def test_a_keeper_that_does_not_answer_is_killed_with_its_session(tmp_path, monkeypatch):
    monkeypatch.setattr("grpo.supervisor.child._CLOSE_SECONDS", 1)
    script = "echo $$; echo $PPID; exec sleep 600"
    async with Child.running(["sh", "-c", script], tmp_path / "log", os.environ) as child:
        wait_until(lambda: len(child.log_lines()) == 2)
        shell, keeper = (psutil.Process(int(line)) for line in child.log_lines())
        keeper.suspend()
    assert child.how_it_ended() == "was killed by SIGKILL"
    wait_until(lambda: not is_alive(shell))


HOLDS_SHARED_MEMORY = """
import os, time
from multiprocessing import resource_tracker, shared_memory
segment = shared_memory.SharedMemory(create=True, size=4096)
print(segment.name, resource_tracker._resource_tracker._pid, os.getpid(), flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("fault", ["the tracker is slow", "every process is killed"])
async def test_no_shared_memory_outlives_a_child(tmp_path, fault):
    async with Child.running([sys.executable, "-c", HOLDS_SHARED_MEMORY], tmp_path / "log", os.environ) as child:
        name, tracker, holder = wait_until(child.log_lines)[0].split()
        segment = Path("/dev/shm", name)
        assert segment.exists()
        if fault == "the tracker is slow":
            os.kill(int(tracker), signal.SIGSTOP)
            child.release()
            await asyncio.sleep(1.3)
            os.kill(int(tracker), signal.SIGCONT)
        else:
            child.unlink_shared_memory()
            for pid in (tracker, holder):
                os.kill(int(pid), signal.SIGKILL)
    assert not segment.exists()
