"""Real processes that start in a moment: they are forked from one that has imported torch and transformers."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys

import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "grpo.commands.check",
        "grpo.orchestrator.lifecycle",
        "grpo.learner.distributed.sharding",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
        __name__,
    ]
)


def _become(arguments, folder, output, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class Forked:
    """Takes Python's own arguments, and behaves like `subprocess.Popen`."""

    def __init__(self, arguments, folder, output, env=None):
        self.args = list(map(str, arguments))
        output.write_text("")
        self._process = CONTEXT.Process(target=_become, args=(self.args, folder, output, os.environ | (env or {})))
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
