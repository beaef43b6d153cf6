"""Describes the users' functions to the model, and calls them for it. This runs in the workers."""

import inspect
import json
import re
import sys
import time
import traceback
from collections.abc import Callable
from types import MethodType
from typing import Any

import pydantic

from grpo.config import EnvironmentConfig
from grpo.envs.mcp_server import McpServer, ServerLost
from grpo.envs.step import Abilities, Call, Step, message_of
from grpo.errors import InputError, did_you_mean, shorten
from grpo.images.decoding import observed
from grpo.sandbox.confinement import with_advice
from grpo.workers import user_code
from grpo.workers.worker import Service, is_async, maybe_await

_LONGEST_ERROR = 500
# Google's style of docstring, which transformers reads too.
_SECTION = re.compile(r"^(?:Args|Arguments|Returns|Raises):", re.MULTILINE)

_servers: dict[tuple[str, float], McpServer] = {}


class Tools(Service):
    """Holds an environment's tools: functions, those of MCP servers, and any methods of its class."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self._tools: dict[str, Callable[..., Any]] = {}
        self._methods: set[str] = set()  # these take the episode's instance first
        self.is_async = True
        self.metadata = Abilities([])
        for use in config.tools:
            name = use.rpartition(":")[2]
            function = user_code.load(use)
            if not inspect.isroutine(function):
                raise InputError(f"the tool {name} is no function. Name a def or an async def.")
            self.add(name, function)
        self._servers = [_shared_server(target, config.timeout) for target in config.mcp]
        for server in self._servers:
            for schema, function in server.tools():
                self._register(schema, function)

    def add(self, name: str, function: Callable[..., Any]) -> None:
        """Adds a function, or a method that is bound to its class in place of an instance."""
        unbound = function
        if isinstance(function, MethodType) and getattr(function.__self__, name, None) is function.__func__:
            unbound = function.__func__
            self._methods.add(name)
        try:
            schema = _schema(name, function)
            self._register(schema, pydantic.validate_call(unbound))
        except (pydantic.PydanticUserError, NameError) as error:
            cause = str(error).partition(". ")[0].splitlines()[0]
            raise InputError(
                f"the tool {name} can't be described: {cause}. Give it arguments that JSON has."
            ) from error
        self.is_async &= is_async(function)

    def _register(self, schema: dict[str, Any], function: Callable[..., Any]) -> None:
        name = schema["name"]
        if name in self._tools:
            raise InputError(f"two tools are called {name}. Rename one.")
        self._tools[name] = function
        self.metadata.tools.append({"type": "function", "function": schema})

    async def answer(self, request: list[Call], instance: Any = None) -> Step:
        began = time.monotonic()
        messages = []
        errors = 0
        for call in request:
            worked, given = await self._call(call, instance)
            if not worked:
                errors += 1
                given = f"Error: {shorten(str(given), _LONGEST_ERROR)}"
            messages.append(message_of("tool", given))
        return Step(messages, tool_errors=errors, seconds=time.monotonic() - began)

    async def close(self) -> None:
        for server in self._servers:
            server.close()

    async def _call(self, call: Call, instance: Any) -> tuple[bool, str | dict[str, Any]]:
        """Returns whether the call worked, and its text, or its content if that has images."""
        if call.fault:
            return False, call.fault
        if call.name not in self._tools:
            return False, f"there is no tool {shorten(call.name, 60)}. {did_you_mean(call.name[:60], self._tools)}"
        positional = [instance] if call.name in self._methods else []
        try:
            result = await maybe_await(self._tools[call.name](*positional, **call.arguments))
            if content := observed(result):
                return True, content
            return True, result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except ServerLost:  # which is not the model's doing
            raise
        except pydantic.ValidationError as error:
            return False, _describe_invalid(error)
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the model is told, and the log has the rest)
            print(with_advice(traceback.format_exc()), file=sys.stderr)
            return False, f"{type(error).__name__}: {error}"


def _describe_invalid(error: pydantic.ValidationError) -> str:
    faults = []
    for fault in error.errors():
        argument = ".".join(map(str, fault["loc"]))
        faults.append(f"{argument}: {fault['msg']}")
    return "; ".join(faults)


def _shared_server(target: str | list[str], timeout: float) -> McpServer:
    """Returns this worker's one connection to the server, however many tasks name it."""
    return _servers.setdefault((repr(target), timeout), McpServer(target, timeout))


def _schema(name: str, function: Any) -> dict[str, Any]:
    """Describes a tool as transformers' get_json_schema does, whose import would bring torch into each worker."""
    docstring = inspect.getdoc(function)
    if not docstring:
        raise InputError(f"the tool {name} has no docstring. Write one: it tells the model what the tool is for.")
    if any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in inspect.signature(function).parameters.values()):
        raise InputError(f"the tool {name} takes arguments by position only. Let it take each by name.")
    parameters = pydantic.TypeAdapter(function).json_schema()
    parameters.pop("additionalProperties", None)
    summary, *sections = _SECTION.split(docstring)
    for argument, schema in parameters["properties"].items():
        schema.pop("title", None)
        # An argument's entry is `name (type): text`, and goes on in the lines that are indented further.
        entry = rf"^( +){re.escape(argument)}(?: \(.*?\))?:(.*(?:\n\1 +\S.*)*)"
        if found := re.search(entry, "".join(sections), re.MULTILINE):
            schema["description"] = " ".join(found[2].split())
    return {"name": name, "description": summary.strip(), "parameters": parameters}
