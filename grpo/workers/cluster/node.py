"""Stands for one node of the cluster, and for the workers' processes on it, as the run sees them."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.supervisor import Condition, Thread, clock
from grpo.supervisor.keeper import append_to_log
from grpo.supervisor.masking import masked
from grpo.workers.cluster import messages
from grpo.workers.cluster.messages import Close, Data, Ended, FilesWanted, Logged, NodeInfo, Ping, Plan, Signal, Start
from grpo.workers.cluster.shipment import Packed
from grpo.workers.job import Job
from grpo.workers.wire import framed, load_a_reply, receive

log = logging.getLogger(__name__)

_TAIL_BYTES = 64_000
_SIGNS_OF_A_LACK = ("ModuleNotFoundError", "FileNotFoundError", "os.environ", "there is no program")
_CURE_FOR_A_LACK = (
    "A node needs its own install of your packages and programs. It is sent no data file, secret or large file, and "
    "only the variables in `workers.env`."
)


class Node:
    """Talks to the host on one node. Once it is lost it stays lost, and a node that comes back is a new one."""

    def __init__(self, info: NodeInfo, write: Callable[[bytes], None], disk: Thread) -> None:
        self.info = info
        self.usual_workers = info.cpus
        self.is_prepared = False
        self.is_lost = False
        self.is_unfit = False  # it lacks something, so it is no use to try it again
        self.cause = ""  # of its loss
        self._write = write
        self._disk = disk
        self._received = asyncio.StreamReader()
        self._ending: Ended | None = None
        self._silent_seconds = 0.0
        self._processes: dict[int, _RemoteProcess] = {}  # by stream
        self._streams = itertools.count()
        self._pings_sent = 0
        self._pings_answered = 0
        self._changed = Condition()

    # What the driver delivers:

    def take(self, data: bytes) -> None:
        self._silent_seconds = 0.0
        if not self._ending:
            self._received.feed_data(data)

    def take_end(self, ending: Ended) -> None:
        self._ending = self._ending or ending
        self._received.feed_eof()

    # What the cluster calls:

    async def prepare(self, plan: Plan, packed: Packed) -> None:
        """Returns when the node is prepared or lost. Raises InputError if it lacks something."""
        try:
            async with clock.timeout(messages.START_SECONDS):
                answer = await self._greet(plan, packed)
        except TimeoutError:
            self.lose(f"it did not start within {messages.START_SECONDS:.0f} s")
            return
        if isinstance(answer, messages.Prepared):
            self.is_prepared = True
            self._log_arrival(packed if answer.has_a_copy else None)
        elif isinstance(answer, str):
            raise InputError(answer)
        else:
            self.lose(self._how_it_ended())

    async def listen(self) -> None:
        """Takes in what the host sends, until the node is lost."""
        while message := await receive(self._received, load_a_reply):
            match message:
                case Data(stream, data) if stream in self._processes:
                    self._processes[stream].replies.feed_data(data)
                case Logged(stream, data) if stream in self._processes:
                    await self._processes[stream].take_output(data, self._disk)
                case Ended(stream, how) if stream in self._processes:
                    self._processes.pop(stream).take_end(how)
                case Ping(number):
                    self._pings_answered = number
                    self._changed.notify()
        self.lose(self._how_it_ended())

    def check_on(self, seconds_passed: float, longest_silence: float) -> None:
        """Pings the node, or gives up on it. Time counts only between pings, and so not while the run is suspended."""
        if self._silent_seconds >= longest_silence:
            self.lose(f"it was silent for {longest_silence:g} s (workers.node_timeout)")
        else:
            self._silent_seconds += seconds_passed
            self._ping()

    def lose(self, cause: str) -> None:
        if self.is_lost:
            return
        self.is_lost = True
        self.cause = cause
        self.take_end(Ended(0, cause))
        while self._processes:
            self._processes.popitem()[1].take_end("was lost with its node")
        self._changed.notify()

    def send(self, message: Any) -> None:
        self.write(framed(message))

    def write(self, data: bytes) -> None:
        if not self.is_lost:
            self._write(data)

    # What pools and their workers call:

    @contextlib.asynccontextmanager
    async def start(self, jobs: list[Job], log_file: Path) -> AsyncIterator["_RemoteProcess"]:
        """Leaving the block does not wait for the process. The node ends it, or else ends with it."""
        stream = next(self._streams)
        process = _RemoteProcess(self, stream, log_file)
        self._processes[stream] = process
        self.send(Start(stream, [job.key for job in jobs], log_file.stem))
        try:
            await self._disk.call(_append, log_file, f"[On the node {self.info.name}.]\n".encode())
            yield process
        finally:
            process.release()

    def about(self, failure: str) -> str:
        cure = f" {_CURE_FOR_A_LACK}" if any(sign in failure for sign in _SIGNS_OF_A_LACK) else ""
        *earlier, last = failure.rstrip().split("\n")  # the last line must stay the one that says what went wrong
        return "\n".join([*earlier, f"{last} (On the node {self.info.name}.{cure})"])

    def leave_out(self, error: InputError) -> None:
        if not self.is_lost:
            self.is_unfit = True
            self.lose(str(error))

    async def catch_up(self) -> None:
        number = self._ping()
        await self._changed.until(lambda: self._pings_answered >= number or self.is_lost)

    def _ping(self) -> int:
        self._pings_sent += 1
        self.send(Ping(self._pings_sent))
        return self._pings_sent

    async def _greet(self, plan: Plan, packed: Packed) -> messages.Prepared | str | None:
        """Returns the host's answer to the plan, or what the node lacks, or None if it is out of reach."""
        answer = await receive(self._received, load_a_reply)
        if answer and answer != messages.build():
            return "its grpo is not the same code as this machine's. Install the same version, or commit, on both."
        if answer:
            self.send(plan)
            answer = await receive(self._received, load_a_reply)
        if isinstance(answer, FilesWanted):
            self.send(packed.contents)
            answer = await receive(self._received, load_a_reply)
        if self._ending and not answer and not self._ending.is_out_of_reach:
            return f"{self._ending.how}\nIf it lacks grpo or a package, install grpo[ray] in that Python."
        prepared: messages.Prepared | str | None = answer
        return prepared

    def _how_it_ended(self) -> str:
        assert self._ending
        return self._ending.how

    def _log_arrival(self, copied: Packed | None) -> None:
        files = "It has your files."
        if copied:
            megabytes = sum(map(len, copied.contents.values())) / 1e6
            files = f"It got a copy of {len(copied.contents):,} of your files ({megabytes:.1f} MB)."
        if copied and copied.left_out:
            examples = ", ".join(map(str, copied.left_out[:3]))
            files += f" {len(copied.left_out):,} are too large or hold a secret, such as {examples}."
        log.info("The node %s has joined, with %d CPUs. %s", self.info.name, self.info.cpus, files)


class _RemoteProcess:
    """Is a worker's process on a node."""

    def __init__(self, node: Node, stream: int, log_file: Path) -> None:
        self.replies = asyncio.StreamReader()
        self._node = node
        self._stream = stream
        self._log_file = log_file
        self._tail = b""
        self._how = ""
        self._ended = asyncio.Event()

    async def take_output(self, data: bytes, disk: Thread) -> None:
        data = os.fsencode(masked(os.fsdecode(data)))  # the node knows only the secrets that it has been sent
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        await disk.call(_append, self._log_file, data)

    def take_end(self, how: str) -> None:
        self._how = how
        self._ended.set()
        self.replies.feed_eof()

    def write(self, data: bytes) -> None:
        self._node.send(Data(self._stream, data))

    def signal(self, pid: int, number: int) -> None:
        self._node.send(Signal(self._stream, pid, int(number)))

    def release(self) -> None:
        self._node.send(Close(self._stream))

    async def wait(self) -> None:
        await self._ended.wait()

    async def catch_up(self) -> None:
        await self._node.catch_up()

    def how_it_ended(self) -> str:
        return self._how

    def log_lines(self) -> list[str]:
        return self._tail.decode(errors="replace").splitlines()


def _append(log_file: Path, data: bytes) -> None:
    with log_file.open("a+b") as file:
        append_to_log(file.fileno(), data)
