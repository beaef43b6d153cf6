"""Checks each HTTP request's host, origin, token and body, and turns errors into JSON replies."""

import asyncio
import hmac
import logging
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from grpo.errors import InputError
from grpo.service import page
from grpo.storage.secret import is_loopback, reading_token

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


def guard(token: str, own_host: str, on_loopback: bool) -> Middleware:
    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        response: web.StreamResponse
        try:
            await _check(request, token, own_host, on_loopback)
            response = await handler(request)
        except web.HTTPException as error:
            response = _refusal(request, error)
        except InputError as error:  # a run's folder has gone, or was changed
            response = web.json_response({"error": str(error)}, status=500)
        except Exception as error:  # no request may end the training
            log.debug("A request failed.", exc_info=error)
            message = f"{type(error).__name__}; the traceback is in logs/run.log, or where `grpo dashboard` runs."
            response = web.json_response({"error": message}, status=500)
        if response.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        response.headers.update(_HEADERS)
        return response

    return guarded


def _refusal(request: web.Request, error: web.HTTPException) -> web.Response:
    if error.status == 401 and request.path == "/":
        # The page holds no data of the run, so it can serve as the form that asks for the token.
        return page.response(401)
    response = web.json_response({"error": error.text}, status=error.status)
    for methods in error.headers.getall("Allow", []):
        response.headers.add("Allow", methods)
    return response


async def _check(request: web.Request, token: str, own_host: str, on_loopback: bool) -> None:
    _check_host_and_origin(request, own_host, on_loopback)
    _check_token(request, token)
    if request.body_exists:
        await _check_body(request)


def _check_host_and_origin(request: web.Request, own_host: str, on_loopback: bool) -> None:
    host = request.headers.get("Host", "").lower()
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        raise web.HTTPBadRequest(text="The Host header is malformed.") from None
    # Any other name means DNS rebinding by a foreign page. An SSH tunnel changes only the port.
    if on_loopback and not is_loopback(name) and name != own_host.lower():
        raise web.HTTPForbidden(text="The Host header is foreign. Use localhost, or set service.host.")
    origin = request.headers.get("Origin", "").lower()
    if origin and origin not in (f"http://{host}", f"https://{host}"):
        raise web.HTTPForbidden(
            text="The Origin header is foreign: only this run's own page may call it from a browser."
        )


def _check_token(request: web.Request, token: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    bearer = given if scheme.lower() == "bearer" else ""
    if _is_same(bearer, token):
        return
    if request.method in ("GET", "HEAD"):
        for_reading = reading_token(token)
        in_the_link = request.query.get("token", "")
        if request.path == "/healthz" or _is_same(bearer, for_reading) or _is_same(in_the_link, for_reading):
            return
    raise web.HTTPUnauthorized(text="Send the file `token` of the run folder, as: Authorization: Bearer TOKEN")


def _is_same(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), token.encode())


async def _check_body(request: web.Request) -> None:
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            body = await request.read()  # past BODY_BYTES, aiohttp raises a 413
    except (OSError, web.RequestPayloadError):  # a time-out is an OSError too
        raise web.HTTPBadRequest(text="The request's body did not arrive whole.") from None
    if body.strip() not in (b"", b"{}"):
        raise web.HTTPBadRequest(text="No route takes a body. Send none, or {}.")
