"""Looks after one server: starts it or waits for it, keeps it on the newest weights, and sees it through a death.

down ──healthy──► loading ──proved──► serving ──new weights──► loading
  ▲──────────── its process exits, it falls silent, or it fails a check ─────────┘

who                            waits for                            until
`Replica`                      weights that it has not loaded       `sync_weights` sets `PoolState.newest`
`Broadcast`                    every lagging replica to ask         each has paused its server
`VllmGenerator.sync_weights`   every replica to serve, or be down   each has proved the weights, and resumed
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from grpo.errors import InputError, RunError
from grpo.generator.protocol import Request
from grpo.generator.vllm import experts, health
from grpo.generator.vllm.broadcast import Broadcast
from grpo.generator.vllm.client import SET_UP, Client, Report, WeightsVersion, on_loopback
from grpo.generator.vllm.constraints import raise_if_the_grammar_is_to_blame, unfit_for_grammars, unfit_for_top_k
from grpo.generator.vllm.files import WeightFiles
from grpo.generator.vllm.images import ImagePrompt
from grpo.generator.vllm.server import VllmSettings, flags_in, log_tail, rounding_flags, warn_of_rounding
from grpo.http_client import Unavailable, Unreachable, retrying
from grpo.supervisor import Child, Condition, Supervisor, Wait, clock
from grpo.types import Completion

T = TypeVar("T")
log = logging.getLogger(__name__)

_RETRY_SECONDS = 7  # after which a server that fails to load weights, or to name them, counts as lost


@dataclass
class PoolState:
    """Holds what the generator and its replicas share."""

    settings: VllmSettings
    supervisor: Supervisor
    token: str = field(repr=False)
    size: int = 0
    transfer: Broadcast | WeightFiles | None = None  # chosen at the first weight sync
    newest: WeightsVersion | None = None
    changed: Condition = field(default_factory=Condition)
    has_warned_of_experts: bool = False


class Replica:
    """Keeps one server of the pool alive and on the newest weights, and sends it requests."""

    def __init__(self, pool: PoolState, launch: Callable[[], tuple[Child, str] | str]) -> None:
        """Takes `launch`, which returns a server to start and its URL, or just the URL of one to attach to."""
        self.up = False
        self.has_served = False
        self.loaded: WeightsVersion | None = None
        self.first_label = ""  # of the weights that the server had when it came up
        self.open_requests = 0
        self._pool = pool
        self._config = pool.settings.config
        self._launch = launch
        self._server: Child | None = None  # None if the server is attached
        self._suspect = False  # a request to it has failed, and it gets no more until it has been checked
        self._requests_sent = 0
        self._checking = asyncio.Lock()

    @property
    def serving(self) -> bool:
        return self.loaded is not None and self.loaded is self._pool.newest and not self._suspect

    async def keep_serving(self) -> None:
        for deaths in itertools.count(1):
            launched = self._launch()
            if isinstance(launched, str):
                self._server = None
                url = launched
            else:
                self._server, url = launched
            self.client = Client(url, self._pool.token)
            async with self._server or contextlib.nullcontext():
                try:
                    async with self.client:  # closing it sends its open requests elsewhere
                        await self._serve_until_lost()
                except Unavailable as error:
                    cause = str(error)
                finally:
                    self.up = False
                    self.loaded = None
                    self._suspect = False
                    self._pool.changed.notify()
                await self._report_loss(deaths, cause)

    async def complete(self, request: Request, images: ImagePrompt | None) -> list[Completion]:
        """Sends the request to this server. Call it only while `serving`."""
        request = self._with_routing(request)
        async with self._sampling(request) as (client, weights):
            completions = await client.complete(request, weights.label, weights.number, images)
        self._warn_if_without_experts(request, completions[0])
        return completions

    async def stream(
        self, request: Request, images: ImagePrompt | None, on_piece: Callable[[Completion], None]
    ) -> None:
        """Is `complete` for one completion, whose tokens are handed over as they arrive."""
        request = self._with_routing(request)
        async with self._sampling(request) as (client, weights):
            last_piece = await client.stream(request, weights.label, weights.number, images, on_piece)
        self._warn_if_without_experts(request, last_piece)

    def _with_routing(self, request: Request) -> Request:
        return replace(request, routing=self._pool.settings.routing) if request.is_trained else request

    def _warn_if_without_experts(self, request: Request, completion: Completion) -> None:
        if request.routing and not completion.input_arrays and not self._pool.has_warned_of_experts:
            self._pool.has_warned_of_experts = True
            log.warning("%s", experts.not_reported(self.client.url))

    @contextlib.asynccontextmanager
    async def _sampling(self, request: Request) -> AsyncIterator[tuple[Client, WeightsVersion]]:
        """Counts a request as open, and makes the server a suspect if that fails."""
        client = self.client
        weights = self.loaded
        assert weights is not None
        if request.grammar is not None and (problem := unfit_for_grammars(client.workers[0])):
            raise RunError(self._refusal(problem))  # only an agent's request gets this far
        self.open_requests += 1
        try:
            async with self._checking:
                # A restart breaks any open request. With none open, an attached server may have had one unseen.
                if not self._server and not self._requests_sent:
                    await self._check_label(weights)
                self._requests_sent += 1
            try:
                yield client, weights
                self._pool.supervisor.watch.working()
            finally:
                self._requests_sent -= 1
        except Unavailable as error:
            raise_if_the_grammar_is_to_blame(request, error)
            if self.loaded and client is self.client:
                self._suspect = True
                self._pool.changed.notify()
            raise Unavailable(f"{client.url}: {error}") from error
        finally:
            self.open_requests -= 1

    async def _serve_until_lost(self) -> None:
        await self._come_up()
        watches = health.watches(self.client, self._pool.settings.limits, starting=lambda: not self.loaded)
        watching = [self._watch(watch) for watch in watches]
        if self._server:
            watching.append(self._watch_process(self._server))
        async with self._pool.supervisor.service("generator", *watching, self._report_flowing_tokens()):
            await self._follow_weights()

    async def _come_up(self) -> None:
        supervisor = self._pool.supervisor
        # While other servers carry the run, one that stays away must neither end it nor hide a stall.
        needed = not self.has_served or self._pool.size == 1
        with (
            supervisor.starting("Waiting for vLLM") if needed else contextlib.nullcontext(),
            supervisor.watch.waiting(self._health_wait()),
        ):
            if self._server:
                await health.wait_until_started(self.client, self._server, again=self.has_served)
            else:
                await self._wait_for_attached_server()
            await self._inspect_server()
        self.up = True
        self._pool.changed.notify()

    def _health_wait(self) -> Wait:
        """Returns what the stall watch says if the server does not come up."""
        if self._server:
            cure = f"Look at {self._server.log_file}."
        elif self._config.urls:
            cure = "Start it, or correct generator.urls."
        else:
            cure = "Look at its log."
        return Wait(f"the server at {self.client.url} has not been healthy for {{seconds}} s", cure)

    async def _inspect_server(self) -> None:
        """Refuses a server that does not suit the run or is unguarded, and warns of one that rounds the policy."""
        client = self.client
        await client.check_routes(for_images=bool(self._pool.settings.vision))
        found = await client.describe()
        self._check_settings(found)
        if not self.has_served and not rounding_flags(self._config.args):  # else the warning has been given
            flags = {"--quantization": found["quantization"], "--kv-cache-dtype": found["kv_cache_dtype"]}
            args = [f"{flag}={value}" for flag, value in flags.items() if value]
            warn_of_rounding(f"The server at {client.url}", args)
        self.first_label = await client.label()
        if not on_loopback(client.url) and await client.answers_without_token():
            raise InputError(
                f"generator.urls: the server at {client.url} answers without the run's token, so whoever reaches it "
                f"can replace its weights. Start it with --middleware grpo_guard.Guard and GRPO_TOKEN_FILE. {SET_UP}"
            )

    async def _wait_for_attached_server(self) -> None:
        health_problem = await self.client.health_problem()
        if health_problem and self._config.urls:  # a server of `grpo generator` is known to be starting
            log.warning("Waiting for the server at %s (%s).", self.client.url, health_problem)
        while health_problem:
            await asyncio.sleep(0.2)
            self.client.url = str(self._launch())  # `grpo generator` may have started another in its place
            health_problem = await self.client.health_problem()

    async def _watch(self, until_unhealthy: health.HealthWatch) -> None:
        cause = await until_unhealthy()
        await self.client.give_up(str(cause))
        await self._announce_the_loss()

    async def _watch_process(self, server: Child) -> None:
        await server.wait()
        await self._announce_the_loss()

    async def _announce_the_loss(self) -> None:
        self._pool.changed.notify()
        await self._pool.changed.until(lambda: False)  # `_follow_weights` now raises, and that ends this

    async def _report_flowing_tokens(self) -> None:
        """Tells the stall watch of tokens that flow, since a reply comes only when its last token has been sampled."""
        earlier = None
        while True:
            await asyncio.sleep(min(self._pool.settings.limits.stall_timeout / 8, 30))
            try:
                counts = await self.client.token_counts() if self._requests_sent else None
            except Unavailable as error:  # the health checks judge that
                log.debug("%s did not report its tokens: %s", self.client.url, error)
                continue
            if earlier and counts and counts != earlier:
                self._pool.supervisor.watch.working()
            earlier = counts

    def _check_settings(self, found: Report) -> None:
        settings = self._pool.settings
        if problem := _mismatch(found, settings):
            raise InputError(self._refusal(problem))
        if settings.has_agents and not self.has_served and (problem := unfit_for_grammars(found)):
            log.warning("The run ends if an agent forces a tool or asks for JSON. %s", self._refusal(problem))

    def _refusal(self, problem: str) -> str:
        if self._config.nodes:
            return (
                f"generator.nodes: the server at {self.client.url} {problem.partition('. ')[0]}. "
                "Give `grpo generator` the learner's config, with model.dtype set if their hardware differs."
            )
        key = "generator.args" if self._server else "generator.urls"
        return f"{key}: the server at {self.client.url} {problem}."

    async def _follow_weights(self) -> None:
        """Loads each new version of the weights into the server. It raises Unavailable when the server is lost."""
        pool = self._pool
        server = self._server

        def ended() -> bool:
            return bool(server and server.exit_code is not None)

        while True:
            await pool.changed.until(
                lambda: self.loaded is not pool.newest or self._suspect or ended() or self.client.closed
            )
            if ended():
                raise Unavailable("its process ended")
            if self.loaded and (self._suspect or self.client.closed):
                await self._check_label(self.loaded)  # it asks the engine, so it is a test of life too
                self._suspect = False
            else:
                self.loaded = await self._deliver()
                self.has_served = True
            pool.changed.notify()

    async def _check_label(self, weights: WeightsVersion) -> None:
        found = await self._with_retries(self.client.label)
        if found.partition("-")[0] != weights.run:
            raise Unavailable(f"it has other weights than this run's, labelled {found!r}")

    async def _deliver(self) -> WeightsVersion:
        async def deliver() -> WeightsVersion:
            await self.client.pause()
            assert self._pool.transfer
            weights = await self._pool.transfer.deliver(self.client)
            self._check_starting_weights_unchanged(weights)
            await self.client.set_label(weights.label)
            await self.client.resume()
            return weights

        wait = Wait(f"the server at {self.client.url} has been loading weights for {{seconds}} s", "Look at its log.")
        with self._pool.supervisor.watch.waiting(wait):
            return await self._with_retries(deliver)

    def _check_starting_weights_unchanged(self, weights: WeightsVersion) -> None:
        """Raises if an owned server's weights changed when it loaded those that it had started with."""
        started_alike = self._server and "--load-format" not in flags_in(self._config.args)
        are_its_own = weights.number == self._pool.settings.starting_version and not weights.rollbacks
        if started_alike and are_its_own and self.client.moved:
            raise RunError(
                f"The server at {self.client.url} was given the weights that it started with, and stored other values "
                f"in {self.client.moved[0]}. This vLLM can't reload that model: set generator.backend=transformers."
            )

    async def _with_retries(self, call: Callable[[], Awaitable[T]]) -> T:
        """Makes the call, and tries it again if it fails, unless the server is plainly dead."""

        def may_help(error: Unavailable) -> bool:
            return not isinstance(error, Unreachable) and not self.client.closed

        return await retrying(_RETRY_SECONDS, may_help)(call)

    async def _report_loss(self, deaths: int, cause: str) -> None:
        server = self._server
        allowed = self._config.max_restarts
        if server:
            with contextlib.suppress(TimeoutError):  # its port closes a moment before its exit is known
                async with clock.timeout(2):
                    await server.wait()
        if server and server.exit_code is not None:
            cause = f"it {server.how_it_ended()}"
        lost = f"The server at {self.client.url} was lost ({cause})"
        if self._pool.supervisor.ending:
            raise RunError(f"{lost} as the run was ending.")
        if deaths > allowed or not self.has_served:
            limit = f", more often than generator.max_restarts ({allowed}) allows" if self.has_served else ""
            tail = log_tail(server) if server else "Look at its log."
            raise RunError(f"{lost}{limit}. {tail}")
        next_move = "Starting it again" if server else "It gets the weights when it is back"
        log.warning("%s. %s (%d of %d).", lost, next_move, deaths, allowed)


def _mismatch(found: Report, needed: VllmSettings) -> str | None:
    """Says how a server's settings differ from what the run needs, and in a second sentence how to mend that."""
    if found["logprobs_mode"] != "processed_logprobs":
        return "reports log-probabilities before the temperature. Start it with --logprobs-mode processed_logprobs"
    if found["vocabulary"] != needed.vocabulary:
        return f"serves another model: its vocabulary has {found['vocabulary']} tokens. Start it on model.name"
    if found["dtype"] != needed.dtype:
        return f"computes in {found['dtype']}, and the learner in {needed.dtype}. Set its --dtype, or model.dtype"
    if found["context"] < needed.context:
        return f"has a context of {found['context']} tokens. Start it with --max-model-len {needed.context}"
    if needed.longrope_threshold and found["context"] > needed.longrope_threshold:
        return (
            f"has a context of {found['context']} tokens, and so uses LongRoPE's long factors where the learner "
            f"uses the short ones. Start it with --max-model-len {needed.longrope_threshold}"
        )
    if needed.has_grammars and (problem := unfit_for_grammars(found)):
        return problem
    return unfit_for_top_k(found, needed.top_k)
