"""Samples with a pool of vLLM servers. A group goes to the least loaded one with the newest weights, and stays."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch

from grpo.errors import BadGrammar, InputError, RunError
from grpo.generator.protocol import REQUESTS_OPEN, Request, Session
from grpo.generator.vllm import broadcast, health
from grpo.generator.vllm.client import SET_UP, Client, WeightsVersion, is_torn
from grpo.generator.vllm.constraints import NUCLEUS_NEEDS_A_BOUND, with_allowed_tokens
from grpo.generator.vllm.files import WeightFiles
from grpo.generator.vllm.gathering import Gatherer
from grpo.generator.vllm.images import ImagePrompt
from grpo.generator.vllm.nodes import Nodes
from grpo.generator.vllm.plugin.grpo_wire import gpu_of
from grpo.generator.vllm.replica import PoolState, Replica
from grpo.generator.vllm.server import VllmSettings, new_server
from grpo.generator.vllm.streams import Diverged, Stream
from grpo.http_client import Unavailable, retried
from grpo.model.placement import Devices
from grpo.model.weights import WeightStream
from grpo.storage.scratch import local_scratch, scratch_folder
from grpo.storage.secret import run_token
from grpo.supervisor import Child, Supervisor, Thread
from grpo.types import Completion

T = TypeVar("T")
log = logging.getLogger(__name__)

_CPU = Devices()
_MOST_RETRY_SECONDS = 30  # or a quarter of the stall time-out


class VllmGenerator:
    """Spreads requests over the run's vLLM servers, and gets each new version of the weights to all of them."""

    is_vllm = True

    def __init__(self, pool: PoolState, stack: contextlib.AsyncExitStack, thread: Thread, learner: Devices) -> None:
        self._pool = pool
        self._stack = stack
        self._thread = thread
        self._learner = learner
        self._config = pool.settings.config
        self._paths = pool.settings.paths
        self._run = secrets.token_hex(8)  # begins the label of each version of the weights
        self._replicas: list[Replica] = []
        self._replica_of: WeakKeyDictionary[Session, Replica] = WeakKeyDictionary()
        self._nodes: Nodes | None = None
        self._in_memory: Path | None = None
        self._shares_a_learner_gpu = False
        self._serving = contextlib.AsyncExitStack()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, supervisor: Supervisor, settings: VllmSettings, servers: Sequence[Devices], learner: Devices = _CPU
    ) -> AsyncIterator["VllmGenerator"]:
        """Starts a server on each of these devices, or attaches. The first weight sync waits for them."""
        async with Thread("weights") as thread, contextlib.AsyncExitStack() as stack:
            token = await thread.call(run_token, settings.paths.root)
            generator = cls(PoolState(settings, supervisor, token), stack, thread, learner)
            # The serving ends before the keepers on `stack` resume the servers, so that none is paused after that.
            async with generator._serving:
                await generator._start(servers)
                yield generator

    async def sync_weights(self, weights: WeightStream, policy_version: int) -> None:
        pool = self._pool
        torn: list[Client] = []
        if not pool.transfer:
            await self._wait_for_servers()
            pool.transfer = await self._broadcast() or await self._files(torn)
        version = self._next_version(policy_version)
        await pool.transfer.stage(weights, version)
        pool.newest = version
        pool.changed.notify()
        await pool.changed.until(self._delivered)
        await pool.transfer.drop_older()
        for client in torn:
            await self._resume_at_the_end(client)
        if self._nodes:
            self._nodes.all_needed = False

    async def generate(self, request: Request) -> list[Completion]:
        if self._config.urls:  # such a server may have no tokenizer, and would refuse stop strings
            request = replace(request, stop=())
        if request.is_trained and request.top_p < 1 and not request.top_k:
            raise InputError(NUCLEUS_NEEDS_A_BOUND)
        if request.grammar is not None:
            request = await self._grammar_thread.call(self._pool.settings.grammars.prepare, request)
        with self._pool.supervisor.watch.waiting(REQUESTS_OPEN):
            if request.on_tokens:
                completions = await self._stream_all(request, request.on_tokens)
            else:
                completions = await self._patiently(self._try, request, await self._images_of(request))
        if request.grammar is None and not (request.is_trained and request.top_k):
            return completions
        return await self._grammar_thread.call(self._with_allowed_tokens, completions, request)

    def _with_allowed_tokens(self, completions: list[Completion], request: Request) -> list[Completion]:
        settings = self._pool.settings
        return [with_allowed_tokens(one, request, settings.grammars, settings.vocabulary) for one in completions]

    async def _images_of(self, request: Request) -> ImagePrompt | None:
        vision = self._pool.settings.vision
        if vision and request.media:
            return await self._image_thread.call(ImagePrompt.of, request.prompt, vision)
        return None

    async def _stream_all(self, request: Request, on_tokens: Callable[[int, list[int]], None]) -> list[Completion]:
        """Gives each completion a request of its own, since after a failure each goes on from other tokens."""
        request = replace(request, session=request.session or Session())
        streams = [Stream(request, index, on_tokens) for index in range(request.samples)]
        spawn = self._pool.supervisor.spawn
        tasks = [spawn("generator", self._patiently(self._try_stream, stream)) for stream in streams]
        for refusal in await asyncio.gather(*tasks):
            if refusal:
                raise refusal
        return [stream.completion for stream in streams]

    async def _patiently(self, attempt: Callable[..., Awaitable[T]], *arguments: object) -> T:
        patience = min(self._pool.settings.limits.stall_timeout / 4, _MOST_RETRY_SECONDS)
        try:
            return await retried(partial(attempt, *arguments), patience)
        except Unavailable as error:
            raise RunError(
                f"A request to the generator failed again and again for {patience:g} s; the last time: {error}. "
                "Look at the server's log; if it is only overloaded, lower rollout.max_inflight."
            ) from error

    def _next_version(self, policy_version: int) -> WeightsVersion:
        previous = self._pool.newest
        rollbacks = previous.rollbacks if previous else 0
        if previous and policy_version < previous.number:
            rollbacks += 1
        return WeightsVersion(policy_version, self._run, rollbacks)

    async def _start(self, servers: Sequence[Devices]) -> None:
        pool = self._pool
        config = self._config
        enter = self._stack.enter_async_context
        self._gatherer = Gatherer(await enter(Thread("gathering")), torch.device(self._learner.device))
        self._grammar_thread = await enter(Thread("allowed tokens"))
        if pool.settings.vision:
            self._image_thread = await enter(Thread("images"))
        replicas = [Replica(pool, partial(str, url)) for url in config.urls]
        if servers:
            scratch = await enter(local_scratch(self._paths.root, locked=True))
            self._in_memory = scratch.in_memory
            self._shares_a_learner_gpu = any(set(devices.gpus) & set(self._learner.gpus) for devices in servers)
            for index, devices in enumerate(servers):
                log_file = self._paths.log_of(f"vllm-{index}")
                replicas.append(Replica(pool, partial(new_server, pool.settings, devices, scratch, log_file)))
        if config.nodes:
            nodes_thread = await enter(Thread("generator nodes"))
            self._nodes = Nodes(self._paths, config.nodes, nodes_thread)
            await enter(pool.supervisor.service("generator", self._nodes.keep_listening()))
        await self._add(replicas)

    async def _add(self, replicas: list[Replica]) -> None:
        self._replicas += replicas
        self._pool.size = len(self._replicas)
        tasks = (replica.keep_serving() for replica in replicas)
        await self._serving.enter_async_context(self._pool.supervisor.service("generator", *tasks))

    async def _wait_for_servers(self) -> None:
        if nodes := self._nodes:
            slots = range(await nodes.find(self._pool.supervisor))
            await self._add([Replica(self._pool, partial(nodes.url, slot)) for slot in slots])
        await self._pool.changed.until(lambda: all(replica.up for replica in self._replicas))
        if self._config.nodes or self._config.urls:
            watching = health.raise_if_cut_off(self._clients_if_all_are_lost, self._config.linger)
            await self._serving.enter_async_context(self._pool.supervisor.service("generator", watching))

    def _clients_if_all_are_lost(self) -> list[Client]:
        if any(replica.up for replica in self._replicas):
            return []
        return [replica.client for replica in self._replicas]

    async def _broadcast(self) -> broadcast.Broadcast | None:
        """Sets up a broadcast, or returns None if the weights are to go as files."""
        pool = self._pool
        wanted = self._config.weight_sync
        clients = [replica.client for replica in self._replicas]
        why_not_nccl = await self._why_not_nccl(clients)
        if wanted == "files":
            log.info("Weights go to vLLM as files.")
            return None
        if wanted == "auto":
            reason = why_not_nccl or await _unable_to_receive(clients)
            if reason:
                log.info("Weights go to vLLM as files, since %s.", reason)
                return None
        elif unable := await _unable_to_receive(clients):
            raise InputError(f"generator.weight_sync: the server at {unable}. Set it to files. {SET_UP}")

        nccl = why_not_nccl is None
        transfer = broadcast.Broadcast(self._thread, self._gatherer, pool.changed, self._lagging, nccl)
        await self._serving.enter_async_context(transfer.running(pool.supervisor))
        with pool.supervisor.watch.waiting(broadcast.CONNECTING):
            failure = await transfer.try_connecting(clients)
        if not failure:
            log.info("Weights go to vLLM by broadcast, over %s.", "NCCL" if nccl else "gloo")
            return transfer
        if wanted == "broadcast":
            raise RunError(f"The servers could not join a broadcast: {failure}. {broadcast.CURE}")
        log.warning("Weights go to vLLM as files, since the servers could not join a broadcast: %s.", failure)
        return None

    async def _why_not_nccl(self, clients: list[Client]) -> str | None:
        """Returns None if the learner and every worker have a GPU of their own, as NCCL needs."""
        gpus = [await self._thread.call(gpu_of, self._gatherer.device)]
        gpus += [worker["gpu"] for client in clients for worker in client.workers]
        if None in gpus:
            return "not every side has a GPU"
        if len(set(gpus)) < len(gpus) or self._shares_a_learner_gpu:
            return "they share a GPU"
        return None

    async def _files(self, torn: list[Client]) -> WeightFiles:
        """Sets up the transfer by files, and has attached servers resumed if the run dies while they are paused.

        That is safe, as a server finishes loading files by itself. But one that an earlier run's broadcast left with
        partial weights must stay paused until it is whole again, so it is added to `torn` instead.
        """
        on_disk = await self._stack.enter_async_context(
            scratch_folder(self._paths.root, "weights", self._paths.root, True)
        )
        attached = self._replicas if self._config.urls else []
        for replica in attached:
            if is_torn(replica.first_label):
                torn.append(replica.client)
            else:
                await self._resume_at_the_end(replica.client)
        return WeightFiles(self._pool.supervisor, self._thread, self._gatherer, self._in_memory, on_disk)

    async def _resume_at_the_end(self, client: Client) -> None:
        keeper = Child.posting(f"{client.url}/resume", self._pool.token, self._paths.run_log)
        await self._stack.enter_async_context(keeper)

    def _lagging(self) -> list[Client]:
        """Returns the servers that are up, but lack the newest weights."""
        return [replica.client for replica in self._replicas if replica.up and replica.loaded is not self._pool.newest]

    def _delivered(self) -> bool:
        """Says whether every server has the newest weights, apart from lost ones, which get them on return."""
        replicas = self._replicas
        settled = all(replica.serving or (replica.has_served and not replica.up) for replica in replicas)
        return settled and any(replica.serving for replica in replicas)

    async def _try(self, request: Request, images: ImagePrompt | None) -> list[Completion]:
        async with self._a_replica(request) as replica:
            return await replica.complete(request, images)

    async def _try_stream(self, stream: Stream) -> BadGrammar | None:
        """Returns a refusal, since one that is raised in a task of its own would end the run."""
        if stream.is_over:  # the last try failed only after its last token
            return None
        request = stream.next_try()
        images = await self._images_of(request)
        try:
            async with self._a_replica(request) as replica:
                await replica.stream(request, images, stream.take)
        except Diverged:
            log.warning("A constrained reply is cut, as its stream broke off and could not be sampled alike again.")
        except BadGrammar as refusal:
            return refusal
        return None

    @contextlib.asynccontextmanager
    async def _a_replica(self, request: Request) -> AsyncIterator[Replica]:
        await self._pool.changed.until(lambda: any(replica.serving for replica in self._replicas))
        session = request.session or Session()
        try:
            yield self._replica_for(session)
        except Unavailable:
            self._replica_of.pop(session, None)  # the next try may go elsewhere
            raise

    def _replica_for(self, session: Session) -> Replica:
        """Returns the session's replica while that serves, and else gives the session the least loaded one."""
        replica = self._replica_of.get(session)
        if replica is None or not replica.serving:
            serving = [candidate for candidate in self._replicas if candidate.serving]
            replica = min(serving, key=lambda candidate: candidate.open_requests)
            self._replica_of[session] = replica
        return replica


async def _unable_to_receive(clients: list[Client]) -> str | None:
    for client in clients:
        if not client.workers[0]["broadcast"]:
            return f"{client.url} can't take a broadcast"
        if await client.is_data_parallel():
            return f"{client.url} can't take a broadcast, as it is data-parallel"
    return None
