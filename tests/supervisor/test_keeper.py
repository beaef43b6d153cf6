"""Each script runs in a Python of its own, since `kill_descendants` would also kill the children of pytest."""

import os
import subprocess
import sys

from grpo.supervisor import keeper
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


def test_a_locked_folder_is_removed_and_a_link_in_it_is_not_followed(tmp_path):
    inner = tmp_path / "scratch" / "locked"
    inner.mkdir(parents=True)
    (tmp_path / "kept").touch(mode=0o400)
    (inner / "link").symlink_to(tmp_path / "kept")
    inner.chmod(0)
    # Without its capabilities, root is bound by a folder's mode as any user is.
    ordinary = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    command = [*ordinary, sys.executable, "-I", "-S", keeper.__file__, "remove", inner.parent]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=60)
    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("kept", 0o400)]
