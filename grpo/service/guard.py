"""Decides which HTTP requests are answered."""

import asyncio
import hmac
import logging
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from grpo.service import page
from grpo.storage.secret import is_loopback

log = logging.getLogger(__name__)

BODY_BYTES = 1024  # no route takes a body, but some clients can't post without one
_BODY_SECONDS = 10
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def guard(token: str, own_host: str, on_loopback: bool) -> Middleware:
    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        response: web.StreamResponse
        try:
            await _check(request, token, own_host, on_loopback)
            response = await handler(request)
        except Refusal as refusal:
            # The page holds nothing of the run. Here it is the form that asks for the token.
            form = refusal.status == 401 and request.path == "/"
            response = page.response(401) if form else _error(refusal.status, str(refusal))
        except web.HTTPException as error:
            response = _error(error.status, error.reason)
            response.headers.extend(("Allow", methods) for methods in error.headers.getall("Allow", []))
        except Exception as error:  # no request may end the training
            log.debug("A request failed.", exc_info=error)
            response = _error(500, f"{type(error).__name__}; logs/run.log has the traceback.")
        if response.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        response.headers.update(_HEADERS)
        return response

    return guarded


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)


async def _check(request: web.Request, token: str, own_host: str, on_loopback: bool) -> None:
    host = request.headers.get("Host", "").lower()
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        raise Refusal(400, "The Host header is malformed.") from None
    # Another name means a page elsewhere whose name was pointed at this machine. A tunnel changes only the port.
    if on_loopback and not is_loopback(name) and name != own_host.lower():
        raise Refusal(403, "The Host header is foreign. Use localhost, or set service.host.")
    if (origin := request.headers.get("Origin")) and origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise Refusal(403, "The Origin header is foreign: only this run's own page may call it from a browser.")
    reading = request.method in ("GET", "HEAD")
    if not reading or not (on_loopback or request.path == "/healthz"):
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
            raise Refusal(401, "Send the file `token` of the run folder, as: Authorization: Bearer TOKEN")
    if request.body_exists:
        await _check_body(request)


async def _check_body(request: web.Request) -> None:
    if (request.content_length or 0) > BODY_BYTES:
        raise Refusal(413, f"A request's body may have {BODY_BYTES} bytes at most.")
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            body = await request.read()
    except (OSError, web.RequestPayloadError):  # a time-out is an OSError too
        raise Refusal(400, "The request's body did not arrive whole.") from None
    if body.strip() not in (b"", b"{}"):
        raise Refusal(400, "No route takes a body. Send none, or {}.")
