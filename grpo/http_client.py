"""Is the HTTP client of every part: it bounds a request's time and a reply's size, and says when to try again.

An error's message holds neither the URL nor the key, since either may be a secret. The caller gives each request a
name to be called by. Only supervisor/keeper.py sends a request of its own, as it has just the standard library.
"""

import asyncio
import contextlib
import errno
import json
import logging
import re
import socket
import urllib.request
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from urllib.parse import urljoin

import aiohttp
import tenacity
import yarl

from grpo.errors import shorten
from grpo.storage.secret import is_loopback
from grpo.supervisor import clock
from grpo.supervisor.masking import masked

T = TypeVar("T")
log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
_KEEP_ALIVE_SECONDS = 2  # vLLM closes a connection that has been idle for 5 s, and one reused just then is lost
_FIRST_PAUSE_SECONDS = 0.25
_MOST_REDIRECTS = 10
_SHOWN_CHARACTERS = 400
_NO_WAY_THERE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN, socket.EAI_AGAIN)
_ANY_URL = re.compile(r"\bhttps?://\S+")

LineListener = Callable[[bytes], None]


class HttpError(Exception):
    """Reports that a request has failed. If the server has answered, `status` is that of its reply."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unavailable(HttpError):
    """The connection dropped, no reply came in time, or the server answered 429 or 5xx. Trying again may help."""


class Unreachable(Unavailable):
    """No connection could be made, as when nothing listens at the address."""


class CutOff(Unavailable):
    """The server's machine neither took the connection nor refused it. Nothing was sent, and the server may be well."""


@dataclass(frozen=True)
class Reply:
    """Holds a server's whole answer."""

    status: int
    body: bytes
    redirect: str | None  # the URL that a 3xx points to


def retrying(patience: float, may_help: Callable[[Unavailable], bool] = lambda _: True) -> tenacity.AsyncRetrying:
    """Returns what repeats a call that raises Unavailable, with pauses that double until they add up to `patience`."""
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Unavailable) and may_help(error)),
        wait=tenacity.wait_exponential(_FIRST_PAUSE_SECONDS),
        stop=lambda state: state.idle_for >= patience,
        before_sleep=tenacity.before_sleep_log(log, logging.DEBUG),
        reraise=True,
    )


async def retried(
    call: Callable[[], Awaitable[T]], patience: float, may_help: Callable[[Unavailable], bool] = lambda _: True
) -> T:
    """Repeats the call as `retrying` does, but costs nothing until it fails. That matters for sampling's requests."""
    try:
        return await call()
    except Unavailable as error:
        unreported = [error]

    async def again() -> T:
        if unreported:
            raise unreported.pop()
        return await call()

    return await retrying(patience, may_help)(again)


class WebSocket:
    """Holds a connection on which each JSON message gets one answer. The caller bounds each wait."""

    def __init__(self, connection: "aiohttp.ClientWebSocketResponse[Any]", name: str) -> None:
        self._connection = connection
        self._name = name

    async def exchange(self, message: Any) -> Any:
        """Returns the answer, or raises Unavailable if the connection has closed."""
        with contextlib.suppress(ConnectionError):  # a server may have answered, and closed, before it was asked
            await self._connection.send_str(json.dumps(message, default=str))
        answer = await self._connection.receive()
        if answer.type is not aiohttp.WSMsgType.TEXT:
            raise Unavailable(f"{self._name} closed the connection")
        try:
            return json.loads(answer.data)
        except ValueError:
            raise HttpError(f"{self._name} sent a message that is not JSON") from None

    async def close(self) -> None:
        await self._connection.close()


class HttpClient:
    """Sends requests while it is entered. It follows no redirect with a key or a body."""

    def __init__(
        self, *, most_bytes: int, key: str | None = None, at_once: int | None = None, direct: bool = False
    ) -> None:
        """Takes the longest reply, the bearer token, and the most requests that may be open.

        Requests go through the proxy that the environment names, unless they are `direct` or to this machine.
        """
        self._most_bytes = most_bytes
        self._key = key
        self._turn = asyncio.Semaphore(at_once) if at_once else contextlib.nullcontext()
        self._direct = direct

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def closed(self) -> bool:
        return self._session.closed

    async def close(self) -> None:
        """Makes each open request raise Unavailable."""
        await self._session.close()

    async def call(self, method: str, url: str, *, name: str, seconds: float | None, json: Any = None) -> bytes:
        """Returns the body of a successful reply, and raises for any other."""
        reply = await self.send(method, url, name=name, seconds=seconds, json=json)
        return self.body_of(reply, name)

    async def download(self, url: str, *, name: str, seconds: float) -> bytes:
        """Returns the file at the URL, or at the end of its redirects. It sends no key."""
        for _ in range(_MOST_REDIRECTS + 1):
            reply = await self.send("GET", url, name=name, seconds=seconds, with_key=False)
            if not reply.redirect:
                return self.body_of(reply, name)
            url = reply.redirect
        raise HttpError(f"{name} redirects over {_MOST_REDIRECTS} times")

    async def send(
        self,
        method: str,
        url: str,
        *,
        name: str,
        seconds: float | None,
        json: Any = None,
        with_key: bool = True,
        on_line: LineListener | None = None,
    ) -> Reply:
        """Returns the reply, whatever its status. `seconds` is None only where the caller bounds the wait itself.

        With `on_line`, a successful reply's whole lines go there as they arrive, and are left out of its body.
        """
        headers = {"Authorization": f"Bearer {self._key}"} if self._key and with_key else {}
        time_limit = clock.timeout(seconds) if seconds else contextlib.nullcontext()
        try:
            async with self._turn, time_limit:  # the wait for a turn does not count
                return await self._exchange(method, url, name, headers, json, on_line)
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise HttpError(f"{name} has a malformed URL") from None
        except aiohttp.ClientError as error:
            kind = _kind_of(error)
            cause = self._shown(_ANY_URL.sub("[the URL]", str(error)))
            raise kind(f"{name} gave no answer: {type(error).__name__}: {cause}") from None
        except TimeoutError:
            raise Unavailable(f"{name} gave no answer in {seconds:g} s") from None
        except ValueError:  # its text would quote the URL or the key
            raise HttpError(f"{name} has a malformed URL or key") from None

    async def connect(self, url: str, *, name: str) -> WebSocket:
        """Opens a WebSocket at an http or https URL. It sends no key, and the caller bounds the wait."""
        proxy = None if self._direct else _proxy_for(yarl.URL(url))
        try:
            connection = await self._session.ws_connect(url, proxy=proxy, max_msg_size=self._most_bytes)
        except aiohttp.ClientError as error:
            cause = self._shown(_ANY_URL.sub("[the URL]", str(error)))
            raise Unavailable(f"{name} gave no answer: {type(error).__name__}: {cause}") from None
        return WebSocket(connection, name)

    def body_of(self, reply: Reply, name: str) -> bytes:
        """Returns the body of a successful reply, and raises for any other."""
        if 200 <= reply.status < 300:
            return reply.body
        kind = Unavailable if reply.status == 429 or reply.status >= 500 else HttpError
        text = self._shown(reply.body.decode(errors="replace"))
        raise kind(f"{name} answered {reply.status}: {text}", reply.status)

    async def _exchange(
        self, method: str, url: str, name: str, headers: dict[str, str], json: Any, on_line: LineListener | None
    ) -> Reply:
        address = yarl.URL(url, encoded="%" in url)  # escaping a signed URL anew would break its signature
        proxy = None if self._direct else _proxy_for(address)
        request = self._session.request(method, address, headers=headers, json=json, proxy=proxy, allow_redirects=False)
        async with request as response:
            pieces: list[bytes] = []
            length = 0
            async for piece in response.content.iter_any():
                pieces.append(piece)
                length += len(piece)
                if on_line and response.status == 200 and b"\n" in piece:
                    *lines, rest = b"".join(pieces).split(b"\n")
                    pieces = [rest]
                    length = len(rest)
                    for line in lines:
                        on_line(line)
                if length > self._most_bytes:
                    raise HttpError(f"{name} sent over the limit of {self._most_bytes / 2**20:g} MiB")
        location = response.headers.get("Location") if 300 <= response.status < 400 else None
        return Reply(response.status, b"".join(pieces), urljoin(url, location) if location else None)

    def _shown(self, text: str) -> str:
        if self._key:  # some servers repeat a wrong one
            text = text.replace(self._key, "[the key]")
        return shorten(masked(text), _SHOWN_CHARACTERS)


def _kind_of(error: aiohttp.ClientError) -> type[Unavailable]:
    if isinstance(error, aiohttp.ClientConnectorError):
        return CutOff if error.errno in _NO_WAY_THERE else Unreachable
    return CutOff if isinstance(error, aiohttp.ConnectionTimeoutError) else Unavailable


def _proxy_for(url: yarl.URL) -> str | None:
    """Reads http_proxy, https_proxy and no_proxy. aiohttp's `trust_env` would also send the passwords of ~/.netrc."""
    if is_loopback(url.host or "") or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
