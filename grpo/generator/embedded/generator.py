"""Serves requests from one batch, which a thread advances a token at a time."""

import asyncio
import contextlib
import logging
import math
import random
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

import psutil
import torch
from transformers import PreTrainedModel

from grpo.generator.embedded.linear import copy_weights, prepack
from grpo.generator.embedded.padded import PaddedBatch
from grpo.generator.embedded.rolling import RollingBatch
from grpo.generator.embedded.sampling import Completion
from grpo.generator.protocol import REQUESTS_OPEN, Reply, Request
from grpo.model.attention import head_shape
from grpo.model.packs import use_packed_attention
from grpo.model.source import Source
from grpo.placement import Seat
from grpo.supervisor import Changed, Gate, Supervisor, Thread

log = logging.getLogger(__name__)

_MAX_COMPLETIONS = 256
_MAX_WIDTH = 16  # a larger group takes several slots, as a slot's scores grow with the square of its width
_PREFILL_TOKENS = 4096
_CPU_CACHE_SHARE = 0.15  # of the machine's memory


class Batch(Protocol):
    @property
    def busy(self) -> bool: ...

    @property
    def room(self) -> int:
        """How many more groups may join now."""

    def advance(self, joining: list[list[Completion]]) -> None:
        """Gives the joining groups their first token, or if there are none, every completion its next."""


@dataclass(frozen=True)
class Capacity:
    prompt_tokens: int
    new_tokens: int
    group_size: int
    groups: int  # the most that can be in flight

    @property
    def width(self) -> int:
        return min(self.group_size, _MAX_WIDTH)


@dataclass(eq=False)
class _Job:
    completions: list[Completion]
    done: asyncio.Future[None]
    version: int = -1


class EmbeddedGenerator:
    def __init__(
        self, supervisor: Supervisor, thread: Thread, turn: Gate, width: int, model: PreTrainedModel, batch: Batch
    ) -> None:
        self._supervisor, self._thread, self._turn = supervisor, thread, turn
        self._width, self._model, self._batch = width, model, batch
        self._version = -1  # only the thread touches it
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._changed = Changed()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        supervisor: Supervisor,
        thread: Thread,
        turn: Gate,
        source: Source,
        dtype: torch.dtype,
        seat: Seat,
        capacity: Capacity,
    ) -> AsyncIterator["EmbeddedGenerator"]:
        """It samples on `thread`, and only while `turn` is open."""
        prepared = await thread.call(_prepare, source, dtype, seat, capacity)
        generator = cls(supervisor, thread, turn, capacity.width, *prepared)
        async with supervisor.service("generator", generator._serve()):
            yield generator

    async def load(self, model: PreTrainedModel, version: int) -> None:
        await self._thread.call(self._copy, model, version)

    async def generate(self, request: Request) -> Reply:
        completions = [Completion(request, random.Random(request.seed + i)) for i in range(request.samples)]
        loop, width = asyncio.get_running_loop(), self._width
        jobs = [_Job(completions[i : i + width], loop.create_future()) for i in range(0, len(completions), width)]
        self._waiting += jobs
        self._changed.notify()
        try:
            with self._supervisor.watch.waiting(REQUESTS_OPEN):
                for job in jobs:
                    await job.done
        except asyncio.CancelledError:
            for completion in completions:
                completion.abandoned = True
            raise
        return Reply([completion.episode() for completion in completions], jobs[0].version)

    async def _serve(self) -> None:
        while True:
            await self._changed.until(lambda: self._waiting or self._batch.busy)
            await self._turn.passed()
            joining = self._next_to_join()
            self._running += joining
            await self._thread.call(self._advance, joining)
            for job in [job for job in self._running if all(c.over for c in job.completions)]:
                self._running.remove(job)
                if not job.done.cancelled():
                    job.done.set_result(None)

    def _next_to_join(self) -> list[_Job]:
        joining: list[_Job] = []
        tokens = 0
        while self._waiting and len(joining) < self._batch.room and tokens < _PREFILL_TOKENS:
            joining.append(job := self._waiting.popleft())
            tokens += len(job.completions[0].request.prompt_ids)
        return joining

    @torch.inference_mode()
    def _advance(self, joining: list[_Job]) -> None:
        for job in joining:
            job.version = self._version
        self._batch.advance([job.completions for job in joining])

    def _copy(self, model: PreTrainedModel, version: int) -> None:
        copy_weights(model, self._model)
        self._version = version


def _prepare(source: Source, dtype: torch.dtype, seat: Seat, capacity: Capacity) -> tuple[PreTrainedModel, Batch]:
    model = source.load(dtype).to(seat.device).requires_grad_(False)
    context = capacity.prompt_tokens + capacity.new_tokens
    if reason := use_packed_attention(model, context):
        log.info("The generator samples in padded batches, which is slower: %s.", reason)
        return model, PaddedBatch(model, _slots(model, seat, capacity, capacity.width * context))
    length = capacity.prompt_tokens + capacity.width * capacity.new_tokens
    batch = RollingBatch(model, _slots(model, seat, capacity, length), capacity.width, length)
    prepack(model)
    return model, batch


def _slots(model: PreTrainedModel, seat: Seat, capacity: Capacity, tokens_in_slot: int) -> int:
    config = model.config.get_text_config()
    _, key_heads, size = head_shape(config)
    slot_bytes = 2 * config.num_hidden_layers * key_heads * size * model.dtype.itemsize * tokens_in_slot
    if seat.gpus:
        budget = _gpu_budget(seat) - model.get_memory_footprint()
    else:
        budget = _CPU_CACHE_SHARE * psutil.virtual_memory().total
    needed = capacity.groups * math.ceil(capacity.group_size / capacity.width)
    return max(min(int(budget // slot_bytes), _MAX_COMPLETIONS // capacity.width, needed), 1)


def _gpu_budget(seat: Seat) -> float:
    """For the weights and the cache; the rest of its share is for activations."""
    return float(0.8 * seat.memory * torch.cuda.get_device_properties(seat.device).total_memory)


def gpu_memory(seat: Seat, weights: int, episode_cache: int, episodes: int) -> float:
    """The most bytes that it holds with so many episodes in flight."""
    return max(min(_gpu_budget(seat), weights + episode_cache * min(episodes, _MAX_COMPLETIONS)), weights)
