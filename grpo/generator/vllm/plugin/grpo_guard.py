"""Loads inside vLLM's API server, through --middleware: every route but /health needs the run's token."""

import hmac
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]

# Read on import, so that a server without its token does not start.
_TOKEN = Path(os.environ["GRPO_TOKEN_FILE"]).read_bytes().strip()
if len(_TOKEN) < 16:
    raise ValueError("The token in GRPO_TOKEN_FILE is too short to be a secret. Write 16 characters or more.")


class Guard:
    """Wraps vLLM's ASGI application, and refuses each request that lacks the token."""

    def __init__(self, app: Callable[[Message, Any, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] == "lifespan" or _may_pass(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": [(b"www-authenticate", b"Bearer")]})
            await send({"type": "http.response.body", "body": b"This server needs its run's token."})


def _may_pass(scope: Message) -> bool:
    if (scope.get("method"), scope["path"]) == ("GET", "/health"):
        return True
    authorization = dict(scope["headers"]).get(b"authorization", b"")
    return hmac.compare_digest(authorization, b"Bearer " + _TOKEN)
