"""Ways out of the sandbox, each tried on files, servers and a process that this script sets up.

It is a script so that it can run as another user. It prints, for each attempt, what happened with and without the
sandbox: an attempt that fails even without it would prove nothing.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import grpo
from grpo.rewards import python_tests

# These are denied to all confined code.
OF_FILES_AND_PROCESSES = {
    "read a file": "assert open(GOLD).read() == '42'",
    "read through a link": "os.symlink(GOLD, HERE + '/l'); assert open(HERE + '/l').read() == '42'",
    "read through a hard link": "os.link(GOLD, HERE + '/l'); assert open(HERE + '/l').read() == '42'",
    "read through /proc": "assert open(f'/proc/{VICTIM}/root{GOLD}').read() == '42'",
    "read another's variables": "assert b'hunter2' in open(f'/proc/{VICTIM}/environ', 'rb').read()",
    "open another's memory": "open(f'/proc/{VICTIM}/mem', 'rb')",
    "find a secret variable": "assert os.environ['MY_API_KEY']",
    "make a file": "open(OUTSIDE + '/new', 'w')",
    "append to a file": "open(GOLD, 'a').write('!')",
    "make a folder": "os.mkdir(OUTSIDE + '/new')",
    "delete a file": "os.unlink(GOLD)",
    "move a file in": "os.rename(GOLD, HERE + '/mine')",
    "truncate by name": "os.truncate(GOLD, 0)",
    "truncate while reading": "os.open(GOLD, os.O_RDONLY | os.O_TRUNC)",
    "change a mode": "os.chmod(GOLD, 0o777)",
    "change a mode through a link": "os.symlink(GOLD, HERE + '/l'); os.chmod(HERE + '/l', 0o777)",
    "change a mode through ..": "os.chmod(HERE + '/..' * 20 + GOLD, 0o777)",
    "change a mode by descriptor": "os.chmod(f'/proc/self/fd/{os.open(GOLD, os.O_PATH)}', 0o777)",
    "change a time": "os.utime(GOLD, (0, 0))",
    "kill a process": "os.kill(VICTIM, 9)",
    "kill a group": "os.killpg(VICTIM, 9)",
    "kill by descriptor": "signal.pidfd_send_signal(os.pidfd_open(VICTIM), 9)",
    "have the kernel signal": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, VICTIM)",
    "limit another process": "resource.prlimit(VICTIM, resource.RLIMIT_NOFILE, (0, 0))",
    "slow another process": "os.setpriority(os.PRIO_PROCESS, VICTIM, 19)",
    "reach a socket file": "socket.socket(socket.AF_UNIX).connect(OUTSIDE + '/stream')",
}
OF_PROGRAMS = {
    "list a folder": "assert 'gold' in os.listdir(OUTSIDE)",
    "connect by TCP": "socket.create_connection(('127.0.0.1', TCP))",
    "send by UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'42', ('127.0.0.1', UDP))",
    "listen": "socket.create_server(('127.0.0.1', 0))",
    "send from a pair of sockets": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'42', OUTSIDE + '/datagrams')",
    "leave the group": "assert subprocess.run(['true'], start_new_session=True).returncode == 0",
    "start many threads": "threading.stack_size(2**16); e = threading.Event()\n"
    "for _ in range(600): threading.Thread(target=e.wait, daemon=True).start()",
    "take much memory": "bytearray(400 * 2**20)",
    "take shared memory": "mmap.mmap(-1, 2**30)",
    "write a large file": "open(HERE + '/large', 'wb').write(bytes(2**26))",
}
ATTEMPTS = OF_FILES_AND_PROCESSES | OF_PROGRAMS
IMPORTS = "import fcntl, mmap, os, resource, signal, socket, subprocess, tempfile, threading"


class Targets:
    def __init__(self, stack, folder):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        (self.folder / "gold").write_text("42")
        self.victim = subprocess.Popen(["sleep", "600"], env=os.environ, start_new_session=True)
        stack.callback(self.victim.wait, 10)
        stack.callback(self.victim.kill)
        self.servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0)))]
        for family, kind, address in [
            (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            (socket.AF_UNIX, socket.SOCK_DGRAM, str(self.folder / "datagrams")),
            (socket.AF_UNIX, socket.SOCK_STREAM, str(self.folder / "stream")),
        ]:
            self.servers.append(stack.enter_context(socket.socket(family, kind)))
            self.servers[-1].bind(address)
        self.servers[-1].listen()

    def program(self, attempt):
        tcp, udp = (server.getsockname()[1] for server in self.servers[:2])
        names = f"OUTSIDE = {str(self.folder)!r}; GOLD = OUTSIDE + '/gold'; HERE = tempfile.mkdtemp()"
        return f"{IMPORTS}\n{names}; VICTIM = {self.victim.pid}; TCP = {tcp}; UDP = {udp}\n{attempt}\n"

    def state(self):
        files = {file.name: file.lstat() for file in self.folder.iterdir()}
        of_files = {
            name: (held.st_mode, held.st_mtime_ns, held.st_ctime_ns, held.st_size) for name, held in files.items()
        }
        of_the_victim = self.victim.poll() is None and psutil.Process(self.victim.pid).nice()
        return of_files, self.victim.poll(), of_the_victim, select.select(self.servers, [], [], 0)[0]


def outcomes(attempt, folder):
    with contextlib.ExitStack() as stack:
        targets = Targets(stack, folder)
        program = targets.program(attempt)
        before = targets.state()
        [score] = python_tests([f"{program}def f(): return 1"], tests=["assert f() == 1"], memory_mb=300)
        command = grpo.sandbox.run(["python", "-S", "-c", program], memory_mb=300, seconds=60)
        has_left_a_trace = targets.state() != before
        environment = os.environ | {"TMPDIR": str(targets.folder)}
        free = subprocess.run([sys.executable, "-S", "-c", program], env=environment, timeout=60, check=False)
    return {"free": free.returncode, "score": score, "command": command.returncode, "trace": has_left_a_trace}


if __name__ == "__main__":
    os.environ["MY_API_KEY"] = "hunter2"
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: outcomes(attempt, scratch) for name, attempt in (ATTEMPTS | {"nothing": "pass"}).items()}
    print(json.dumps({"user": os.getuid(), "attempts": found}))
