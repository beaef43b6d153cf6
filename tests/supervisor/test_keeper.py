"""Each script runs in a Python of its own, since `kill_descendants` would also kill the children of pytest."""

import subprocess
import sys

from tests.support.project import ROOT

PRELUDE = """
import subprocess, time
from pathlib import Path
from grpo.supervisor import keeper

def shell_with_a_child():
    shell = subprocess.Popen(["sh", "-c", "setsid sleep 20 & echo $!; wait"], stdout=subprocess.PIPE)
    return [shell.pid, int(shell.stdout.readline())]

def exist(pids):
    return [Path(f"/proc/{pid}").exists() for pid in pids]

keeper.adopt_orphans()
"""


def run(script):
    subprocess.run([sys.executable, "-c", PRELUDE + script], cwd=ROOT, check=True, timeout=60)


def test_a_spared_child_keeps_its_own_children_and_its_exit_code():
    run("""
spared = shell_with_a_child()
doomed = shell_with_a_child()
ended = subprocess.Popen(["sh", "-c", "exit 3"])
keeper.kill_descendants(spared=[spared[0], ended.pid])
assert exist(spared + doomed) == [True, True, False, False]
assert ended.wait() == 3
keeper.kill_descendants()
assert exist(spared) == [False, False]
""")


def test_a_process_without_children_does_not_read_proc():
    run("""
keeper._processes = None
assert keeper.kill_descendants() == {}
""")


def test_a_process_does_not_wait_for_its_own_resource_tracker():
    run("""
from multiprocessing import resource_tracker
resource_tracker.ensure_running()
keeper._KILL_SECONDS = 600
assert list(keeper.kill_descendants()) == [resource_tracker._resource_tracker._pid]
""")
