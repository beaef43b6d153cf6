"""Holds what the learner and vLLM's workers share: buckets, the checksum, LoRA's merge, and a broadcast's ends.

A bucket goes as three broadcasts: two sizes, a JSON table of its tensors, and their bytes. An empty one ends the
weights. Nothing is pickled. The group has a store of its own, and no tie to torch.distributed's default group.
"""

import concurrent.futures
import contextlib
import hashlib
import json
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch

dist: Any = torch.distributed  # its classes are not exported to type checkers

T = TypeVar("T")
NamedTensors = Iterable[tuple[str, torch.Tensor]]

OTHER_ENGINE = "in its data-parallel engine"  # begins the message of a load that failed there

ADAPTER_FILE = "adapter.lora"  # in safetensors' format, with `NAME:down`, `NAME:up` and `NAME:scale` for a weight

_PATIENCE = timedelta(seconds=120)  # for a rendezvous, or for one bucket
_NCCL_ERRORS = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Bucket(NamedTuple):
    """Holds several tensors in one buffer, so that they travel together."""

    table: list[tuple[str, str, list[int], int]]  # each tensor's name, type, shape and first byte
    data: torch.Tensor

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each tensor as a view into the buffer."""
        for name, dtype, shape, start in self.table:
            values = self.data[start:].view(getattr(torch, dtype))
            yield name, values[: torch.Size(shape).numel()].view(shape)


def ahead(items: Iterator[T], submit: Callable[..., concurrent.futures.Future[Any]]) -> Generator[T, None, None]:
    """Yields the items, while another thread makes the next one. Closing it waits until that thread is idle."""
    coming = submit(next, items, None)
    try:
        while True:
            item = coming.result()
            if item is None:
                return
            coming = submit(next, items, None)
            yield item
    finally:
        concurrent.futures.wait([coming])


def read_together(scalars: list[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, Any]]:
    """Yields each name with its tensor's value. It waits for each device once, and not once for each tensor."""
    for device in dict.fromkeys(scalar.device for _, scalar in scalars):
        names, tensors = zip(*(pair for pair in scalars if pair[1].device == device), strict=True)
        yield from zip(names, torch.stack(tensors).tolist(), strict=True)


class Checksum:
    """Sums up named tensors, in any order. Adding 64-bit words runs at memory speed, which a hash would not."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._sums: list[tuple[str, torch.Tensor]] = []  # left on their devices until the end

    def add(self, name: str, tensor: torch.Tensor) -> None:
        data = tensor.reshape(-1).view(torch.uint8)
        if len(data) % 8 or data.storage_offset() % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        self.names.append(name)
        self._sums.append((f"{name} {tuple(tensor.shape)}", data.view(torch.int64).sum()))

    def passing(self, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the tensors, and adds each one as it passes."""
        for name, tensor in tensors:
            self.add(name, tensor)
            yield name, tensor

    def __str__(self) -> str:
        lines = sorted(f"{tensor} {total}" for tensor, total in read_together(self._sums))
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def merging(tensors: NamedTensors, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """Adds a LoRA adapter, whose tensors come first, to the weights. It rounds just as the learner's own merge does."""
    adapters: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors:
        name, _, part = key.partition(":")
        if part:
            adapters.setdefault(name, {})[part] = tensor
        elif parts := adapters.pop(name, None):
            operands = (operand.to(device) for operand in (tensor, parts["up"], parts["down"]))
            add_product = torch.addmm if tensor.ndim == 2 else torch.baddbmm  # the latter for stacked experts
            yield name, add_product(*operands, alpha=parts["scale"].item())
        else:
            yield name, tensor
    if adapters:
        raise ValueError(f"the adapter is for {min(adapters)}, which is not among the weights")


def fault_in(report: dict[str, Any], checksum: str) -> str | None:
    """Says why a worker's report does not prove that it has the weights with this checksum."""
    if report.get("checksum") == checksum:
        return None
    return report.get("error") or f"it has the checksum {report.get('checksum')}, not {checksum}"


class Interrupted(Exception):
    """A member has gone, or fallen silent. The group is closed, and a new one may do better."""


@dataclass(frozen=True)
class Rendezvous:
    """Says where a broadcast group forms. The learner is rank 0."""

    host: str
    port: int
    size: int
    nccl: bool
    rank: int = 0


def gpu_of(device: torch.device) -> str | None:
    """Returns a name for the GPU that is the same in every process, whatever CUDA_VISIBLE_DEVICES says."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def address_towards(host: str) -> str:
    """Returns this machine's address on the route to the host."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # which sends nothing
        return str(probe.getsockname()[0])


class Group:
    """Sends or receives a broadcast's weights. Use it on one thread; any other may set `abandoned` to interrupt it."""

    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, store: Any = None, door: int | None = None
    ) -> None:
        self.rendezvous = rendezvous
        self.abandoned = threading.Event()
        self.device = device if rendezvous.nccl else torch.device("cpu")
        self._store = store
        self._door = door  # the descriptor on which the learner's store listens
        self._lifeline: socket.socket | None = None  # a worker's idle connection to that store
        self._backend: Any = None
        self._work: Any = None  # kept out of frames: a traceback that held it would keep the sockets open

    @classmethod
    def host(cls, address: str, size: int, nccl: bool, device: torch.device) -> "Group":
        """Opens the store at which the workers meet, and returns the learner's end of the group."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((address, 0), family=family)
        port = listener.getsockname()[1]
        door = listener.detach()
        store = dist.TCPStore(
            address, port, is_master=True, timeout=_PATIENCE, wait_for_workers=False, master_listen_fd=door
        )
        return cls(Rendezvous(address, port, size, nccl), device, store, door)

    def join(self) -> None:
        self._or_close(self._form_group)
        self._broadcast(torch.zeros(1, device=self.device))  # NCCL connects only when it is first used
        self._shut_the_door()

    def send(self, buckets: Iterable[Bucket]) -> None:
        """Broadcasts the buckets, which must be on `device` and complete, and then the end of the weights."""
        for table, data in buckets:
            text = json.dumps(table).encode()
            self._broadcast(torch.tensor([len(text), len(data)], device=self.device))
            self._broadcast(torch.frombuffer(bytearray(text), dtype=torch.uint8).to(self.device))
            self._broadcast(data)
        self._broadcast(torch.tensor([0, 0], device=self.device))

    def receive(self) -> Generator[tuple[str, torch.Tensor], None, None]:
        """Yields the tensors of one bucket while the next arrives. Close the result before closing the group.

        It takes a thread, since a loader that waits for the whole GPU also waits for a pending broadcast. If the
        learner died then, nobody would be left to abort that.
        """
        with concurrent.futures.ThreadPoolExecutor(1, "grpo receiving") as thread:
            if self.device.type == "cuda":  # on the loader's stream, a buffer is not reused while it is still read
                thread.submit(torch.cuda.set_stream, torch.cuda.current_stream(self.device)).result()
            with contextlib.closing(ahead(self._arriving(), thread.submit)) as buckets:
                for bucket in buckets:
                    yield from bucket.tensors()

    def close(self) -> None:
        if self._backend and self.rendezvous.nccl:
            self._backend.abort()
        elif self._backend:
            # gloo has no abort, and would wait out a pending broadcast. But any time-out closes all its connections.
            for peer in set(range(self.rendezvous.size)) - {self.rendezvous.rank}:
                with contextlib.suppress(RuntimeError):
                    self._backend.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))
        self._work = None
        self._backend = None
        self._store = None  # when the learner's store goes, every worker stops waiting
        if self._lifeline:
            self._lifeline.close()
            self._lifeline = None

    def _form_group(self) -> None:
        rendezvous = self.rendezvous
        if rendezvous.rank:
            # This comes first, as the store would retry for long.
            self._lifeline = socket.create_connection((rendezvous.host, rendezvous.port), 10)
            self._store = dist.TCPStore(rendezvous.host, rendezvous.port, timeout=_PATIENCE)
        # Making a backend can't be interrupted, so it waits until everyone is here.
        self._store.add("present", 1)
        self._until(lambda: self._store.add("present", 0) == rendezvous.size)
        new_backend = _nccl if rendezvous.nccl else _gloo
        self._backend = new_backend(self._store, rendezvous)

    def _shut_the_door(self) -> None:
        """Stops the store from listening, now that every member is in. It would ask a stranger for no secret."""
        if self._door is None:
            return
        # The store has no call for this, and closes the descriptor itself in the end. So that gets an idle socket.
        with socket.socket() as idle:
            os.dup2(idle.fileno(), self._door, inheritable=False)
        self._door = None

    def _arriving(self) -> Iterator[Bucket]:
        while True:
            table_bytes, data_bytes = self._next(2, torch.int64).tolist()
            if not table_bytes:
                return
            table = json.loads(bytes(self._next(table_bytes, torch.uint8).tolist()))
            # Each bucket gets a new buffer, since vLLM keeps a layer's tensors until it has them all.
            yield Bucket(table, self._next(data_bytes, torch.uint8))

    def _next(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(length, dtype=dtype, device=self.device)
        self._broadcast(tensor)
        return tensor

    def _broadcast(self, tensor: torch.Tensor) -> None:
        def broadcast() -> None:
            self._work = self._backend.broadcast(tensor, 0)
            self._until(lambda: self._work.is_completed())
            self._work.wait()  # raises its error, if it has one
            self._work = None

        if not self._backend:
            raise Interrupted("the group is closed")
        self._or_close(broadcast)

    def _until(self, done: Callable[[], bool]) -> None:
        """Polls until the work is done. It raises if the group is abandoned, or a member is gone or silent."""
        start = time.monotonic()
        last_poll = start
        while not self.abandoned.is_set():
            if done():
                return
            now = time.monotonic()
            if now - last_poll > 10:  # the job was suspended, and that time does not count
                start += now - last_poll
            last_poll = now
            if now - start > _PATIENCE.total_seconds():
                raise TimeoutError(f"a member was silent for {_PATIENCE.total_seconds():.0f} s")
            if self._has_lost_the_learner() and not done():
                raise ConnectionResetError("the learner has left the group")
            time.sleep(min(0.0002 + (now - start) / 20, 0.01))
        raise ConnectionAbortedError("it was called off")

    def _has_lost_the_learner(self) -> bool:
        """NCCL may never notice that. Asking the store would show it too, but blocks while the network is cut."""
        if not self._lifeline:
            return False
        closing = select.poll()
        closing.register(self._lifeline, select.POLLIN)
        return bool(closing.poll(0))

    def _or_close(self, work: Callable[[], None]) -> None:
        try:
            return work()
        except (RuntimeError, OSError) as error:  # torch.distributed's are all RuntimeErrors
            cause = f"{type(error).__name__}: {str(error).partition(os.linesep)[0][:300]}"
        self.close()  # out here, where the error's frames have let go of the store
        raise Interrupted(cause)


def _gloo(store: Any, rendezvous: Rendezvous) -> Any:
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = _PATIENCE
    options._devices = [gloo.create_device(hostname=address_towards(rendezvous.host))]
    return gloo(store, rendezvous.rank, rendezvous.size, options)


def _nccl(store: Any, rendezvous: Rendezvous) -> Any:
    nccl = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = 2 * _PATIENCE  # ours comes first
    # A group reads this as it is made. By default, its watchdog would end this process when a member dies.
    before = os.environ.get(_NCCL_ERRORS)
    os.environ[_NCCL_ERRORS] = "0"
    try:
        return nccl(store, rendezvous.rank, rendezvous.size, options)
    finally:
        del os.environ[_NCCL_ERRORS]
        if before is not None:
            os.environ[_NCCL_ERRORS] = before
