"""Serves requests from one batch, which a thread advances a token at a time."""

import asyncio
import contextlib
import logging
import math
import random
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel

from grpo.errors import InputError
from grpo.generator.embedded.continuous import ContinuousBatch
from grpo.generator.embedded.linear import copy_weights, prepack
from grpo.generator.embedded.padded import PaddedBatch, recurrent_state_bytes
from grpo.generator.embedded.sampling import Sequence
from grpo.generator.grammars import Grammars
from grpo.generator.protocol import REQUESTS_OPEN, Request
from grpo.model.expert_choices import RoutingShape
from grpo.model.fused import fuse_norms
from grpo.model.hardware import expect_changing_shapes
from grpo.model.head import has_float32_head, use_float32_head
from grpo.model.packs import use_packed_attention
from grpo.model.placement import Devices
from grpo.model.routing import open_routers
from grpo.model.shape import cached_per_token
from grpo.model.source import Source
from grpo.model.tower import Tower
from grpo.model.weights import WeightStream
from grpo.supervisor import Condition, Gate, Supervisor, Thread
from grpo.types import Completion, Tokenizer

log = logging.getLogger(__name__)

_MAX_SEQUENCES = 256
_MAX_WIDTH = 16  # a larger group takes several slots, as a slot's scores grow with the square of its width
_PREFILL_TOKENS = 4096
_CPU_CACHE_SHARE = 0.15  # of the machine's memory

Batch = ContinuousBatch | PaddedBatch


@dataclass(frozen=True)
class Capacity:
    """Says how much the generator must make room for."""

    prompt_tokens: int
    new_tokens: int
    group_size: int
    groups: int  # the most that can be in flight
    reuses_prefixes: bool = True  # if so, a prompt's rounding depends on the prompt before it
    records_experts: bool = True  # of a mixture of experts, for the learner to replay

    @property
    def width(self) -> int:
        return min(self.group_size, _MAX_WIDTH)


@dataclass(eq=False)
class _Job:
    """Holds those sequences of a request that share a slot of the batch."""

    sequences: list[Sequence]
    first_index: int  # of its first sequence, among the request's
    done: asyncio.Future[None]
    version: int = -1  # of the weights when it joined the batch
    refusal: InputError | None = None  # of its grammar
    streamed: dict[int, int] = field(default_factory=dict)  # by index, the tokens that `on_tokens` has had

    @property
    def request(self) -> Request:
        return self.sequences[0].request

    @property
    def over(self) -> bool:
        return bool(self.refusal) or all(sequence.over for sequence in self.sequences)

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
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._changed = Condition()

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
        width = self._width
        jobs = [_Job(sequences[i : i + width], i, loop.create_future()) for i in range(0, len(sequences), width)]
        self._waiting += jobs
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
        while True:
            await self._changed.until(lambda: self._waiting or self._batch.busy)
            await self._may_run.wait_open()
            joining = self._next_to_join()
            self._running += joining
            await self._thread.call(self._advance, joining)
            self._supervisor.watch.working()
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
        while self._waiting and len(joining) < self._batch.room and tokens < _PREFILL_TOKENS:
            job = self._waiting.popleft()
            joining.append(job)
            tokens += len(job.request.prompt_ids)
        return joining

    @torch.inference_mode()
    def _advance(self, joining: list[_Job]) -> None:
        for job in joining:
            job.version = self._version
            self._give_matchers(job)
        accepted = [job.sequences for job in joining if not job.refusal]
        if accepted or self._batch.busy:
            self._batch.advance(accepted)

    def _give_matchers(self, job: _Job) -> None:
        if job.request.grammar is None:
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
            self._batch.forget_prefix()
        if device.type == "cuda":  # the next update may change the weights once this returns
            torch.cuda.current_stream(device).synchronize()
        self._version = version


def _prepare(source: Source, dtype: torch.dtype, devices: Devices, capacity: Capacity) -> tuple[PreTrainedModel, Batch]:
    expect_changing_shapes(torch.device(devices.device))
    if devices.gpus:  # this thread's own stream, or each token would wait behind the learner's backward pass
        torch.cuda.set_stream(torch.cuda.Stream(devices.device, priority=-1))
    model = source.load(dtype).to(devices.device).requires_grad_(False)
    fuse_norms(model)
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
        slots = _cache_slots(model, devices, capacity, capacity.width * row_bytes)
        return model, PaddedBatch(model, Tower(source, model), slots, routing)
    length = capacity.prompt_tokens + capacity.width * capacity.new_tokens
    slots = _cache_slots(model, devices, capacity, token_bytes * length)
    tower = Tower(source, model)
    batch = ContinuousBatch(model, tower, slots, capacity.width, length, capacity.reuses_prefixes, routing)
    prepack(model)
    return model, batch


def _cache_slots(model: PreTrainedModel, devices: Devices, capacity: Capacity, slot_bytes: int) -> int:
    """Returns how many groups the batch holds at once, which is at least one."""
    budget = _cache_budget(devices, model.get_memory_footprint())
    affordable = int(budget // max(slot_bytes, 1))
    allowed = _MAX_SEQUENCES // capacity.width
    needed = capacity.groups * math.ceil(capacity.group_size / capacity.width)
    return max(min(affordable, allowed, needed), 1)


def _cache_budget(devices: Devices, weights: int) -> float:
    """Returns the bytes that the KV cache may take. On a GPU, a fifth of the generator's share is for activations."""
    if not devices.gpus:
        return _CPU_CACHE_SHARE * psutil.virtual_memory().total
    total = torch.cuda.get_device_properties(devices.device).total_memory
    return float(max(0.8 * devices.memory * total - weights, 0))


def memory(devices: Devices, weights: int, episode_cache: int, episodes: int) -> float:
    """Returns the most bytes that the generator holds with so many episodes in flight."""
    return weights + min(_cache_budget(devices, weights), episode_cache * min(episodes, _MAX_SEQUENCES))
