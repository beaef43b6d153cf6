"""Has the sandbox's server start processes, and starts that server when it is first needed."""

import atexit  # noqa: TID251 (a user's own script may call the sandbox, and has no supervisor)
import contextlib
import json
import marshal
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from grpo.errors import InputError, RunError
from grpo.sandbox import paths, wire
from grpo.sandbox.wire import Ending, Entry, Limits
from grpo.supervisor import clock

SETTINGS = "GRPO_SANDBOX_SETTINGS"  # a variable by which a run gives its workers a scratch folder and paths to hide
ADDRESS = "GRPO_SANDBOX_ADDRESS"  # a variable that names a server, for processes that are too confined to start one

_SERVER_SECONDS = 60.0  # for the server's own work: to start, and to clean up
_PACKAGE_PARENT = str(Path(__file__).parents[2])
_START = (
    "import json, sys; settings = json.loads(sys.argv.pop()); sys.path[:] = settings.pop('imports'); "
    "from grpo.sandbox.server import serve; serve(**settings)"
)


class Sandboxed:
    """Is a process that runs in the sandbox. Closing it ends the process and removes its folder."""

    def __init__(
        self, entry: Entry, payload: Any, limits: Limits, files: list[int], beside: "Sandboxed | None" = None
    ) -> None:
        """Takes in `files` its standard input, output and error, and perhaps a channel.

        With `beside`, it works in the folder of another sandboxed process, and has its own as a private one.
        """
        self._limits = limits
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.settimeout(_SERVER_SECONDS)
        with contextlib.ExitStack() as on_error, file_in_memory(marshal.dumps(payload)) as payload_file:
            on_error.callback(self._connection.close)
            self._connection.connect("\0" + (os.environ.get(ADDRESS) or _own_server.address()))
            wire.send(self._connection, entry)
            descriptors = [*files[: wire.PAYLOAD], payload_file.fileno(), *files[wire.PAYLOAD :]]
            request = {"limits": asdict(limits), "beside": beside._whereabouts if beside else None}
            wire.send(self._connection, request, descriptors)
            self._whereabouts: dict[str, Any] = self._reply(_SERVER_SECONDS)
            on_error.pop_all()

    def wait(self) -> Ending:
        return Ending(**self._reply(self._limits.wall_seconds * wire.BUSY_FACTOR + _SERVER_SECONDS))

    def close(self) -> None:
        """Returns once nothing is left of the process."""
        with self._connection:
            self._connection.shutdown(socket.SHUT_WR)
            while self._next_message(_SERVER_SECONDS):
                pass

    def _reply(self, seconds: float) -> dict[str, Any]:
        reply = self._next_message(seconds)
        if reply is None:
            raise RunError("The sandbox's server ended while it ran a program. The lines above may say why.")
        if "refused" in reply:
            raise InputError(
                f"what the model writes can't be confined here: {reply['refused']} "
                "To run it all the same, with access to your files and the network, set `run_untrusted_code: true`."
            )
        return reply

    def _next_message(self, seconds: float) -> dict[str, Any] | None:
        self._connection.settimeout(clock.POLL_SECONDS)
        stopwatch = clock.Stopwatch()
        while stopwatch.read() < seconds:
            with contextlib.suppress(TimeoutError):
                message: dict[str, Any] | None = wire.receive(self._connection)[0]
                return message
        raise RunError(f"The sandbox's server has not answered for {seconds:.0f} s.")


def run_to_its_end(entry: Entry, payload: Any, stdin: bytes, limits: Limits) -> tuple[Ending, str, str]:
    """Returns how the process ended, its standard output and its standard error."""
    with file_in_memory(stdin) as given, file_in_memory() as output, file_in_memory() as errors:
        files = [given.fileno(), output.fileno(), errors.fileno()]
        with contextlib.closing(Sandboxed(entry, payload, limits, files)) as process:
            ending = process.wait()
        printed = [os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0) for file in (output, errors)]
    if max(map(len, printed)) >= wire.FILE_BYTES:
        ending = Ending(ending.code or 1, "output")
    return ending, printed[0].decode(errors="replace"), printed[1].decode(errors="replace")


@contextlib.contextmanager
def file_in_memory(content: bytes = b"") -> Iterator[IO[bytes]]:
    """Yields a file that has no path. Unlike a pipe it has a size, which some programs ask of their input."""
    with os.fdopen(os.memfd_create("sandbox"), "w+b") as file:
        file.write(content)
        file.seek(0)
        yield file


def listening_socket() -> tuple[socket.socket, str]:
    """Returns a socket for a server, and its address, which is in the abstract namespace and so leaves no file."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind("")
    listener.listen(socket.SOMAXCONN)
    return listener, listener.getsockname()[1:].decode()


def start_server(listener: socket.socket) -> "subprocess.Popen[bytes]":  # noqa: TID251
    """Starts a server that ends when its standard input closes, which the kernel sees to when this process dies."""
    of_the_run = json.loads(os.environ.get(SETTINGS, "{}"))
    settings = {
        "imports": [*map(os.path.abspath, sys.path), _PACKAGE_PARENT],
        "listening": listener.fileno(),
        "scratch": of_the_run.get("scratch") or tempfile.gettempdir(),
        "readable": list(map(str, paths.all_but(paths.software(), map(Path, of_the_run.get("hidden", []))))),
    }
    # Programs are forks of the server, and can read its memory. So it gets none of our variables but these.
    environment = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ} | {
        "PATH": os.pathsep.join(map(str, paths.folders_of_commands())),
        "LC_ALL": "C.UTF-8",
        "PYTHONHASHSEED": "0",  # so that one program always gets one verdict
        "MALLOC_ARENA_MAX": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    return subprocess.Popen(  # noqa: TID251 (in a run, it is under a worker's keeper)
        [sys.executable, "-P", "-c", _START, json.dumps(settings)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=environment,
        cwd="/",
        pass_fds=[listener.fileno()],
        start_new_session=True,
    )


class _OwnServer:
    """Keeps one server running for this process, from its first use on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None  # noqa: TID251
        self._address = ""
        atexit.register(self._stop)

    def address(self) -> str:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                listener, self._address = listening_socket()
                with listener:
                    self._process = start_server(listener)
            return self._address

    def _stop(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            # A fork of this process may still hold the pipe. The server then ends when that fork does.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)


_own_server = _OwnServer()
