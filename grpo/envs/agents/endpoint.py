"""Serves OpenAI's and Anthropic's APIs to the agents, on loopback. A call's key says which episode it belongs to."""

import contextlib
import hashlib
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from grpo.envs.agents import api, chat_api, completions_api, messages_api, responses_api
from grpo.envs.agents.api import ApiError, Call, Json
from grpo.envs.agents.exchange import Exchange, no_episode
from grpo.envs.agents.session import AgentSession, require_countable
from grpo.images.decoding import BadImage
from grpo.supervisor import Supervisor
from grpo.supervisor.masking import masked_for_the_model

_MAX_BODY_BYTES = 64 << 20
_SHORT_BODY_BYTES = 128 << 10  # a longer one has images, which would block the event loop while they are read
_BACKLOG = 4096  # a whole step's agents connect at once
_SHORTEST_PAUSE = 0.02  # seconds between two pieces of a stream
_MOST_PIECES = 1000  # in a second, of all streams together, so that many streams don't slow the event loop
_CLOSING_SECONDS = 0.5
_PREFIXES = ("/v1", "/v1/v1")  # Anthropic's client adds its own to the base URL
# The model and the list have the fields of both OpenAI's and Anthropic's.
_MODEL: Json = {"id": api.MODEL, "object": "model", "created": 0, "owned_by": "grpo"}
_MODEL |= {"type": "model", "display_name": api.MODEL, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
_MODELS = {"object": "list", "data": [_MODEL], "has_more": False, "first_id": api.MODEL, "last_id": api.MODEL}
# aiohttp would log a traceback for each client that sends something other than HTTP.
_SILENT_LOGGER = logging.Logger("agents' http", logging.CRITICAL)

_Handler = Callable[[web.Request, AgentSession], Awaitable[web.StreamResponse]]


class Endpoint:
    """Takes the HTTP requests of all agents, and hands each to the session of its episode."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._sessions: dict[str, AgentSession] = {}  # by key
        self._open_streams = 0

    @contextlib.asynccontextmanager
    async def serving(self, host: str) -> AsyncIterator[str]:
        """Yields the base URL."""
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        routes = (
            ("POST", "/chat/completions", partial(self._complete, chat_api)),
            ("POST", "/completions", partial(self._complete, completions_api)),
            ("POST", "/responses", partial(self._complete, responses_api)),
            ("POST", "/responses/input_tokens", partial(_count_tokens, responses_api, responses_api.counted)),
            ("POST", "/messages", partial(self._complete, messages_api)),
            ("POST", "/messages/count_tokens", partial(_count_tokens, messages_api, messages_api.counted)),
            ("GET", "/models", partial(_constant, _MODELS)),
            ("GET", "/models/{any_name:.+}", partial(_constant, _MODEL)),
        )
        for prefix, (method, route, handler) in itertools.product(_PREFIXES, routes):
            app.router.add_route(method, prefix + route, partial(self._handle, handler))
        app.router.add_route("*", "/{rest:.*}", partial(self._handle, _no_route))
        options: dict[str, Any] = {"access_log": None, "logger": _SILENT_LOGGER, "auto_decompress": False}
        # A handler is cancelled when its client hangs up, and so its answer is neither finished nor trained on.
        runner = web.AppRunner(app, shutdown_timeout=_CLOSING_SECONDS, handler_cancellation=True, **options)
        with socket.create_server((host, 0)) as listener:
            await runner.setup()
            try:
                await web.SockSite(runner, listener, backlog=_BACKLOG).start()
                yield f"http://{host}:{listener.getsockname()[1]}/v1"
            finally:
                await runner.cleanup()

    @contextlib.contextmanager
    def open_to(self, session: AgentSession) -> Iterator[None]:
        """Serves the session's key within the block. After the block, `session.settle` completes its history."""
        self._sessions[session.key] = session
        has_ended_well = False
        try:
            yield
            has_ended_well = True
        finally:
            del self._sessions[session.key]
            session.close(will_settle=has_ended_well)

    async def _handle(self, handler: _Handler, request: web.Request) -> web.StreamResponse:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        session = self._sessions.get(bearer) or self._sessions.get(request.headers.get("x-api-key", ""))
        try:
            if not session:
                raise no_episode()
            try:
                return await handler(request, session)
            except BadImage as error:
                raise ApiError(f"{error.about('An image')}.", "invalid_image") from error
        except ApiError as error:
            if session and error.status != 401:
                session.note_refusal(error)
            return _refusal(request, error)
        except ConnectionError:  # the client has hung up
            return web.Response(status=499)
        except Exception as error:  # noqa: BLE001 (it ends the run)
            self._supervisor.fail("agents' endpoint", error)
            return _refusal(request, ApiError("The run is ending.", "run_failed", status=503))

    async def _complete(self, kind: api.Api, request: web.Request, session: AgentSession) -> web.StreamResponse:
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise session.overflow("far more") from None
        with session.in_a_call():
            session.require_room(_values_in(body))
            given, calls, digest = await _read(kind, body, session)
            is_a_stream = calls[0].stream
            exchange = Exchange(kind, given, is_a_stream, request, session)
            # The official clients mark a retry. If its first try was answered too late, it gets that same answer.
            replies = session.answered.pop(digest, None)
            is_a_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
            if replies and is_a_retry:
                exchange.repeat(replies)
            else:
                self._open_streams += is_a_stream
                try:
                    replies = await exchange.sample(calls, self._supervisor, self._pause)
                finally:
                    self._open_streams -= is_a_stream
            session.answered[digest] = replies
        return await exchange.finish(replies)

    def _pause(self) -> float:
        return max(self._open_streams / _MOST_PIECES, _SHORTEST_PAUSE)


async def _count_tokens(
    kind: api.Api, counted: Callable[[int], Json], request: web.Request, session: AgentSession
) -> web.StreamResponse:
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"A request may have {_MAX_BODY_BYTES >> 20} MiB.", "too_long_to_count") from None
    require_countable(_values_in(body))
    _, [call], _ = await _read(kind, body, session)
    return _json(counted(await session.count_tokens(call)))


def _values_in(body: bytes) -> int:
    """Counts a body's values, since millions of tiny ones take long even to decode. An image's base64 counts once."""
    return sum(map(body.count, (b",", b"{", b"[")))


async def _read(kind: api.Api, body: bytes, session: AgentSession) -> tuple[Json, list[Call], bytes]:
    """Returns a request's JSON, its calls, and the hash that a retry is known by."""

    def read() -> tuple[Json, list[Call], bytes]:
        try:
            given = masked_for_the_model(msgspec.json.decode(body, type=Json))
            return given, kind.read(given, session.replies), hashlib.blake2b(body).digest()
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ApiError(f"The request can't be read: {error}.") from error

    return read() if len(body) <= _SHORT_BODY_BYTES else await session.thread.call(read)


def _refusal(request: web.Request, error: ApiError) -> web.Response:
    is_anthropics = "anthropic-version" in request.headers or "/v1/messages" in request.path
    return _json(messages_api.error_body(error) if is_anthropics else error.body, error.status)


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


async def _constant(body: Json, *_: object) -> web.StreamResponse:
    return _json(body)


async def _no_route(request: web.Request, _: AgentSession) -> web.StreamResponse:
    served = "Only /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages and /v1/models are served"
    raise ApiError(f"{served}, and not {request.method} {request.raw_path[:100]}.", "unknown_url", status=404)
