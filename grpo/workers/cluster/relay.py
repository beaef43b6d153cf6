"""Is the Ray actor on a node. It starts the host, and relays its bytes without reading them.

Ray gets this file by value, and it needs only the standard library. So a node that lacks grpo can say so.
"""

import contextlib
import select
import socket
import subprocess
import sys
import tempfile
from typing import Any

_POLL_SECONDS = 1.0
_CHUNK_BYTES = 1_000_000


class Relay:
    """Has one call of `read` and one of `write` open at a time, each on a thread, which keeps the bytes in order."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as this process)
        command = [sys.executable, "-P", "-m", "grpo.workers.cluster.host"]
        # It needs no keeper: it ends when the socket closes, and its own keepers clean up however it ends.
        with theirs:
            streams: dict[str, Any] = {"stdin": theirs, "stdout": self._output, "stderr": self._output}
            self._host = subprocess.Popen(command, **streams)  # noqa: TID251

    def write(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the host has ended, which `read` reports
            self._socket.sendall(data)

    def read(self) -> bytes | str:
        """Returns what the host has sent, which may be nothing. Once that has ended, returns a text that says how."""
        readable, _, _ = select.select([self._socket], [], [], _POLL_SECONDS)
        if not readable:
            return b""
        with contextlib.suppress(ConnectionError):
            if data := self._socket.recv(_CHUNK_BYTES):
                return data
        code = self._host.wait()  # bounded by the run, which gives up on a silent node
        self._output.seek(0)
        last_lines = self._output.read().decode(errors="replace").splitlines()[-3:]
        return "\n  ".join([f"grpo's process there, in {sys.executable}, ended with code {code}", *last_lines])
