"""Is the executor's back end on Ray: it takes each node that has CPUs as it comes, and lets go of those that go."""

import asyncio
import contextlib
import importlib.util
import itertools
import logging
import os
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path

from grpo.config import RewardConfig
from grpo.errors import InputError, RunError
from grpo.storage.paths import RunPaths
from grpo.supervisor import Child, Condition, Supervisor, Thread, clock
from grpo.workers.cluster import messages
from grpo.workers.cluster.messages import Close, Connected, Data, Ended, NodeInfo, Open, Plan, Quit
from grpo.workers.cluster.node import Node
from grpo.workers.cluster.shipment import Packed
from grpo.workers.job import Job
from grpo.workers.wire import load_a_reply, receive, send
from grpo.workers.workplace import Bounds

log = logging.getLogger(__name__)

_DRIVER = "grpo.workers.cluster.driver:drive"  # by name, since importing it would import Ray
_OF_THE_DRIVER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working directory, data and all
}
_TICK_SECONDS = 1.0
_DRIVER_SECONDS = 120.0  # the longest that the driver may be silent. It lists the nodes each second.
_QUIT_SECONDS = 3.0  # for the nodes to clean up. One that takes longer does so by itself.


class Cluster:
    """Holds the nodes that run the workers. They are available once those that were there at the start are prepared."""

    def __init__(self, jobs: list[Job], bounds: Bounds, supervisor: Supervisor, paths: RunPaths) -> None:
        """Reads the users' project, so it blocks."""
        if not importlib.util.find_spec("ray"):
            raise InputError("workers.ray: Ray is not installed. Install grpo's `ray` extra, here and on each node.")
        self.own_address = ""
        self.changed = Condition()
        self._jobs = jobs
        self._bounds = bounds
        self._config = bounds.workers
        self._supervisor = supervisor
        self._log_file = paths.log_of("ray")
        self._variables = _variables_to_send(jobs, bounds)
        self._packed = Packed(jobs, [*bounds.private, paths.root])
        messages.build()  # here, where it may block
        self._disk = Thread("nodes' logs")
        self._streams = itertools.count()
        self._nodes: dict[int, Node] = {}  # by stream
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by Ray's id of the node, while it is not to be tried again
        self._has_a_listing = False
        self._has_started = False
        self._is_closing = False
        self._last_loss = "The cluster has no node with CPUs."

    @property
    def available(self) -> Sequence[Node]:
        return [node for node in self._nodes.values() if self._has_started and node.is_prepared and not node.is_lost]

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Connects in the background. What goes wrong there fails the run."""
        assert self._config.ray
        variables = {"RAY_AUTH_MODE": "token", **os.environ, **_OF_THE_DRIVER}
        async with self._disk, Child.calling(_DRIVER, self._log_file, variables, self._config.ray) as (driver, channel):
            reader, writer = await asyncio.open_connection(sock=channel)
            try:
                async with self._supervisor.service("ray", self._listen(driver, reader, writer), self._keep_watch()):
                    try:
                        yield
                    finally:
                        await self._dismiss_the_nodes()
            finally:
                await self._supervisor.cancel(*self._tasks.values())
                writer.transport.abort()

    async def _listen(self, driver: Child, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            match await _next_from(driver, reader):
                case str(refusal):
                    raise InputError(f"workers.ray: {refusal}")
                case Connected() as connected:
                    self._take_connection(connected)
                case list(listed):
                    self._has_a_listing = True
                    for info in listed:
                        if info.id not in self._tasks and not self._is_closing:
                            self._add(info, writer)
                case Data(stream, data) if stream in self._nodes:
                    self._nodes[stream].take(data)
                case Ended(stream) as ended if stream in self._nodes:
                    self._nodes[stream].take_end(ended)

    def _take_connection(self, connected: Connected) -> None:
        self.own_address = connected.own_address
        if not connected.has_authentication:
            log.warning(
                "This Ray cluster has no token, so whoever reaches it can run code on it, and so can an agent from "
                "inside the sandbox. Start it with RAY_AUTH_MODE=token, as launch/ray.sh does."
            )

    def _add(self, info: NodeInfo, writer: asyncio.StreamWriter) -> None:
        stream = next(self._streams)

        def write(data: bytes) -> None:
            if not writer.is_closing():  # or else the driver has died, which ends the run
                send(writer, Data(stream, data))

        self._nodes[stream] = Node(info, write, self._disk)
        send(writer, Open(stream, info.id))
        self._tasks[info.id] = self._supervisor.spawn("ray", self._attend_to(stream, writer))

    async def _attend_to(self, stream: int, writer: asyncio.StreamWriter) -> None:
        """Follows a node from its arrival to its loss."""
        node = self._nodes[stream]
        await self._prepare(node)
        self._note_a_change()
        await node.listen()
        del self._nodes[stream]
        send(writer, Close(stream))
        self._note_a_change()
        if self._is_closing or self._supervisor.ending:
            return
        what = "is left out" if node.is_unfit else "is lost"
        self._last_loss = f"The node {node.info.name} {what}: {node.cause.rstrip('.')}."
        log.warning("%s Its work goes to other nodes, of which there are %d.", self._last_loss, len(self.available))
        if not node.is_unfit:
            await asyncio.sleep(self._config.node_timeout)  # if Ray still lists it then, it is tried again
            del self._tasks[node.info.id]

    async def _prepare(self, node: Node) -> None:
        """A node that lacks something ends a run that is starting. One that joins later is only left out."""
        bounds = replace(self._bounds, private=[*self._bounds.private, Path(node.info.ray_folder)])
        with socket.create_server((self.own_address, 0)) as listener:  # the kernel accepts the node's one connection
            port = listener.getsockname()[1]
            plan = Plan(self._jobs, bounds, self._packed.shipment, self._variables, self.own_address, port)
            try:
                await node.prepare(plan, self._packed)
            except InputError as error:
                if not self._has_started and not self._supervisor.ending:
                    raise InputError(f"workers.ray: the node {node.info.name} can't run your code: {error}") from None
                node.leave_out(error)

    def _note_a_change(self) -> None:
        there = [node for node in self._nodes.values() if not node.is_lost]
        if there and all(node.is_prepared for node in there):
            self._has_started = True
        self.changed.notify()

    async def _keep_watch(self) -> None:
        """Gives up on a node that is silent, and on the run if it stays without a node."""
        seconds_without = 0.0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for node in self._nodes.values():
                if node.is_prepared:
                    node.check_on(_TICK_SECONDS, self._config.node_timeout)
            is_starting = not self._has_a_listing or (self._nodes and not self._has_started)  # which is bounded too
            seconds_without = 0 if self.available or is_starting else seconds_without + _TICK_SECONDS
            if seconds_without == 5 * _TICK_SECONDS:
                log.info("Waiting for a node with CPUs, for up to %g s.", self._config.wait_for_a_node)
            if seconds_without >= self._config.wait_for_a_node:
                raise RunError(
                    f"No node has been there to run your code for {self._config.wait_for_a_node:g} s. "
                    f"{self._last_loss} Add a node to the Ray cluster, or raise workers.wait_for_a_node."
                )

    async def _dismiss_the_nodes(self) -> None:
        self._is_closing = True
        for node in self._nodes.values():
            node.send(Quit())
        with contextlib.suppress(TimeoutError):
            async with clock.timeout(_QUIT_SECONDS):
                await self.changed.until(lambda: not any(node.is_prepared for node in self._nodes.values()))


async def _next_from(driver: Child, reader: asyncio.StreamReader) -> object:
    cure = f"See that its head is up, and look at {driver.log_file}."
    try:
        async with clock.timeout(_DRIVER_SECONDS):
            message = await receive(reader, load_a_reply)
            if message is None:
                await driver.wait()
    except TimeoutError:
        raise RunError(f"The Ray cluster has not answered for {_DRIVER_SECONDS:.0f} s. {cure}") from None
    if message is None:
        last_lines = "".join(f"\n  {line}" for line in driver.log_lines()[-5:])
        raise RunError(f"The run has lost the Ray cluster, as its driver {driver.how_it_ended()}. {cure}{last_lines}")
    return message


def _variables_to_send(jobs: list[Job], bounds: Bounds) -> dict[str, str]:
    """Returns the variables that the settings name. The nodes get no other of this machine's."""
    for name in bounds.workers.env:
        if name not in os.environ:
            raise InputError(f"workers.env: there is no variable {name} here. Export it, or take it off the list.")
    keys = [job.config.args.get("api_key_env") for job in jobs if isinstance(job.config, RewardConfig)]
    names = [*bounds.workers.env, *bounds.settings.env, *map(str, filter(None, keys))]
    return {name: os.environ[name] for name in names if name in os.environ}
