"""Serves requests from one batch, which its own thread advances a token at a time."""

import asyncio
import contextlib
import logging
import random
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

import psutil
import torch
from transformers import PreTrainedModel

from grpo.generator.embedded.batches import Batch, PaddedBatch, RollingBatch
from grpo.generator.embedded.sampling import Completion
from grpo.generator.protocol import REQUESTS_OPEN, Reply, Request
from grpo.model.attention import use_packed_attention
from grpo.model.source import Source
from grpo.placement import Seat
from grpo.supervisor import Changed, Supervisor, Thread

log = logging.getLogger(__name__)

_MAX_ROWS = 256
_PREFILL_TOKENS = 4096
_CPU_CACHE_SHARE = 0.15  # of the machine's memory


@dataclass(frozen=True)
class Capacity:
    context: int  # tokens in the longest prompt and completion
    group_size: int
    groups: int  # the most that can be in flight


@dataclass(eq=False)
class _Job:
    completions: list[Completion]
    reply: asyncio.Future[Reply]
    version: int = -1


class EmbeddedGenerator:
    def __init__(self, supervisor: Supervisor, thread: Thread, model: PreTrainedModel, batch: Batch) -> None:
        self._supervisor, self._thread, self._model, self._batch = supervisor, thread, model, batch
        self._version = -1  # only the thread touches it
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._changed = Changed()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, supervisor: Supervisor, source: Source, dtype: torch.dtype, seat: Seat, capacity: Capacity
    ) -> AsyncIterator["EmbeddedGenerator"]:
        async with Thread("generator") as thread:
            generator = cls(supervisor, thread, *await thread.call(_prepare, source, dtype, seat, capacity))
            async with supervisor.service("generator", generator._serve()):
                yield generator

    async def load(self, model: PreTrainedModel, version: int) -> None:
        await self._thread.call(self._copy, model, version)

    async def generate(self, request: Request) -> Reply:
        completions = [Completion(request, random.Random(request.seed + i)) for i in range(request.samples)]
        self._waiting.append(job := _Job(completions, asyncio.get_running_loop().create_future()))
        self._changed.notify()
        try:
            with self._supervisor.watch.waiting(REQUESTS_OPEN):
                return await job.reply
        except asyncio.CancelledError:
            for completion in completions:
                completion.abandoned = True
            raise

    async def _serve(self) -> None:
        while True:
            await self._changed.until(lambda: self._waiting or self._batch.rows)
            joining = self._next_to_join()
            self._running += joining
            await self._thread.call(self._advance, joining)
            for job in [job for job in self._running if all(c.over for c in job.completions)]:
                self._running.remove(job)
                if not job.reply.cancelled():
                    job.reply.set_result(Reply([c.episode() for c in job.completions], job.version))

    def _next_to_join(self) -> list[_Job]:
        joining: list[_Job] = []
        room, tokens = self._batch.room, 0
        while self._waiting and len(self._waiting[0].completions) <= room and tokens < _PREFILL_TOKENS:
            joining.append(job := self._waiting.popleft())
            room -= len(job.completions)
            tokens += len(job.completions[0].request.prompt_ids)
        if not joining and not self._batch.rows:
            raise ValueError(f"a request for {len(self._waiting[0].completions)} samples exceeds the batch")
        return joining

    @torch.inference_mode()
    def _advance(self, joining: list[_Job]) -> None:
        for job in joining:
            job.version = self._version
        self._batch.advance([job.completions for job in joining])

    @torch.no_grad()
    def _copy(self, model: PreTrainedModel, version: int) -> None:
        for ours, theirs in zip(self._model.parameters(), model.parameters(), strict=True):
            ours.copy_(theirs)
        self._version = version


def _prepare(source: Source, dtype: torch.dtype, seat: Seat, capacity: Capacity) -> tuple[PreTrainedModel, Batch]:
    model = source.load(dtype).to(seat.device).requires_grad_(False)  # type: ignore[arg-type]
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or config.hidden_size // heads
    )
    row_bytes = 2 * config.num_hidden_layers * width * capacity.context * dtype.itemsize
    if seat.gpus:
        total = torch.cuda.get_device_properties(seat.device).total_memory
        budget = 0.8 * seat.memory * total - model.get_memory_footprint()
    else:
        budget = _CPU_CACHE_SHARE * psutil.virtual_memory().total
    rows = min(int(budget // row_bytes), _MAX_ROWS, capacity.groups * capacity.group_size)
    rows = max(rows, capacity.group_size)
    if reason := use_packed_attention(model, capacity.context):
        log.info("The generator samples in padded batches, which is slower: %s.", reason)
        return model, PaddedBatch(model, rows)
    return model, RollingBatch(model, rows, capacity.context)
