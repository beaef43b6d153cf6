"""Calls the tools of an MCP server. This runs in the workers, each of which has a connection of its own."""

import asyncio
import base64
import contextlib
import json
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from grpo.errors import InputError
from grpo.images import Image
from grpo.workers.wire import ServiceLost

_MOST_PAGES = 100


class ServerLost(ServiceLost):
    """Drops an episode, where a tool's own error would only be shown to the model."""


class ToolError(Exception):
    """Carries an error that a server's tool has reported, for the model to read."""


class McpServer:
    """Holds one worker's connection to an MCP server, and connects again when that is lost."""

    def __init__(self, target: str | list[str], timeout: float) -> None:
        """Takes the server's URL, or the command that starts it."""
        self._target = target
        self._timeout = timeout
        self._stack = contextlib.ExitStack()
        self._name = target if isinstance(target, str) else shlex.join(target)
        self._client: Any = None
        self._portal: Any = None  # runs the client's coroutines on the connection's own thread

    def tools(self) -> Iterator[tuple[dict[str, Any], Callable[..., Any]]]:
        """Connects, and yields each tool's schema with a function that calls it."""
        try:
            listed = self._list_tools()
        except ImportError as error:
            raise InputError("`mcp` needs a library. Install it: pip install 'mcp>=2.4,<3'") from error
        except Exception as error:  # the library passes on the errors of any transport
            cure = "Check its address" if isinstance(self._target, str) else "Run that command to see why"
            raise InputError(f"the MCP server {self._name} does not answer: {_cause(error)}. {cure}.") from error
        if not listed:
            raise InputError(f"the MCP server {self._name} has no tools. Name another.")
        for tool in listed:
            schema = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            yield schema, partial(self._call, tool.name)

    def close(self) -> None:
        self._client = None
        self._stack.close()

    def _list_tools(self) -> list[Any]:
        client = self._connected()
        listed = []
        cursor = None
        for _ in range(_MOST_PAGES):
            page = self._portal.call(partial(client.list_tools, cursor=cursor))
            listed += page.tools
            cursor = page.next_cursor
            if not cursor:
                break
        return listed

    def _connected(self) -> Any:
        import mcp  # an extra
        from anyio.from_thread import start_blocking_portal

        if not self._client:
            self.close()
            target = self._target
            if isinstance(target, str):
                client = mcp.Client(target, read_timeout_seconds=self._timeout, keep_open_on_network_error=True)
            else:
                program = sys.executable if target[0] == "python" else target[0]
                command = mcp.StdioServerParameters(command=program, args=target[1:], env=dict(os.environ))
                client = mcp.Client(command, read_timeout_seconds=self._timeout)
            # The connection needs a loop that runs between calls too, so it gets a thread.
            self._portal = self._stack.enter_context(start_blocking_portal())
            self._client = self._stack.enter_context(self._portal.wrap_async_context_manager(client))
        return self._client

    async def _call(self, name: str, /, **arguments: Any) -> str | list[str | Image]:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError

        client = None
        try:
            client = self._connected()
            call = partial(client.call_tool, read_timeout_seconds=math.inf)  # environment.timeout bounds it
            result = await asyncio.wrap_future(self._portal.start_task_soon(call, name, arguments))
        except Exception as error:
            is_lost = not client or isinstance(error, ConnectionClosedError | SessionNotFoundError)
            if is_lost and self._client is client:
                self._client = None  # the next call connects again
            if is_lost or isinstance(error, RequestTimeoutError) or not isinstance(error, MCPError):
                raise ServerLost(f"The MCP server {self._name} did not answer: {_cause(error)}") from None
            raise
        return _content(result)


def _content(result: Any) -> str | list[str | Image]:
    """Returns a tool's result as text, or as texts and images. Raises ToolError if the result is an error."""
    texts = [getattr(part, "text", f"[{part.type}]") for part in result.content]
    is_only_structured = not texts and result.structured_content is not None
    whole = json.dumps(result.structured_content) if is_only_structured else "\n".join(texts)
    if result.is_error:
        raise ToolError(whole)
    if not any(part.type == "image" for part in result.content):
        return whole
    return [
        Image(base64.b64decode(part.data)) if part.type == "image" else text
        for part, text in zip(result.content, texts, strict=True)
    ]


def _cause(error: BaseException) -> str:
    if isinstance(error, ExceptionGroup):
        return _cause(error.exceptions[0])
    return str(error) or type(error).__name__
