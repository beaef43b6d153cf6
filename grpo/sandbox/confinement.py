"""Confines a worker that runs agents, environments or tools: the user's code, driven by the model's words."""

import json
import os
import select
import socket
import sys
import traceback
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self

from seccompy.notify import Listener

from grpo.errors import InputError
from grpo.sandbox import client, filters, kernel, wire
from grpo.sandbox.paths import Access
from grpo.sandbox.warden import Warden, readable_when_a_child_ends
from grpo.supervisor.keeper import adopt_orphans, reap

_DENIED = (
    *("PermissionError", "Permission denied", "Operation not permitted", "EACCES"),
    *("unable to open database file", "attempt to write a readonly database"),  # as SQLite puts it
    "out of pty devices",
)
_TO_OPEN_A_PATH = (
    "The sandbox lets this code write only to its own folder (`workdir`, or TMPDIR), and hides the data, the "
    "run folder and credentials. To open a path, list it in `sandbox.read` or `sandbox.write`."
)


@dataclass(frozen=True)
class Confinement:
    """Says what the users' code may reach, beside its own folder."""

    access: Access
    withheld: list[str]  # the names of the variables that it does not get

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, file: Path) -> Self:
        saved = json.loads(file.read_text())
        return cls(Access(**saved["access"]), saved["withheld"])

    def with_folder(self, folder: Path) -> Access:
        return replace(self.access, write=[*self.access.write, str(folder.resolve())])


_in_force: Confinement | None = None  # in this process


def confine(confinement: Confinement, folder: Path, channel: socket.socket) -> None:
    """Returns in a confined fork, which may write to the folder. This process stays behind as its warden.

    Call it before any thread starts. The warden closes the worker's `channel`, so that the run sees the fork's end.
    """
    global _in_force
    if obstacle := kernel.obstacle():
        raise InputError(
            f"it can't be confined here: {obstacle} To run it all the same, with access to your files and secrets, "
            "set `sandbox.enabled: false`."
        )
    access = confinement.with_folder(folder)
    # A confined process can't be a warden. So when it calls `grpo.sandbox.run`, this one starts the server for it.
    for_a_server, address = client.listening_socket()
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    adopt_orphans()
    pid = os.fork()
    if pid:
        channel.close()
        theirs.close()
        _stand_guard(pid, ours, access, for_a_server)
    ours.close()
    for_a_server.close()
    os.environ[client.ADDRESS] = address
    calls = filters.for_users_code()
    kernel.drop_privileges()
    kernel.restrict_files(access)
    with theirs, kernel.restrict_calls(calls) as listener:
        wire.send(theirs, True, [listener.fileno()])
    _in_force = confinement
    if any(map(_is_denied, [Path.home() / ".gitconfig", Path.home() / ".config/git/config"])):
        os.environ.setdefault("GIT_CONFIG_GLOBAL", os.devnull)  # git stops at a config that it can see but not read


def narrow_to(folder: Path) -> None:
    """Leaves a fork of a confined worker only this part of the worker's folder."""
    if _in_force:
        kernel.restrict_files(_in_force.with_folder(folder))


def with_advice(failure: str) -> str:
    """Adds to a failure's text the setting that opens what the sandbox may have denied."""
    if not _in_force:
        return failure
    advice = _advice_on(failure, _in_force.withheld)
    return f"{failure.rstrip()}\n{advice}" if advice else failure


def _advice_on(failure: str, withheld: list[str]) -> str | None:
    for name in withheld:
        if name in failure:
            return f"The sandbox withholds {name}, as it may be a secret. To pass it on, list it in `sandbox.env`."
    if "SemLock" in failure:
        return "`multiprocessing` needs /dev/shm, which the sandbox hides. List it in `sandbox.write`."
    if any(words in failure for words in _DENIED):
        return _TO_OPEN_A_PATH
    if "No module named" in failure:  # Python takes a folder that it may not read for an empty one
        for folder in filter(_is_denied, map(Path, sys.path)):
            return f"The sandbox hides {folder}, which is on Python's path. To open it, list it in `sandbox.read`."
    if "MCP server" in failure:  # whose own words are only in the log
        return "If that command works by itself, the sandbox may deny it something: see `sandbox.read`, `write`, `env`."
    return None


def _is_denied(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _stand_guard(worker: int, connection: socket.socket, access: Access, for_a_server: socket.socket) -> NoReturn:
    """Answers the worker's calls until it ends, and then exits as it did."""
    code = 1
    try:
        _, listeners = wire.receive(connection)
        if listeners:  # or else the worker has failed, and says why
            warden = Warden(Listener(listeners[0]), worker, list(map(Path, access.write)))
            code = _answer_calls(warden, worker, for_a_server)
        else:
            os.waitpid(worker, 0)
    except BaseException:  # noqa: BLE001 (only the log is left to tell, and this must not return)
        traceback.print_exc()
    finally:
        os._exit(128 - code if code < 0 else code)  # as a shell reports a signal


def _answer_calls(warden: Warden, worker: int, for_a_server: socket.socket) -> int:
    """Returns the worker's exit code."""
    wake_up = readable_when_a_child_ends()
    server = None
    while True:
        ended = reap()
        if worker in ended:
            return ended[worker]
        if server and server.pid in ended:
            server = None
        watched: list[Any] = [wake_up, warden, *([] if server else [for_a_server])]
        ready, _, _ = select.select(watched, [], [])
        if wake_up in ready:
            os.read(wake_up, 4096)
        if warden in ready:
            warden.answer()
        if for_a_server in ready:
            server = client.start_server(for_a_server)
            warden.outsiders = {server.pid}
