"""Gathers the learner's weights into buckets on a thread of its own, one bucket ahead of whoever sends them."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from grpo.generator.vllm.plugin.grpo_wire import Bucket, Checksum, NamedTensors, ahead
from grpo.supervisor import Thread

_BUCKET_BYTES = 256 << 20  # a larger tensor goes alone
_ALIGNMENT = 256


class Gatherer:
    """Reads tensors and packs them. On a GPU it waits once for each bucket, and never for a single tensor."""

    def __init__(self, thread: Thread, device: torch.device) -> None:
        self.device = device  # the learner's
        self._thread = thread
        self._stream: torch.cuda.Stream | None = None

    def buckets(
        self, tensors: NamedTensors, checksum: Checksum, destination: torch.device
    ) -> contextlib.AbstractContextManager[Iterator[Bucket]]:
        """Gives copies of the tensors on that device, and adds them to the checksum. Use it on another thread."""
        return contextlib.closing(ahead(self._gather(tensors, checksum, destination), self._thread.submit))

    def _gather(self, tensors: NamedTensors, checksum: Checksum, destination: torch.device) -> Iterator[Bucket]:
        self._use_own_stream()
        for bucketful in _bucketfuls(tensors):
            yield self._pack(bucketful, checksum, destination)

    def _use_own_stream(self) -> None:
        """Moves this thread to a CUDA stream of its own, so that its work overlaps the next backward pass."""
        if self.device.type != "cuda":
            return
        torch.cuda.set_device(self.device)
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.default_stream())  # for the update
        torch.cuda.set_stream(self._stream)

    def _pack(self, tensors: list[tuple[str, Tensor]], checksum: Checksum, destination: torch.device) -> Bucket:
        table = []
        size = 0
        for name, tensor in tensors:
            table.append((name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape), size))
            padding = -tensor.nbytes % _ALIGNMENT
            size += tensor.nbytes + padding
        # Each copy to the host waits for the GPU, so several tensors are packed there, and leave it together.
        leave_together = len(tensors) > 1 and destination.type == "cpu"
        device = tensors[0][1].device if leave_together else destination
        packed = Bucket(table, torch.empty(size, dtype=torch.uint8, device=device))
        for (name, place), (_, tensor) in zip(packed.tensors(), tensors, strict=True):
            place.copy_(tensor, non_blocking=place.is_cuda)
            checksum.add(name, place)  # of the copy: an update may change the original meanwhile
        if self._stream:
            self._stream.synchronize()  # after which any thread and stream may use the bucket
        return Bucket(table, packed.data.to(destination))


def _bucketfuls(tensors: NamedTensors) -> Iterator[list[tuple[str, Tensor]]]:
    """Yields the tensors in lists of a bounded size. A list is emptied when the next one is asked for."""
    bucketful: list[tuple[str, Tensor]] = []
    size = 0
    for name, tensor in tensors:
        if bucketful and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucketful
            bucketful.clear()  # frees its tensors, though the caller still holds the list
            size = 0
        bucketful.append((name, tensor))
        size += tensor.nbytes
    if bucketful:
        yield bucketful
