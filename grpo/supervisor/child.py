"""Starts child processes and clean-up jobs under a keeper (see keeper.py), so that nothing outlives the run."""

import asyncio
import contextlib
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from grpo.errors import how_it_ended
from grpo.supervisor import clock, keeper, masking

log = logging.getLogger(__name__)

_BARE_PYTHON = [sys.executable, "-I", "-S"]
_CLOSE_SECONDS = 5.5  # a little more than the keeper gives itself
_TAIL_BYTES = 64_000
_SEGMENT = re.compile(rb"/dev/shm/psm_\w+$", re.MULTILINE)  # as multiprocessing.shared_memory names them
_PACKAGE_PARENT = str(Path(__file__).parents[2])  # a checkout that is not installed is not on a child's sys.path


class Child:
    """Runs a process in a session of its own. When it ends or is closed, all its descendants end too."""

    def __init__(
        self,
        keeper_arguments: Sequence[str],
        log_file: Path,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        script: str = keeper.__file__,
    ) -> None:
        self.log_file = log_file
        self.exit_code: int | None = None
        self._command = [*_BARE_PYTHON, script, *keeper_arguments]
        self._env = env
        self._pass_fds = pass_fds
        self._exited = asyncio.Event()

    @classmethod
    def running(cls, command: Sequence[str], log_file: Path, env: Mapping[str, str]) -> Self:
        return cls(["run", *command], log_file, env)

    @classmethod
    @contextlib.asynccontextmanager
    async def calling(
        cls, function: Callable[..., None] | str, log_file: Path, env: Mapping[str, str], *arguments: str
    ) -> AsyncIterator[tuple[Self, socket.socket]]:
        """Calls `function(channel, *arguments)` in a new Python, and yields the child and our end of that socket.

        A function that this process must not import is given as `package.module:name`.
        """
        use = function if isinstance(function, str) else f"{function.__module__}:{function.__name__}"
        module, _, name = use.partition(":")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            script = (
                f"import socket, sys; sys.path.append({_PACKAGE_PARENT!r}); "
                f"from {module} import {name} as main; "
                f"main(socket.socket(fileno={theirs.fileno()}), *sys.argv[1:])"
            )
            # -P: a math.py or a wandb/ in the working directory must not shadow the real module.
            command = [sys.executable, "-P", "-u", "-c", script, *arguments]
            child = cls(["run", f"--fd={theirs.fileno()}", *command], log_file, env, [theirs.fileno()])
            async with child:
                theirs.close()  # so that our end sees the child's exit
                yield child, ours

    @classmethod
    def removing(cls, folder: Path, log_file: Path) -> Self:
        """Returns a child that removes the folder when it is closed, or when this process dies."""
        return cls(["remove", str(folder)], log_file)

    @classmethod
    def posting(cls, url: str, token: str, log_file: Path) -> Self:
        """Returns a child that sends an empty POST when it is closed, or when this process dies."""
        return cls(["post", url], log_file, os.environ | {"GRPO_TOKEN": token})

    async def __aenter__(self) -> Self:
        self._keeper_socket, theirs = socket.socketpair()
        with contextlib.ExitStack() as on_error, theirs:
            on_error.callback(self._keeper_socket.close)
            environment = {**(self._env or os.environ), keeper.MASKS: json.dumps(masking.replacements())}
            with self.log_file.open("a+b") as output:
                self._log_start = output.tell()
                self._keeper = subprocess.Popen(  # noqa: ASYNC220 (it returns once the keeper has started)
                    self._command,
                    stdin=theirs.fileno(),
                    stdout=output,
                    stderr=output,
                    env=environment,
                    pass_fds=self._pass_fds,
                    start_new_session=True,
                )
            on_error.pop_all()
        asyncio.get_running_loop().add_reader(self._keeper_socket, self._keeper_exited)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.release()
        try:
            async with clock.timeout(_CLOSE_SECONDS):
                await self._exited.wait()
        except TimeoutError:
            log.warning("The process that writes %s did not end when told to; killing it.", self.log_file)
            self._keeper.kill()
            keeper.kill_session(self._keeper.pid)  # at once, since even a killed keeper may be stuck on the disk
            self._keeper_exited()
        finally:
            asyncio.get_running_loop().remove_reader(self._keeper_socket)
            self._keeper_socket.close()

    def tell(self, line: str) -> None:
        """Writes to the script's standard input, from any thread. A keeper would take that as its signal to end."""
        with contextlib.suppress(OSError):  # it has ended, or has not read the earlier lines
            self._keeper_socket.send(line.encode(), socket.MSG_DONTWAIT)

    def release(self) -> None:
        """Tells the keeper to clean up, without waiting for it."""
        with contextlib.suppress(OSError):  # it has ended already
            self._keeper_socket.shutdown(socket.SHUT_WR)

    async def wait(self) -> None:
        await self._exited.wait()

    def unlink_shared_memory(self) -> None:
        """Removes the names of the multiprocessing segments that its processes have mapped. They go on using them.

        The kernel then frees the memory when the last of them ends, even if every process of the job is killed at
        once. No process can attach to a segment afterwards, so call this only when all of them have started.
        """
        import psutil  # here, as every worker imports this package

        if self.exit_code is not None:
            return
        for process in psutil.Process(self._keeper.pid).children(recursive=True):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # gone, or not ours
                for name in _SEGMENT.findall(Path(f"/proc/{process.pid}/maps").read_bytes()):
                    Path(os.fsdecode(name)).unlink(missing_ok=True)

    def how_it_ended(self) -> str:
        code = self.exit_code or 0
        signal_number = code - 128  # the keeper reports a signal as a shell does
        return how_it_ended(-signal_number if signal_number in set(signal.Signals) else code)

    def log_lines(self) -> list[str]:
        """Returns the last lines that this process wrote to the log file, without those of earlier processes."""
        with self.log_file.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            start = self._log_start if self._log_start <= size else 0  # the keeper may have cut the file
            file.seek(max(start, size - _TAIL_BYTES))
            return file.read().decode(errors="replace").splitlines()

    def _keeper_exited(self) -> None:
        asyncio.get_running_loop().remove_reader(self._keeper_socket)
        self.exit_code = self._keeper.wait(_CLOSE_SECONDS)  # brief, as it has closed its files already
        if self.exit_code < 0:  # the keeper itself was killed, and cleaned up nothing
            keeper.kill_session(self._keeper.pid)
        self._exited.set()
