"""Real processes that start in a moment: they are forked from one that has imported torch and transformers."""

import contextlib
import importlib
import multiprocessing.connection
import os
import runpy
import signal
import socket
import subprocess
import sys

import torch

_PRELOADED = "tests.support.preloaded"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([_PRELOADED])


def _become(arguments, folder, output, environment, stdout):
    importlib.import_module(_PRELOADED)  # the fork server would keep quiet about an ImportError
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with output.open("a") as file:
        os.dup2((stdout or file).fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115 (the old one knows another kind of file)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class Forked:
    """Takes Python's own arguments, and behaves like `subprocess.Popen`."""

    def __init__(self, arguments, folder, output, env=None, stdout=None):
        self.args = list(map(str, arguments))
        output.write_text("")
        # A connection takes any file descriptor along to the new process.
        with multiprocessing.connection.Connection(os.dup(stdout)) if stdout else contextlib.nullcontext() as screen:
            environment = os.environ | (env or {})
            self._process = CONTEXT.Process(target=_become, args=(self.args, folder, output, environment, screen))
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextlib.contextmanager
def rank_environments(size, per_node=None):
    """What torchrun gives each rank, with its store here, on loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(per_node or size), "GLOO_SOCKET_IFNAME": "lo"}
    yield [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank % (per_node or size))} for rank in range(size)]
