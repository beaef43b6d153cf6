"""A pool of vLLM servers. A group goes to the least loaded one that has the newest weights."""

import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from grpo.config.root import Config
from grpo.errors import InputError, RunError
from grpo.generator.protocol import REQUESTS_OPEN, Reply, Request
from grpo.generator.vllm import broadcast
from grpo.generator.vllm.client import SET_UP, Client, Unavailable
from grpo.generator.vllm.files import WeightFiles
from grpo.generator.vllm.nodes import Nodes
from grpo.generator.vllm.plugin.grpo_wire import gpu_of
from grpo.generator.vllm.replica import Replica, Shared
from grpo.generator.vllm.server import Serving, new_server
from grpo.generator.vllm.transfer import Transfer, WeightsVersion, is_torn
from grpo.model.placement import Devices
from grpo.storage.scratch import local_scratch, scratch_folder
from grpo.storage.secret import run_token
from grpo.supervisor import Child, Supervisor, Thread

log = logging.getLogger(__name__)

_CPU = Devices()


class VllmGenerator:
    def __init__(self, shared: Shared, stack: contextlib.AsyncExitStack, thread: Thread, learner: Devices) -> None:
        self._shared, self._stack, self._thread, self._learner = shared, stack, thread, learner
        self._run_dir, self._run = Path.cwd() / shared.config.run.dir, secrets.token_hex(8)
        self._replicas: list[Replica] = []
        self._nodes: Nodes | None = None
        self._in_memory: Path | None = None
        self._beside_a_rank = False
        self._serving = contextlib.AsyncExitStack()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        supervisor: Supervisor,
        config: Config,
        serving: Serving,
        servers: Sequence[Devices],
        *,
        learner: Devices = _CPU,
    ) -> AsyncIterator["VllmGenerator"]:
        """Starts a server on each devices, or attaches. It is the first `load` that waits for them."""
        async with Thread("weights") as thread, contextlib.AsyncExitStack() as stack:
            token = await thread.call(run_token, Path.cwd() / config.run.dir)
            generator = cls(Shared(config, serving, supervisor, token), stack, thread, learner)
            async with generator._serving:  # it ends before the keepers act, so that no server is paused after them
                await generator._start(servers)
                yield generator

    async def load(self, model: PreTrainedModel, version: int) -> None:
        shared, torn = self._shared, list[Client]()
        if not shared.transfer:
            await self._wait_for_servers()
            shared.transfer = await self._broadcast() or await self._files(torn)
        await shared.transfer.stage(model, weights := WeightsVersion(version, self._run))
        shared.newest = weights
        shared.changed.notify()
        await shared.changed.until(self._delivered)
        await shared.transfer.drop_older()
        for client in torn:
            await self._resume_at_the_end(client)
        if self._nodes:
            self._nodes.all_needed = False

    async def generate(self, request: Request) -> Reply:
        try:
            with self._shared.supervisor.watch.waiting(REQUESTS_OPEN):
                return await self._shared.retrying()(self._try, request)
        except Unavailable as error:
            raise RunError(
                f"A request to the generator failed {self._shared.config.generator.max_retries + 1} times; the last: "
                f"{error}. Look at the server's log; if it is only overloaded, raise generator.max_retries."
            ) from error

    async def _start(self, servers: Sequence[Devices]) -> None:
        shared, config, enter = self._shared, self._shared.config, self._stack.enter_async_context
        replicas = [Replica(shared, partial(_attach, url)) for url in config.generator.urls]
        if servers:
            scratch = await enter(local_scratch(self._run_dir, locked=True))
            self._in_memory = scratch.in_memory
            self._beside_a_rank = any(set(devices.gpus) & set(self._learner.gpus) for devices in servers)
            for index, devices in enumerate(servers):
                log_file = self._run_dir / "logs" / f"vllm-{index}.log"
                replicas.append(
                    Replica(shared, partial(new_server, config, shared.serving, devices, scratch, log_file))
                )
        if config.generator.nodes:
            self._nodes = Nodes(self._run_dir, config.generator.nodes, await enter(Thread("generator nodes")))
            await enter(shared.supervisor.service("generator", self._nodes.keep_listening()))
        await self._add(replicas)

    async def _add(self, replicas: list[Replica]) -> None:
        self._replicas += replicas
        self._shared.size = len(self._replicas)
        lives = (replica.keep_serving() for replica in replicas)
        await self._serving.enter_async_context(self._shared.supervisor.service("generator", *lives))

    async def _wait_for_servers(self) -> None:
        if nodes := self._nodes:
            slots = range(await nodes.find(self._shared.supervisor))
            await self._add([Replica(self._shared, partial(_announced, nodes, slot)) for slot in slots])
        await self._shared.changed.until(lambda: all(replica.up for replica in self._replicas))

    async def _broadcast(self) -> Transfer | None:
        """Or None, where the weights are to go as files."""
        shared, wanted = self._shared, self._shared.config.generator.weight_sync
        clients, device = [replica.client for replica in self._replicas], torch.device(self._learner.device)
        gpus = [await self._thread.call(gpu_of, device)]
        gpus += [worker.get("gpu") for client in clients for worker in client.workers]
        nccl = None not in gpus and len(set(gpus)) == len(gpus) and not self._beside_a_rank  # it needs a GPU each
        unable = await _unable_to_receive(clients) if wanted == "broadcast" or (wanted == "auto" and nccl) else None
        if wanted == "broadcast" and unable:
            raise InputError(f"generator.weight_sync: the server at {unable}. Set it to files. {SET_UP}")
        if wanted == "files" or (wanted == "auto" and (unable or not nccl)):
            why = "they share a GPU" if not nccl else unable
            why = "not every side has a GPU" if None in gpus else why
            log.info("Weights go to vLLM as files%s.", f", since {why}" if wanted == "auto" else "")
            return None
        transfer = broadcast.Broadcast(self._thread, shared.changed, self._lagging, device, nccl)
        await self._serving.enter_async_context(transfer.running(shared.supervisor))
        with shared.supervisor.watch.waiting(broadcast.CONNECTING):
            failure = await transfer.try_out(clients)
        if not failure:
            log.info("Weights go to vLLM by broadcast, over %s.", "NCCL" if nccl else "gloo")
            return transfer
        if wanted == "broadcast":
            raise RunError(f"The servers could not join a broadcast: {failure}. {broadcast.CURE}")
        log.warning("Weights go to vLLM as files, since the servers could not join a broadcast: %s.", failure)
        return None

    async def _files(self, torn: list[Client]) -> Transfer:
        """A server finishes loading files by itself, so it may be resumed whenever the run dies.

        That is not so for the `torn` ones, which an earlier run's broadcast left, until they are whole again.
        """
        on_disk = await self._stack.enter_async_context(scratch_folder(self._run_dir, "weights", self._run_dir, True))
        for replica in self._replicas if self._shared.config.generator.urls else ():
            if is_torn(replica.first_label):
                torn.append(replica.client)
            else:
                await self._resume_at_the_end(replica.client)
        return WeightFiles(self._shared.supervisor, self._thread, self._in_memory, on_disk)

    async def _resume_at_the_end(self, client: Client) -> None:
        keeper = Child.posting(f"{client.url}/resume", self._shared.token, self._run_dir / "logs" / "run.log")
        await self._stack.enter_async_context(keeper)

    def _lagging(self) -> list[Client]:
        return [r.client for r in self._replicas if r.up and r.loaded is not self._shared.newest]

    def _delivered(self) -> bool:
        """One that is down doesn't hold up the rest: it gets the newest weights when it is back."""
        replicas = self._replicas
        settled = all(replica.serving or (replica.has_served and not replica.up) for replica in replicas)
        return settled and any(replica.serving for replica in replicas)

    async def _try(self, request: Request) -> Reply:
        await self._shared.changed.until(lambda: any(replica.serving for replica in self._replicas))
        serving = [replica for replica in self._replicas if replica.serving]
        return Reply(*await min(serving, key=lambda replica: replica.open_requests).complete(request))


async def _unable_to_receive(clients: list[Client]) -> str | None:
    for client in clients:
        if not client.workers[0].get("broadcast"):
            return f"{client.url} can't take a broadcast"
        if await client.is_data_parallel():
            return f"{client.url} can't take a broadcast, as it is data-parallel"
    return None


def _attach(url: str) -> tuple[None, str]:
    return None, url


def _announced(nodes: Nodes, slot: int) -> tuple[None, str]:
    return None, nodes.url(slot)
