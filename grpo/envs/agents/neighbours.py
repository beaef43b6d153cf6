"""Keeps the episodes of a shared process from disturbing each other.

Some things that an agent may do concern its whole process. Each is stopped before it does harm, and the episode
is then played again in a process of its own, where it is harmless:

- A blocking call holds up the event loop, and with it every other episode.
- The working directory, a variable, a global or a library's default client is then the others' too.
- A program could read the others' folders, and would not be killed with its episode.

This is for honest code, and no barrier: that is the sandbox's job.
"""

import contextlib
import functools
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

from grpo.envs.agents.orders import PlayAlone

_STARTS_A_PROGRAM = {"subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.exec"}
_AUDITED = {"os.chdir", "os.putenv", "socket.connect", *_STARTS_A_PROGRAM}
_KEY_IN_A_HEADER = re.compile(rb"\r\n(?:authorization: bearer|x-api-key:) (\S+)\r\n", re.IGNORECASE)
_HEADER_BYTES = 4096
_SHORT_SLEEP = 0.005  # seconds, as in a library's wait for a lock


class _Evicted(BaseException):
    """Ends an episode that needs a process of its own. It is no Exception, which the agent might catch."""


@dataclass
class Neighbour:
    """Is one episode among those of a process."""

    key: str
    stop: Callable[[PlayAlone], None] | None  # safe in any thread; None once the episode has ended
    eviction: PlayAlone | None = None

    def move_in(self) -> None:
        """Makes this the episode of the current context, and so of the tasks and threads that inherit that."""
        _current.set(self)
        _by_key[self.key.encode()] = self

    def move_out(self) -> None:
        self.stop = None

    def evict(self, habit: str) -> None:
        if self.stop and not self.eviction:
            self.eviction = PlayAlone(habit, is_a_habit=True)
            self.stop(self.eviction)


_current: ContextVar[Neighbour | None] = ContextVar("episode", default=None)
_by_key: dict[bytes, Neighbour] = {}  # all that this process has had
_variables: dict[bytes, bytes] = {}  # that episodes have set


@contextlib.contextmanager
def for_the_whole_process() -> Iterator[None]:
    """Lets an agent of grpo's own start something that the process's other episodes use too, such as a server."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def keep_apart() -> None:
    """Starts to watch this process. Python has audit events for all but sleeping and sending."""
    sys.addaudithook(_audit)
    for name in ("send", "sendall"):
        setattr(socket.socket, name, _checking_keys(getattr(socket.socket, name)))
    sleep = time.sleep
    checked_sleep = functools.partial(_sleep, sleep)
    for module in list(sys.modules.values()):  # `time`, and those with `from time import sleep`
        names = getattr(module, "__dict__", {})
        if names.get("sleep") is sleep:
            names["sleep"] = checked_sleep


class GlobalsWatch:
    """Notices an agent that begins each episode by putting its state into a global of its module."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names
        self._before: dict[str, Any] = {}
        self._bound_once: set[str] = set()  # which may be no more than a cache that was filled

    def before_a_start(self) -> None:
        self._before = dict(self._names)

    def after_a_start(self) -> None:
        """Call it when the episode first waits. Evicts every episode, as the others have lost their state."""
        rebound = {name for name, value in self._names.copy().items() if value is not self._before.get(name)}
        of_an_episode = {name for name in rebound if type(self._names[name]) not in (int, float)}  # no counters
        if again := of_an_episode & self._bound_once:
            for neighbour in _by_key.values():
                neighbour.evict(f"keeps an episode's state in the global `{min(again)}`")
        self._bound_once |= of_an_episode


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    neighbour = _current.get() if event in _AUDITED else None
    if not neighbour:
        return
    if event == "os.chdir":
        _evict(neighbour, "changes the working directory")
    elif event == "os.putenv":
        name, value = arguments
        is_its_key = value == neighbour.key.encode()  # which is checked where it is sent
        if not is_its_key and _variables.setdefault(name, value) != value:
            _evict(neighbour, f"gives the variable {name.decode(errors='replace')} a value for each episode")
    elif event == "socket.connect":
        connection = arguments[0]
        if connection.getblocking() and connection.type != socket.SOCK_DGRAM and _holds_up_the_loop():
            _evict(neighbour, "calls a blocking client or `grpo.sandbox.run` without `asyncio.to_thread`")
    elif not _is_importing():
        _evict(neighbour, "starts a program")


def _sleep(sleep: Callable[[float], None], seconds: float) -> None:
    neighbour = _current.get()
    if neighbour and seconds > _SHORT_SLEEP and _holds_up_the_loop():
        _evict(neighbour, "calls `time.sleep`, where `await asyncio.sleep` would do")
    sleep(seconds)


def _checking_keys(send: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses a request under another episode's key, whose answer would be trained on with that episode's reward."""

    def checked(connection: socket.socket, data: Any, *flags: int) -> Any:
        neighbour = _current.get()
        header = _KEY_IN_A_HEADER.search(data, 0, _HEADER_BYTES) if neighbour else None
        owner = _by_key.get(header[1]) if header else None
        if neighbour and owner and owner is not neighbour:
            habit = "keeps its client or its key in a global"
            owner.evict(habit)
            _evict(neighbour, habit)
        return send(connection, data, *flags)

    return checked


def _evict(neighbour: Neighbour, habit: str) -> NoReturn:
    neighbour.evict(habit)
    raise _Evicted(habit)


def _holds_up_the_loop() -> bool:
    return threading.current_thread() is threading.main_thread() and not _is_importing()


def _is_importing() -> bool:
    """Says whether a module is being imported. What it does then, it does only once in the process."""
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(sys._getframe()))
