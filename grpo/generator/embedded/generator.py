"""Serves requests from one batch, which a thread advances a token at a time."""

import asyncio
import contextlib
import heapq
import itertools
import logging
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from grpo.errors import InputError
from grpo.generator.embedded.budget import Capacity, kept_tokens, slot_count
from grpo.generator.embedded.continuous import PREFILL_TOKENS, ContinuousBatch
from grpo.generator.embedded.kv_cache import KVCache
from grpo.generator.embedded.linear import copy_weights, prepack
from grpo.generator.embedded.padded import PaddedBatch, recurrent_state_bytes
from grpo.generator.embedded.sampling import Sequence
from grpo.generator.embedded.states import HybridCache, state_bytes
from grpo.generator.grammars import Grammars
from grpo.generator.protocol import REQUESTS_OPEN, Request
from grpo.model.expert_choices import RoutingShape
from grpo.model.fused import fuse_layers
from grpo.model.hardware import expect_changing_shapes
from grpo.model.head import has_float32_head, use_float32_head
from grpo.model.packs import use_packed_attention
from grpo.model.placement import Devices
from grpo.model.routing import open_routers
from grpo.model.shape import cached_per_token, is_hybrid
from grpo.model.source import Source
from grpo.model.tower import Tower
from grpo.model.weights import WeightStream
from grpo.supervisor import Condition, Gate, Supervisor, Thread
from grpo.types import Completion, Tokenizer

log = logging.getLogger(__name__)

Batch = ContinuousBatch | PaddedBatch


@dataclass(eq=False)
class _Job:
    """Holds those sequences of a request that share a slot of the batch."""

    sequences: list[Sequence]
    first_index: int  # of its first sequence, among the request's
    done: asyncio.Future[None]
    rank: tuple[float, int]  # the lowest joins first
    version: int = -1  # of the weights when it joined the batch
    refusal: InputError | None = None  # of its grammar
    streamed: dict[int, int] = field(default_factory=dict)  # by index, the tokens that `on_tokens` has had

    @property
    def request(self) -> Request:
        return self.sequences[0].request

    @property
    def over(self) -> bool:
        return bool(self.refusal) or all(sequence.over for sequence in self.sequences)

    @property
    def has_begun(self) -> bool:
        return bool(self.sequences[0].token_ids)

    def __lt__(self, other: "_Job") -> bool:
        return self.rank < other.rank

    def stream(self) -> None:
        """Gives the request's listener the tokens that it has not had."""
        on_tokens = self.request.on_tokens
        if not on_tokens:
            return
        for index, sequence in enumerate(self.sequences, self.first_index):
            new_tokens = sequence.token_ids[self.streamed.get(index, 0) :]
            if new_tokens and not sequence.abandoned:
                self.streamed[index] = len(sequence.token_ids)
                on_tokens(index, new_tokens)


class EmbeddedGenerator:
    """Samples with transformers, in the learner's process, from a copy of the policy."""

    is_vllm = False

    def __init__(
        self,
        supervisor: Supervisor,
        thread: Thread,
        may_run: Gate,
        width: int,
        tokenizer: Tokenizer,
        model: PreTrainedModel,
        batch: Batch,
    ) -> None:
        decoder: Any = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._decode = partial(decoder.decode, skip_special_tokens=False)
        self._grammars = Grammars(tokenizer, model.config.get_text_config().vocab_size)
        self._supervisor = supervisor
        self._thread = thread
        self._may_run = may_run
        self._width = width
        self._model = model
        self._batch = batch
        self._version = -1  # only the thread touches it
        self._waiting: list[_Job] = []  # a heap
        self._arrivals = itertools.count()
        self._running: list[_Job] = []
        self._changed = Condition()
        may_run.when_shut(self._changed.notify)

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        supervisor: Supervisor,
        thread: Thread,
        may_run: Gate,
        source: Source,
        dtype: torch.dtype,
        devices: Devices,
        capacity: Capacity,
    ) -> AsyncIterator["EmbeddedGenerator"]:
        """Loads the model. The generator samples on `thread`, and only while `may_run` is open."""
        model, batch = await thread.call(_prepare, source, dtype, devices, capacity)
        generator = cls(supervisor, thread, may_run, capacity.width, source.tokenizer, model, batch)
        async with supervisor.service("generator", generator._serve()):
            yield generator

    async def sync_weights(self, weights: WeightStream, policy_version: int) -> None:
        await self._thread.call(self._copy, weights, policy_version)

    async def generate(self, request: Request) -> list[Completion]:
        sequences = [Sequence(request, random.Random(request.seed + i), self._decode) for i in range(request.samples)]
        loop = asyncio.get_running_loop()
        # The oldest episodes go first. If all took turns, each history might have left the cache by its next call.
        began = request.session.began if request.session else time.monotonic()
        jobs = []
        for first in range(0, len(sequences), self._width):
            rank = (began, next(self._arrivals))
            jobs.append(_Job(sequences[first : first + self._width], first, loop.create_future(), rank))
            heapq.heappush(self._waiting, jobs[-1])
        self._changed.notify()
        try:
            with self._supervisor.watch.waiting(REQUESTS_OPEN):
                for job in jobs:
                    await job.done
        except asyncio.CancelledError:
            for sequence in sequences:
                sequence.abandoned = True
            raise
        if refusal := jobs[0].refusal:
            raise refusal
        return [sequence.completion(job.version) for job in jobs for sequence in job.sequences]

    async def _serve(self) -> None:
        may_run = self._may_run
        while True:
            await may_run.wait_open()
            while may_run.is_open:
                if self._waiting or self._batch.busy:
                    await self._step()
                else:
                    await self._changed.until(lambda: self._waiting or not may_run.is_open)
            if isinstance(self._batch, ContinuousBatch):  # it is the learner's turn on a CPU, which can use the memory
                await self._thread.call(self._batch.cache.release)

    async def _step(self) -> None:
        joining = self._next_to_join()
        await self._thread.call(self._advance, joining)
        self._supervisor.watch.working()
        for job in joining:
            if job.has_begun or job.over:
                self._running.append(job)
            else:
                heapq.heappush(self._waiting, job)
        for job in self._running:
            job.stream()
        finished = [job for job in self._running if job.over]
        for job in finished:
            self._running.remove(job)
            if not job.done.cancelled():
                job.done.set_result(None)

    def _next_to_join(self) -> list[_Job]:
        joining: list[_Job] = []
        tokens = 0
        room = self._batch.room if self._waiting else 0
        while self._waiting and len(joining) < room and tokens < PREFILL_TOKENS:
            job = heapq.heappop(self._waiting)
            joining.append(job)
            if isinstance(self._batch, PaddedBatch):  # a continuous one counts for itself, without the known tokens
                tokens += len(job.request.prompt_ids)
        return joining

    @torch.inference_mode()
    def _advance(self, joining: list[_Job]) -> None:
        for job in joining:
            job.version = self._version
            self._give_matchers(job)
        accepted = [job.sequences for job in joining if not job.over]
        if accepted or self._batch.busy:
            self._batch.advance(accepted)

    def _give_matchers(self, job: _Job) -> None:
        if job.request.grammar is None or job.sequences[0].matcher:
            return
        try:
            prepared = self._grammars.prepare(job.request)
        except InputError as error:  # it is this request's alone, and `generate` raises it
            job.refusal = error
            return
        for sequence in job.sequences:
            sequence.request = prepared
            sequence.matcher = self._grammars.start(prepared)

    def _copy(self, weights: WeightStream, version: int) -> None:
        device = self._model.device
        if device.type == "cuda":  # the learner's update may still be running
            torch.cuda.current_stream(device).wait_stream(torch.cuda.default_stream(device))
        copy_weights(weights, self._model)
        if isinstance(self._batch, ContinuousBatch):
            self._batch.cache.forget()
        if device.type == "cuda":  # the next update may change the weights once this returns
            torch.cuda.current_stream(device).synchronize()
        self._version = version


def _prepare(source: Source, dtype: torch.dtype, devices: Devices, capacity: Capacity) -> tuple[PreTrainedModel, Batch]:
    expect_changing_shapes(torch.device(devices.device))
    if devices.gpus:  # this thread's own stream, or each token would wait behind the learner's backward pass
        torch.cuda.set_stream(torch.cuda.Stream(devices.device, priority=-1))
    model = source.load(dtype).to(devices.device).requires_grad_(False)
    fuse_layers(model)
    if has_float32_head(source.head_dtype, bool(devices.gpus)):
        use_float32_head(model)
    context = capacity.prompt_tokens + capacity.new_tokens
    token_bytes = model.dtype.itemsize * cached_per_token(model.config)
    routing = RoutingShape.of(model.config) if capacity.records_experts else None
    if routing and open_routers(model, routing):  # the learner warns, with this reason
        routing = None
    if reason := use_packed_attention(model, context):
        log.info("The generator samples in padded batches, which is slower: %s.", reason)
        row_bytes = recurrent_state_bytes(model) + token_bytes * context
        slots = slot_count(devices, model.get_memory_footprint(), capacity, capacity.width * row_bytes)
        return model, PaddedBatch(model, Tower(source, model), slots, routing)
    cache = _new_cache(model, devices, capacity, token_bytes)
    batch = ContinuousBatch(model, Tower(source, model), cache, capacity.reuses_prefixes, routing)
    prepack(model)
    return model, batch


def _new_cache(model: PreTrainedModel, devices: Devices, capacity: Capacity, token_bytes: int) -> KVCache:
    weights = model.get_memory_footprint()
    length = capacity.prompt_tokens + capacity.width * capacity.new_tokens
    slot_bytes = token_bytes * length
    if is_hybrid(model.config):
        # Each sequence has a state, and a free slot may keep one.
        slots = slot_count(devices, weights, capacity, slot_bytes + (capacity.width + 1) * state_bytes(model))
        return HybridCache(slots, capacity.width, length, model.device)
    slots = slot_count(devices, weights, capacity, slot_bytes)
    kept = kept_tokens(devices, weights, capacity, slots * slot_bytes, token_bytes)
    return KVCache(slots, length, kept, model.device)
