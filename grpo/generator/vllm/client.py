"""Speaks vLLM's HTTP protocol with one server. No reply is trusted until it has been checked."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar
from urllib.parse import urlsplit

import msgspec

from grpo.errors import RunError
from grpo.generator.protocol import Request
from grpo.generator.vllm.completions import Choices, check_ending, check_input_arrays, piece_of, sampling_settings
from grpo.generator.vllm.constraints import alternatives_for
from grpo.generator.vllm.images import ImagePrompt
from grpo.generator.vllm.plugin.grpo_wire import OTHER_ENGINE, fault_in
from grpo.http_client import CutOff, HttpClient, HttpError, Reply, Unavailable, retried
from grpo.storage.secret import is_loopback
from grpo.types import Completion, shared_length

T = TypeVar("T")
Report = dict[str, Any]  # what a method of the plug-in returns in one worker

_LONGEST_REPLY = 1 << 32  # the routed experts of 64 completions of 32,768 tokens take a quarter of it
CHECK_SECONDS = 5  # for a route that does not wait for the engine
_RECONNECT_SECONDS = 30  # for which any other call waits for a network that is cut
_PROBE_SECONDS = 15  # more than a connection may take
SET_UP = "docs/reference/vllm.md has the command that starts a server to attach to."
VERSIONS = "vLLM 0.31 to 0.35"
_GENERATE = "/inference/v1/generate"
_ROUTES = ("/v1/completions", "/collective_rpc", "/pause", "/resume", "/weight_info", "/update_weight_version")
# What `grpo_describe` reports in each worker. An extension that reports anything else is from another grpo.
_DESCRIPTION_KEYS = {
    "dtype",
    "logprobs_mode",
    "context",
    "vocabulary",
    "gpu",
    "broadcast",
    "quantization",
    "kv_cache_dtype",
    "max_logprobs",
    "has_tokenizer",
    "grammar_backend",
    "leaves_reasoning_free",
    "llguidance",
}


class _Label(msgspec.Struct):
    weight_version: str


class _WorldSize(msgspec.Struct):
    world_size: int


class _Reports(msgspec.Struct):
    results: Annotated[list[Report], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class WeightsVersion:
    """Names one version of the policy's weights, as a server knows it."""

    number: int
    run: str  # unique to this start of this run
    rollbacks: int = 0  # after one, a number stands for other weights than before

    @property
    def label(self) -> str:
        """Returns the name under which a server reports these weights. It also salts the prefix cache."""
        if self.rollbacks:
            return f"{self.run}-{self.number}-{self.rollbacks}"
        return f"{self.run}-{self.number}"

    @property
    def torn_label(self) -> str:
        """Returns the label of a server whose weights may be partly old and partly new."""
        return f"{self.run}-torn"


def is_torn(label: str) -> bool:
    return label.endswith("-torn")


def on_loopback(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


class Client:
    """Makes the HTTP calls to one vLLM server, for sampling, loading weights and checking its health."""

    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self.workers: list[Report] = []  # as `describe` found them
        self.moved: list[str] = []  # some of the weights that its last load changed greatly
        # The dispatcher bounds the number of requests, and the stall watch their time.
        self._http = HttpClient(most_bytes=_LONGEST_REPLY, key=token, direct=True)
        self._closed_because = "it was given up"
        self._has_generate = False  # whether it has that route, as `check_routes` found

    async def __aenter__(self) -> Self:
        await self._http.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    @property
    def closed(self) -> bool:
        return self._http.closed

    async def give_up(self, cause: str) -> None:
        """Makes every open call, and every later one, raise Unavailable."""
        self._closed_because = cause
        await self._http.close()

    async def health_problem(self) -> str | None:
        """Returns why the health check fails, or None if the server is healthy."""
        try:
            await self._call("GET", "/health", seconds=CHECK_SECONDS)
        except Unavailable as error:
            return str(error)
        return None

    async def is_cut_off(self) -> bool:
        """Says whether the server's machine is out of reach. One whose server is dead or frozen is not."""
        try:
            await self._send("GET", "/health", seconds=_PROBE_SECONDS)
        except Unavailable as error:
            return isinstance(error, CutOff)
        return False

    async def token_counts(self) -> list[bytes]:
        """Returns its counters of tokens, which change while tokens flow. With --disable-log-stats it has none."""
        reply = await self._send("GET", "/metrics", seconds=CHECK_SECONDS)
        return re.findall(rb"^vllm:(?:generation|prompt)_tokens_total.*", reply.body, re.MULTILINE)

    async def answers_without_token(self) -> bool:
        try:
            await self._call("GET", "/is_paused", with_key=False)
        except RunError:  # a refusal
            return False
        return True

    async def check_routes(self, for_images: bool = False) -> None:
        """Refuses a server that lacks a route. It asks with GET, which changes nothing: a POST route answers 405."""
        missing = [route for route in _ROUTES if await self._lacks(route)]
        if missing:
            raise RunError(
                f"The server at {self.url} lacks {', '.join(missing)}. "
                f"It must be {VERSIONS}, started with VLLM_SERVER_DEV_MODE=1. {SET_UP}"
            )
        self._has_generate = not await self._lacks(_GENERATE)
        if for_images and not self._has_generate:
            raise RunError(
                f"The server at {self.url} takes no images. Start it with --enable-scale-out, and without "
                "--language-model-only or --skip-tokenizer-init. For `grpo generator`, set model.vision={}."
            )

    async def describe(self) -> Report:
        """Returns the first worker's settings. It refuses a server that does not have this grpo's extension."""
        try:
            self.workers = await self.in_workers("grpo_describe")
        except Unavailable as error:
            if "grpo_describe" in str(error):
                raise RunError(f"The server at {self.url} lacks grpo's worker extension. {SET_UP}") from error
            raise
        if self.workers[0].keys() != _DESCRIPTION_KEYS:
            raise RunError(
                f"The server at {self.url} has another grpo's worker extension. Restart it with this one's. {SET_UP}"
            )
        return self.workers[0]

    async def is_data_parallel(self) -> bool:
        """Says whether the server has more workers than answer a call. A dense model's workers don't know that."""
        reply = await self._call("GET", "/get_world_size")
        return self._decode(reply, _WorldSize).world_size > len(self.workers)

    async def pause(self) -> None:
        await self._call("POST", "/pause?mode=keep&clear_cache=false")

    async def resume(self) -> None:
        await self._call("POST", "/resume")

    async def label(self) -> str:
        reply = await self._call("GET", "/weight_info")
        return self._decode(reply, _Label).weight_version

    async def set_label(self, label: str) -> None:
        await self._call("POST", "/update_weight_version", json={"new_version": label})
        found = await self.label()
        if found != label:
            raise RunError(
                f"The server at {self.url} has the weights {found!r}, not {label!r}. Give each run its own servers."
            )

    async def in_workers(self, method: str, **kwargs: Any) -> list[Report]:
        reply = await self._call("POST", "/collective_rpc", json={"method": method, "kwargs": kwargs})
        return self._decode(reply, _Reports).results

    async def load_files(self, folder: Path, checksum: str) -> None:
        try:
            reports = await self.in_workers("grpo_load", folder=str(folder), checksum=checksum)
        except Unavailable as error:
            # A data-parallel server's other engines can report a failed load only by raising.
            failure = re.search(f'{OTHER_ENGINE}[^"]*', str(error))
            if not failure:
                raise
            reports = [{"error": failure[0]}]
        self.check_delivery(reports, checksum)

    def check_delivery(self, reports: list[Report], checksum: str) -> None:
        self.moved = [name for report in reports for name in report.get("moved", [])]
        for report in reports:
            if cause := fault_in(report, checksum):
                raise RunError(
                    f"The weights did not reach the server at {self.url}: {cause}. Check that it serves the "
                    "architecture of model.name, and with files that it reads the same ones. If so, this vLLM can't "
                    "reload that model: set generator.backend=transformers."
                )

    async def complete(
        self, request: Request, cache_salt: str, policy_version: int, images: ImagePrompt | None = None
    ) -> list[Completion]:
        route, body = self._sampling_call(request, cache_salt, images)
        reply = await self._call("POST", route, json=body)
        found = self._decode(reply, Choices)
        pieces = self._pieces(found, reply, request, policy_version)
        with self._reading(reply):
            if images and found.prompt_token_ids is None:
                raise ValueError("no `prompt_token_ids`, to check the tokens of the images against")
            if len(pieces) != request.samples:
                raise ValueError(f"{len(pieces)} completions, for a request of {request.samples}")
            for piece in pieces:
                check_ending(len(piece.token_ids), piece.finish_reason, request)
                check_input_arrays(piece, len(piece.token_ids))
        return pieces

    async def stream(
        self,
        request: Request,
        cache_salt: str,
        policy_version: int,
        images: ImagePrompt | None,
        on_piece: Callable[[Completion], None],
    ) -> Completion:
        """Samples one completion, and hands over its tokens as they arrive. Returns the last piece."""
        length = 0
        last_piece: Completion | None = None

        def on_line(line: bytes) -> None:
            nonlocal length, last_piece
            if not line.startswith(b"data: {"):
                return
            event = self._decode(line.removeprefix(b"data: "), Choices)
            if event.error:
                raise Unavailable(f"a stream ended with {bytes(event.error)[:300].decode(errors='replace')}")
            for choice, piece in zip(event.choices, self._pieces(event, line, request, policy_version), strict=True):
                length += len(piece.token_ids)
                last_piece = piece if choice.finish_reason else None
                if last_piece or length > request.max_new_tokens:
                    with self._reading(line):
                        check_ending(length, piece.finish_reason, request)
                        check_input_arrays(piece, length)
                on_piece(piece)

        route, body = self._sampling_call(request, cache_salt, images)
        await self._call("POST", route, json=body | {"stream": True}, on_line=on_line)
        if not last_piece:
            raise Unavailable("a stream ended before its completion did")
        return last_piece

    def _sampling_call(
        self, request: Request, cache_salt: str, images: ImagePrompt | None
    ) -> tuple[str, dict[str, Any]]:
        """Returns the route and the body."""
        sampling = sampling_settings(request) | {"logprobs": self._alternatives(request)}
        body = {"return_token_ids": True, "cache_salt": cache_salt}
        if images:
            body |= {"token_ids": images.token_ids, "content_parts": images.parts(cache_salt)}
            return _GENERATE, body | {"sampling_params": sampling}
        if request.routing and request.on_tokens and self._has_generate:  # the other route's streams lack the experts
            return _GENERATE, body | {"token_ids": request.prompt_ids, "sampling_params": sampling}
        body |= {"prompt": request.prompt_ids, "return_tokens_as_token_ids": True}
        return "/v1/completions", body | sampling

    def _alternatives(self, request: Request) -> int:
        """Returns how many top log-probabilities are needed, besides that of the sampled token."""
        if not request.is_trained or not request.top_k:
            return 0
        return alternatives_for(request.top_k, self.workers[0]["vocabulary"])

    def _pieces(self, found: Choices, reply: bytes, request: Request, policy_version: int) -> list[Completion]:
        if found.prompt_token_ids is not None:
            self._check_expansion(found.prompt_token_ids, request.prompt_ids)
        with_alternatives = self._alternatives(request) > 0
        with self._reading(reply):
            return [piece_of(choice, request, policy_version, with_alternatives) for choice in found.choices]

    def _check_expansion(self, theirs: list[int], ours: list[int]) -> None:
        """Checks that the server expanded a prompt's images into the same tokens as the learner did."""
        if theirs != ours:
            raise RunError(
                f"The server at {self.url} made {len(theirs):,} tokens of a prompt with images, where the learner has "
                f"{len(ours):,}; they part at token {shared_length(theirs, ours):,}. Give it "
                "model.vision.processor as its --mm-processor-kwargs, or set generator.backend=transformers."
            )

    async def _lacks(self, route: str) -> bool:
        reply = await self._send("GET", route)
        return reply.status == 404

    async def _send(self, method: str, route: str, seconds: float | None = None, **options: Any) -> Reply:
        if seconds:
            return await self._send_once(method, route, seconds, **options)
        send = partial(self._send_once, method, route, None, **options)
        return await retried(send, _RECONNECT_SECONDS, lambda error: isinstance(error, CutOff))

    async def _send_once(self, method: str, route: str, seconds: float | None, **options: Any) -> Reply:
        if self.closed:
            raise Unavailable(self._closed_because)
        try:
            return await self._http.send(method, self.url + route, name=route, seconds=seconds, **options)
        except Unavailable as error:
            if self.closed:
                raise Unavailable(self._closed_because) from error
            raise
        except HttpError as error:
            raise RunError(f"A request to the server at {self.url} failed: {error}. {SET_UP}") from error

    async def _call(self, method: str, route: str, **options: Any) -> bytes:
        reply = await self._send(method, route, **options)
        try:
            return self._http.body_of(reply, route)
        except Unavailable:
            raise
        except HttpError as error:
            cure = _cure_for_a_refusal(reply.status)
            raise RunError(f"The server at {self.url} refused a request: {error}. {cure}") from error

    def _decode(self, reply: bytes, shape: type[T]) -> T:
        with self._reading(reply):
            return msgspec.json.decode(reply, type=shape)

    @contextlib.contextmanager
    def _reading(self, reply: bytes) -> Iterator[None]:
        try:
            yield
        except (ValueError, msgspec.DecodeError) as error:
            raise RunError(
                f"The server at {self.url} sent a malformed reply: {error}. Check that it is {VERSIONS}, "
                f"with no proxy that rewrites replies. It began: {reply[:300].decode(errors='replace')}"
            ) from error


def _cure_for_a_refusal(status: int) -> str:
    if status == 401:
        return f"It must be guarded by the file `token` in run.dir, and by no other key. {SET_UP}"
    if status in (403, 404):
        return SET_UP
    return "Check its flags against the run's settings."
