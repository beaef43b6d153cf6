"""Holds what the learner and vLLM's workers share: the checksum, LoRA's merge, and the two ends of a broadcast.

A bucket goes as three broadcasts: two sizes, a JSON table of its tensors, and their bytes. An empty one ends the
weights. Nothing is pickled. The group has a store of its own, and no tie to torch.distributed's default group.
"""

import contextlib
import hashlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

dist: Any = torch.distributed  # its classes are not exported to type checkers

NamedTensors = Iterable[tuple[str, torch.Tensor]]

OTHER_ENGINE = "in its data-parallel engine"  # begins the message of a load that failed there

ADAPTER_FILE = "adapter.lora"  # in safetensors' format, with `NAME:down`, `NAME:up` and `NAME:scale` for a weight

_BUCKET_BYTES = 256 << 20  # a larger tensor goes alone
_ALIGNMENT = 256
_PATIENCE = timedelta(seconds=120)  # for a rendezvous, or for one bucket
_NCCL_ERRORS = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Checksum:
    """Sums up named tensors, in any order. Adding 64-bit words runs at memory speed, which a hash would not."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._sums: list[str] = []

    def add(self, name: str, tensor: torch.Tensor) -> None:
        data = tensor.reshape(-1).view(torch.uint8)
        if len(data) % 8 or data.storage_offset() % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        self.names.append(name)
        total = data.view(torch.int64).sum().item()
        self._sums.append(f"{name} {tuple(tensor.shape)} {total}")

    def passing(self, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the tensors, and adds each one as it passes."""
        for name, tensor in tensors:
            self.add(name, tensor)
            yield name, tensor

    def __str__(self) -> str:
        return hashlib.sha256("\n".join(sorted(self._sums)).encode()).hexdigest()[:32]


def merging(tensors: NamedTensors, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """Adds a LoRA adapter, whose tensors come first, to the weights. It rounds just as the learner's own merge does."""
    adapters: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors:
        name, _, part = key.partition(":")
        if part:
            adapters.setdefault(name, {})[part] = tensor
        elif parts := adapters.pop(name, None):
            operands = (operand.to(device) for operand in (tensor, parts["up"], parts["down"]))
            yield name, torch.addmm(*operands, alpha=parts["scale"].item())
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

    def send(self, tensors: NamedTensors) -> str:
        """Broadcasts the tensors, a bucket at a time, and returns their checksum."""
        checksum = Checksum()
        for bucket in buckets(tensors):
            self._send_bucket(bucket, checksum)
        self._broadcast(torch.tensor([0, 0], device=self.device))
        return str(checksum)

    def receive(self) -> Iterator[tuple[str, torch.Tensor]]:
        while True:
            table_bytes, data_bytes = self._next(2, torch.int64).tolist()
            if not table_bytes and not data_bytes:
                return
            table = json.loads(bytes(self._next(table_bytes, torch.uint8).tolist()))
            # Each bucket gets a new buffer, since vLLM keeps a layer's tensors until it has them all.
            yield from _views(table, self._next(data_bytes, torch.uint8))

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

    def _form_group(self) -> None:
        rendezvous = self.rendezvous
        if rendezvous.rank:
            socket.create_connection((rendezvous.host, rendezvous.port), 10).close()  # the store would retry for long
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

    def _send_bucket(self, bucket: list[tuple[str, torch.Tensor]], checksum: Checksum) -> None:
        """Copies the tensors into one buffer, and broadcasts it. The buffer is freed before the next bucket is read."""
        table = []  # each tensor's name, type, shape and first byte
        size = 0
        for name, tensor in bucket:
            table.append((name, str(tensor.dtype).removeprefix("torch."), tensor.shape, size))
            padding = -tensor.nbytes % _ALIGNMENT
            size += tensor.nbytes + padding
        data = torch.empty(size, dtype=torch.uint8, device=self.device)
        for (name, place), (_, tensor) in zip(_views(table, data), bucket, strict=True):
            place.copy_(tensor)
            checksum.add(name, place)
        text = json.dumps(table).encode()
        self._broadcast(torch.tensor([len(text), size], device=self.device))
        self._broadcast(torch.frombuffer(bytearray(text), dtype=torch.uint8).to(self.device))
        self._broadcast(data)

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
        last_store_check = start
        while not self.abandoned.is_set():
            if done():
                return
            now = time.monotonic()
            if now - last_poll > 10:  # the job was suspended, and that time does not count
                start += now - last_poll
            last_poll = now
            if now - start > _PATIENCE.total_seconds():
                raise TimeoutError(f"a member was silent for {_PATIENCE.total_seconds():.0f} s")
            # NCCL may never notice a member's death, but a store that has gone raises.
            if now - last_store_check > 0.2:
                last_store_check = now
                self._store.check(["present"])
            time.sleep(min(0.0002 + (now - start) / 20, 0.01))
        raise ConnectionAbortedError("it was called off")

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


def buckets(tensors: NamedTensors) -> Iterator[list[tuple[str, torch.Tensor]]]:
    """Yields the tensors in lists of a bounded size. A list is emptied when the next one is asked for."""
    bucket: list[tuple[str, torch.Tensor]] = []
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket.clear()  # frees its tensors, though the caller still holds the list
            size = 0
        bucket.append((name, tensor))
        size += tensor.nbytes
    if bucket:
        yield bucket


def _views(table: list[Any], data: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor of a bucket's table as a view into the bucket's bytes."""
    for name, dtype, shape, start in table:
        values = data[start:].view(getattr(torch, dtype))
        yield name, values[: torch.Size(shape).numel()].view(shape)
