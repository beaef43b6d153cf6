"""Is Ray's driver, in a process of its own. It lists the nodes for the run, and joins the run to a relay on each."""

import asyncio
import os
import signal
import socket
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import AuthenticationError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from grpo.errors import InputError
from grpo.sandbox.wire import SIGNALS_OF_A_JOB
from grpo.supervisor import Condition, Thread
from grpo.workers.cluster import relay
from grpo.workers.cluster.messages import Close, Connected, Data, Ended, NodeInfo, Open
from grpo.workers.wire import framed, receive, send

_CONNECT_SECONDS = 10.0
_LISTING_SECONDS = 1.0
_CHUNK_BYTES = 4_000_000


def drive(channel: socket.socket, address: str) -> None:
    """Is the driver's main function. It returns when the run closes the channel, and Ray then ends the actors."""
    try:
        _connect(address)
    except InputError as error:
        channel.sendall(framed(str(error)))
        return
    for number in SIGNALS_OF_A_JOB:  # the run decides when to end, and Ray has set handlers that don't wait for that
        signal.signal(number, lambda *_: None)
    has_authentication = os.environ["RAY_AUTH_MODE"] == "token"
    own_address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    channel.sendall(framed(Connected(own_address, has_authentication)))
    asyncio.run(_serve(channel))


def _connect(address: str) -> None:
    _check_what_ray_would_wait_for(address)
    try:
        ray.init(address, log_to_driver=False)
    except AuthenticationError as error:
        raise InputError(
            "the cluster did not accept this machine's token, or there is none. Put the cluster's token in "
            "~/.ray/auth_token or in RAY_AUTH_TOKEN. For a cluster that has no token, set RAY_AUTH_MODE=disabled."
        ) from error
    except (ConnectionError, RuntimeError) as error:  # the second is for another version of Ray or of Python
        raise InputError(f"Ray can't connect: {error.__cause__ or error}") from error


def _check_what_ray_would_wait_for(address: str) -> None:
    """Refuses at once two mistakes on which Ray itself spends minutes."""
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        head = "HOST:PORT" if address == "auto" else address
        raise InputError(
            f"this machine is in no Ray cluster. Join it with `launch/ray.sh join {head} --num-cpus=0`, "
            f"or `ray start --address={head} --num-cpus=0`."
        )
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"nothing answers at {address} ({error}). Give the address of the cluster's head.") from error


async def _serve(channel: socket.socket) -> None:
    ray.cloudpickle.register_pickle_by_value(relay)  # type: ignore[no-untyped-call]
    actor_class = ray.remote(relay.Relay)
    reader, writer = await asyncio.open_connection(sock=channel)
    links: dict[int, _Link] = {}
    async with Thread("ray") as thread, asyncio.TaskGroup() as tasks:
        running = {tasks.create_task(_list_nodes(writer, thread))}
        while message := await receive(reader):
            match message:
                case Open(stream, node_id):
                    on_the_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
                    # It reserves no CPU, so that an evaluation can use the cluster beside a run.
                    placed = actor_class.options(num_cpus=0, max_concurrency=2, scheduling_strategy=on_the_node)
                    actor = await thread.call(placed.remote)
                    links[stream] = _Link(stream, actor, writer)
                    running.add(tasks.create_task(links[stream].relay()))
                case Data(stream, data):
                    links[stream].write(data)
                case Close(stream):
                    await thread.call(ray.kill, links.pop(stream).actor)
        for task in running:
            task.cancel()


async def _list_nodes(writer: asyncio.StreamWriter, thread: Thread) -> None:
    while True:
        nodes = await thread.call(ray.nodes)
        send(writer, [_described(node) for node in nodes if node["Alive"] and node["Resources"].get("CPU", 0) >= 1])
        await writer.drain()
        await asyncio.sleep(_LISTING_SECONDS)


def _described(node: dict[str, Any]) -> NodeInfo:
    return NodeInfo(
        id=node["NodeID"],
        name=f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
        cpus=int(node["Resources"]["CPU"]),
        ray_folder=str(Path(node["RayletSocketName"]).parents[1]),
    )


class _Link:
    """Carries the bytes between the run and one node's relay. What gathers during one call goes with the next."""

    def __init__(self, stream: int, actor: Any, to_the_run: asyncio.StreamWriter) -> None:
        self.actor = actor
        self._stream = stream
        self._to_the_run = to_the_run
        self._unsent = bytearray()  # bounded by the workers' open calls, and by the size of a shipment
        self._changed = Condition()

    def write(self, data: bytes) -> None:
        self._unsent += data
        self._changed.notify()

    async def relay(self) -> None:
        """Runs until the host or the actor ends. The run bounds the waits, by closing the link to a silent node."""
        try:
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._send())
                ended = Ended(self._stream, await self._receive())
                sending.cancel()
        except* RayError as errors:
            cause = str(errors.exceptions[0]).strip().splitlines()
            ended = Ended(self._stream, f"Ray says: {cause[-1]}", is_out_of_reach=True)
        send(self._to_the_run, ended)

    async def _send(self) -> None:
        while True:
            await self._changed.until(lambda: self._unsent)
            chunk = bytes(self._unsent[:_CHUNK_BYTES])
            del self._unsent[:_CHUNK_BYTES]
            await self.actor.write.remote(chunk)

    async def _receive(self) -> str:
        """Returns how the host has ended."""
        while True:
            received: bytes | str = await self.actor.read.remote()
            if isinstance(received, str):
                return received
            if received:
                send(self._to_the_run, Data(self._stream, received))
                await self._to_the_run.drain()
