"""Lets rank 0 call a function on all of the learner's ranks, which torchrun has started.

A command is only a function's name, in the rendezvous store, so the other ranks await it outside any collective and
may wait for days. Each channel has a thread on every rank and a process group of its own, so a checkpoint can be
written while the next step computes. A channel runs one command at a time, so all ranks keep one order of collectives.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

import torch
import torch.distributed as dist

from grpo.learner.distributed.interface import interface_towards_the_others

T = TypeVar("T")
Channel = Literal["learner", "disk"]
Guard = Callable[[], contextlib.AbstractContextManager[None]]

_UNTIL_TOLD = timedelta(days=3650)  # the ranks' heartbeats bound this wait (see orchestrator/distributed.py)
# They and the stall watch also bound a collective, whose own time-out would count a suspension of the job.
COLLECTIVE_TIMEOUT = timedelta(days=20)


class Ranks:
    """Says which of the learner's ranks this process is, and carries commands and small values between them."""

    def __init__(
        self, rank: int = 0, size: int = 1, on_this_node: int = 1, guard: Guard = contextlib.nullcontext
    ) -> None:
        self.rank = rank
        self.size = size
        self.on_this_node = on_this_node
        self.groups: dict[Channel, Any] = {"learner": None, "disk": None}  # gloo's, for small things on the host
        # Around each command on rank 0: it turns a broken collective into the error of the rank that broke it.
        self._guard = guard
        self.busy_channels: set[Channel] = set()  # whose command has not come back
        self._stores: dict[Channel, Any] = {}
        self._locks = {channel: threading.Lock() for channel in self.groups}
        self._commands: dict[str, Callable[..., Any]] = {}

    @classmethod
    def join(cls, seconds: float, guard: Guard = contextlib.nullcontext) -> tuple[Self, Any]:
        """Joins the other ranks, by torchrun's variables. Also returns a connection to their store."""
        timeout = timedelta(seconds=seconds)
        torchruns_store, rank, size = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined]
        # torchrun keeps its store when it restarts the ranks, so each start has a prefix of its own.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        shared: Any = dist.PrefixStore(f"grpo-{restarts}", torchruns_store)  # type: ignore[attr-defined]
        on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        master = os.environ["MASTER_ADDR"] if on_this_node < size else "127.0.0.1"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_towards_the_others(shared, rank, size, master))
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=shared, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
        ranks = cls(rank, size, on_this_node, guard)
        for channel in ranks.groups:
            ranks.groups[channel] = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
            store = shared.clone()  # a connection serves one call at a time
            store.set_timeout(_UNTIL_TOLD)
            ranks._stores[channel] = store
        return ranks, shared.clone()

    def can_shard_by_node(self) -> bool:
        """Says whether there are several nodes, which all have the same several ranks. All ranks must call it."""
        are_alike = set(self.gather(self.on_this_node)) == {self.on_this_node}
        return are_alike and 1 < self.on_this_node < self.size

    def register(self, *functions: Callable[..., Any]) -> None:
        """Lets rank 0 call these on this rank."""
        self._commands |= {function.__name__: function for function in functions}

    def each(self, method: Callable[..., T], arguments: Sequence[tuple[Any, ...]], channel: Channel = "learner") -> T:
        """Has each rank call its function of that name, with its own arguments. Returns rank 0's result."""
        if self.size == 1:
            return method(*arguments[0])
        with self._locks[channel], self._guard():
            self.busy_channels.add(channel)
            for rank in range(1, self.size):
                self._stores[channel].queue_push(f"{channel}/{rank}", method.__name__)
            result = method(*self._scatter(list(arguments), channel))
            self.busy_channels.remove(channel)
            return result

    def all(self, method: Callable[..., T], *arguments: Any, channel: Channel = "learner") -> T:
        """Has each rank call its function of that name, with the same arguments. Returns rank 0's result."""
        return self.each(method, [arguments] * self.size, channel)

    def run_next_command(self, channel: Channel) -> None:
        """Waits for rank 0's next command on this channel, and runs it."""
        name = self._stores[channel].queue_pop(f"{channel}/{self.rank}").decode()
        if torch.cuda.is_available():  # not earlier: it is rank 0 that explains a lack of GPUs
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        command = self._commands[name]
        command(*self._scatter(None, channel))

    def gather(self, value: T, channel: Channel = "learner") -> list[T]:
        """Returns every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.groups[channel])
        return values

    def _scatter(self, arguments: list[Any] | None, channel: Channel) -> tuple[Any, ...]:
        own: list[Any] = [None]
        dist.scatter_object_list(own, arguments, src=0, group=self.groups[channel])
        return tuple(own[0])
