"""Broadcasts weights from the learner's device to every vLLM worker that needs them.

Each replica pauses its server and asks for the weights. A round starts when all that lack them have asked. Their
process group is kept for as long as its members stay the same. A member's death interrupts the round,
and the rest have another.

Three buckets are under way at a time: one is gathered, one travels, and the workers load the third.
"""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import torch

from grpo.errors import RunError
from grpo.generator.vllm.client import Client, Report, WeightsVersion
from grpo.generator.vllm.gathering import Gatherer
from grpo.generator.vllm.plugin.grpo_wire import Checksum, Group, Interrupted, address_towards
from grpo.generator.vllm.sent import as_sent
from grpo.http_client import Unavailable
from grpo.model.weights import WeightStream
from grpo.supervisor import Condition, Supervisor, Thread, Wait

log = logging.getLogger(__name__)

CURE = "Check that the servers can connect to the learner's machine, or set generator.weight_sync=files."
CONNECTING = Wait("a broadcast has been connecting for {seconds} s", f"{CURE} NCCL may need NCCL_SOCKET_IFNAME.")
_TRIES = 3  # of rounds that fail though no server was lost


class _ServerLost(Interrupted):
    """A server did not answer. Its retries and generator.max_restarts bound how often that may happen."""


@dataclass
class _Staged:
    version: WeightsVersion
    weights: WeightStream
    # From the first whole sending, which `sync_weights` waits for. No copy is kept for a server that comes back
    # later: it is sent the weights as they then are, and this tells whether they are still the same.
    checksum: str | None = None
    changed_since: bool = False


class Broadcast:
    """Sends each version of the weights, in rounds, to all of the servers that lack it."""

    def __init__(
        self, thread: Thread, gatherer: Gatherer, changed: Condition, lagging: Callable[[], list[Client]], nccl: bool
    ) -> None:
        self._thread = thread
        self._gatherer = gatherer
        self._changed = changed
        self._lagging = lagging
        self._device = gatherer.device
        self._nccl = nccl
        self._waiting: dict[Client, asyncio.Future[WeightsVersion]] = {}
        self._staged: _Staged | None = None
        self._group: Group | None = None
        self._members: list[Client] = []
        self._stream: Any = None

    @contextlib.asynccontextmanager
    async def running(self, supervisor: Supervisor) -> AsyncIterator[None]:
        try:
            async with supervisor.service("broadcast", self._keep_sending()):
                yield
        finally:
            if self._group:
                self._group.abandoned.set()
                with contextlib.suppress(TimeoutError):  # a sending that is stuck closes it in the end
                    async with asyncio.timeout(1):
                        await self._thread.call(self._group.close)

    async def try_connecting(self, clients: list[Client]) -> str | None:
        """Forms the process group, which touches no weights. Returns why that failed, or None."""
        try:
            await self._form_group(clients)
        except Interrupted as error:
            return str(error)
        return None

    async def stage(self, weights: WeightStream, version: WeightsVersion) -> None:
        self._staged = _Staged(version, weights)

    async def deliver(self, client: Client) -> WeightsVersion:
        """Waits for a round that reaches this paused server, and returns the version that the server got."""
        assert self._staged
        await client.set_label(self._staged.version.torn_label)
        answer = asyncio.Future[WeightsVersion]()
        self._waiting[client] = answer
        self._changed.notify()
        try:
            return await answer
        finally:
            self._waiting.pop(client, None)

    async def drop_older(self) -> None:
        """Does nothing, as a broadcast keeps no copy."""

    async def _keep_sending(self) -> None:
        failures = 0
        while True:
            await self._changed.until(self._all_lagging_are_waiting)
            assert self._staged
            clients = self._lagging()
            try:
                await self._form_group(clients)
                await self._send(clients, self._staged)
                failures = 0
            except Interrupted as error:
                self._members = []
                if not isinstance(error, _ServerLost):
                    failures += 1
                if failures == _TRIES:
                    raise RunError(f"Broadcasting the weights failed {_TRIES} times: {error}. {CURE}") from error
                log.warning("A broadcast of the weights was interrupted (%s). Sending them again.", error)

    def _is_waiting(self, client: Client) -> bool:
        return client in self._waiting and not self._waiting[client].done()

    def _all_lagging_are_waiting(self) -> bool:
        if not self._staged or self._staged.changed_since:
            return False
        lagging = self._lagging()
        return bool(lagging) and all(map(self._is_waiting, lagging))

    async def _form_group(self, clients: list[Client]) -> None:
        if clients == self._members:
            return
        self._members = []
        # The learner is rank 0. The workers of each server follow, and a server is told the rank of its first.
        *first_ranks, size = itertools.accumulate((len(client.workers) for client in clients), initial=1)
        group = await self._thread.call(self._host, [client.url for client in clients], size)
        self._group = group
        arguments = {
            client: {"rendezvous": asdict(replace(group.rendezvous, rank=rank))}
            for client, rank in zip(clients, first_ranks, strict=True)
        }
        await self._run_on_both_sides(group.join, "grpo_join", arguments)
        self._members = clients

    async def _send(self, clients: list[Client], staged: _Staged) -> None:
        group = self._group
        assert group
        # A sharded learner gives nothing out during a backward pass, and the workers would not wait that long.
        await self._thread.call(staged.weights.read, [])
        checksum, reports = await self._run_on_both_sides(
            lambda: self._send_all(group, staged.weights), "grpo_receive", {client: {} for client in clients}
        )
        staged.checksum = staged.checksum or checksum
        staged.changed_since = checksum != staged.checksum
        for client, its_reports in zip(clients, reports, strict=True):
            client.check_delivery(its_reports, checksum)
            if self._is_waiting(client) and not staged.changed_since:  # else it stays paused until the next weights
                self._waiting[client].set_result(staged.version)

    def _send_all(self, group: Group, weights: WeightStream) -> str:
        """Sends each bucket while the next is gathered, and returns the checksum of them all."""
        checksum = Checksum()
        with self._gatherer.buckets(as_sent(weights), checksum, group.device) as buckets:
            group.send(buckets)
        return str(checksum)

    async def _run_on_both_sides(
        self, ours: Callable[[], Any], method: str, arguments: dict[Client, dict[str, Any]]
    ) -> tuple[Any, list[list[Report]]]:
        """Runs our side beside the workers', and returns our result and each server's reports.

        The first side to fail calls the others off.
        """
        group = self._group
        assert group
        causes: list[str] = []
        lost: list[Client] = []

        async def call_off(cause: str) -> None:
            log.debug("Calling off %s: %s", method, cause)  # at once, as NCCL may never return from connecting
            causes.append(cause)
            group.abandoned.set()
            await self._thread.call(group.close)

        async def here() -> Any:
            try:
                return await self._thread.call(self._on_own_stream, ours)
            except Interrupted as error:
                return await call_off(str(error))

        async def there(client: Client) -> list[Report]:
            try:
                reports = await client.in_workers(method, **arguments[client])
            except Unavailable as error:
                lost.append(client)
                if self._is_waiting(client):  # its replica finds out what is wrong with it
                    self._waiting[client].set_exception(error)
                reports = [{"interrupted": str(error)}]
            client.check_delivery([report for report in reports if "error" in report], "")
            interruptions = [report["interrupted"] for report in reports if "interrupted" in report]
            if interruptions:
                await call_off(f"{client.url}: {interruptions[0]}")
            return reports

        # Any other error ends the run, which closes the group and the clients, and so ends the rest of these.
        outcomes = await asyncio.gather(here(), *map(there, arguments))
        if lost:
            raise _ServerLost(f"{lost[0].url} did not answer")
        if causes:
            raise Interrupted("; ".join(causes[:3]))
        return outcomes[0], list(outcomes[1:])

    def _host(self, urls: list[str], size: int) -> Group:
        if self._group:
            self._group.close()
        try:
            addresses = [address_towards(urlsplit(url).hostname or "") for url in urls]
            # The group forms on loopback, unless a server is on another machine.
            address = min(addresses, key=lambda address: ipaddress.ip_address(address).is_loopback)
            return Group.host(address, size, self._nccl, self._device)
        except OSError as error:
            raise Interrupted(f"no address for the servers to connect to: {error}") from error

    def _on_own_stream(self, work: Callable[[], Any]) -> Any:
        """Runs the work on a CUDA stream of its own, so that it waits for neither a backward pass nor a gathering."""
        if self._device.type != "cuda":
            return work()
        torch.cuda.set_device(self._device)
        self._stream = self._stream or torch.cuda.Stream()
        with torch.cuda.stream(self._stream):
            return work()
