"""Serves OpenAI's API to the agents, on loopback. A call's key says which episode it belongs to."""

import asyncio
import contextlib
import hashlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from grpo.envs.agents import api, chat_api, responses_api
from grpo.envs.agents.api import ApiError, Json, Reply
from grpo.envs.agents.session import AgentSession
from grpo.images.decoding import BadImage
from grpo.supervisor import Supervisor
from grpo.supervisor.masking import masked_for_the_model

_MAX_BODY_BYTES = 64 << 20
_SHORT_BODY_BYTES = 128 << 10  # a longer one has images, which would block the event loop while they are read
_BACKLOG = 4096  # a whole step's agents connect at once
_KEEP_ALIVE_SECONDS = 2.0
_CLOSING_SECONDS = 0.5
_MODEL = {"id": api.MODEL, "object": "model", "created": 0, "owned_by": "grpo"}
# aiohttp would log a traceback for each client that sends something other than HTTP.
_SILENT_LOGGER = logging.Logger("agents' http", logging.CRITICAL)

_Handler = Callable[[web.Request, AgentSession], Awaitable[web.StreamResponse]]


class Endpoint:
    """Takes the HTTP requests of all agents, and hands each to the session of its episode."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._sessions: dict[str, AgentSession] = {}  # by key

    @contextlib.asynccontextmanager
    async def serving(self, host: str) -> AsyncIterator[str]:
        """Yields the base URL."""
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        for method, route, handler in (
            ("POST", "/v1/chat/completions", partial(self._complete, chat_api)),
            ("POST", "/v1/responses", partial(self._complete, responses_api)),
            ("GET", "/v1/models", partial(_constant, {"object": "list", "data": [_MODEL]})),
            ("GET", f"/v1/models/{api.MODEL}", partial(_constant, _MODEL)),
            ("*", "/{rest:.*}", _no_route),
        ):
            app.router.add_route(method, route, partial(self._handle, handler))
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
        self._sessions[session.key] = session
        try:
            yield
        finally:
            del self._sessions[session.key]
            for task in session.sampling:
                task.cancel()

    async def _handle(self, handler: _Handler, request: web.Request) -> web.StreamResponse:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        session = self._sessions.get(key)
        try:
            if not session:
                raise _no_episode()
            try:
                return await handler(request, session)
            except BadImage as error:
                raise ApiError(f"{error.about('An image')}.", "invalid_image") from error
        except ApiError as error:
            if session and error.status != 401:
                session.note_refusal(error)
            return _json(error.body, error.status)
        except ConnectionError:  # the client has hung up
            return web.Response(status=499)
        except Exception as error:  # noqa: BLE001 (it ends the run)
            self._supervisor.fail("agents' endpoint", error)
            return _json(ApiError("The run is ending.", "run_failed", status=503).body, 503)

    async def _complete(self, kind: Any, request: web.Request, session: AgentSession) -> web.StreamResponse:
        """Answers a call. `kind` is the module of its API."""
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise session.overflow("far more") from None
        with session.in_a_call():
            # Millions of tiny values take long even to decode. An image's base64 has none of these characters.
            session.require_room(sum(map(body.count, (b",", b"{", b"["))))
            read = partial(_read, kind, body)
            given, call, digest = read() if len(body) <= _SHORT_BODY_BYTES else await session.thread.call(read)
            response = web.StreamResponse()
            response.content_type = "text/event-stream" if call.stream else "application/json"
            # OpenAI's clients mark a retry. If its first try was answered too late, it gets that same answer.
            replies = session.answered.pop(digest, None)
            is_a_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
            if not (replies and is_a_retry):
                replies = await self._sample(request, response, session, call)
            session.answered[digest] = replies
        if call.stream:
            data = b"".join(kind.events(given, replies))
        else:
            data = msgspec.json.encode(kind.answer(given, replies))
        if not response.prepared:
            return web.Response(body=data, content_type=response.content_type)
        await response.write_eof(data)
        return response

    async def _sample(
        self, request: web.Request, response: web.StreamResponse, session: AgentSession, call: api.Call
    ) -> list[Reply]:
        admitted = await session.admit(call)
        task = self._supervisor.spawn("agent's call", session.sample(admitted))
        session.sampling.add(task)
        try:
            # A client's time-out is for silence. It gets blanks while it waits, as for a server that restarts.
            while session.key in self._sessions:
                done, _ = await asyncio.wait([task], timeout=_KEEP_ALIVE_SECONDS)
                if done:
                    break
                await response.prepare(request)
                await response.write(b":\n\n" if call.stream else b" ")
        finally:
            session.sampling.remove(task)
            task.cancel()
        if not request.transport or request.transport.is_closing():
            raise ConnectionResetError
        if session.key not in self._sessions or task.cancelled() or task.exception():  # that has ended the run
            if not response.prepared:
                raise _no_episode()
            request.transport.close()
            raise ConnectionAbortedError
        return session.keep(admitted, task.result())


def _read(kind: Any, body: bytes) -> tuple[Json, api.Call, bytes]:
    """Returns a request's JSON, its call, and the hash that a retry is known by."""
    try:
        given = masked_for_the_model(msgspec.json.decode(body, type=Json))
        return given, kind.read(given), hashlib.blake2b(body).digest()
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"The request can't be read: {error}.") from error


def _no_episode() -> ApiError:
    return ApiError("No episode has this key. A key ends with its episode.", "invalid_api_key", status=401)


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


async def _constant(body: Json, *_: object) -> web.StreamResponse:
    return _json(body)


async def _no_route(request: web.Request, _: AgentSession) -> web.StreamResponse:
    served = "Only /v1/chat/completions, /v1/responses and /v1/models are served"
    raise ApiError(f"{served}, and not {request.method} {request.raw_path[:100]}.", "unknown_url", status=404)
