"""Describes the users' functions to the model, and calls them for it. This runs in the workers."""

import inspect
import json
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pydantic

from grpo.envs.class_worker import Step, as_text
from grpo.errors import InputError, did_you_mean, shorten
from grpo.workers import user_code
from grpo.workers.worker import Service, is_async, maybe_await

_LONGEST_ERROR = 500
# Google's style of docstring, which transformers reads too.
_SECTION = re.compile(r"^(?:Args|Arguments|Returns|Raises):", re.MULTILINE)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str = ""  # why it could not be read


class Tools(Service):
    def __init__(self, uses: list[str]) -> None:
        self._tools: dict[str, Callable[..., Any]] = {}
        self.is_async, self.metadata = True, []
        for use in uses:
            name, function = use.rpartition(":")[2], user_code.load(use)
            if name in self._tools:
                raise InputError(f"two tools are called {name}. Rename one.")
            if not inspect.isroutine(function):
                raise InputError(f"the tool {name} is no function. Name a def or an async def.")
            try:
                self.metadata.append(_schema(name, function))
                self._tools[name] = pydantic.validate_call(function)
            except (pydantic.PydanticUserError, NameError) as error:
                cause = str(error).partition(". ")[0].splitlines()[0]
                raise InputError(
                    f"the tool {name} can't be described: {cause}. Give it arguments that JSON has."
                ) from error
            self.is_async &= is_async(function)

    async def answer(self, request: list[Call]) -> Step:
        began = time.monotonic()
        results = [await self._call(call) for call in request]
        texts = [text if worked else f"Error: {shorten(text, _LONGEST_ERROR)}" for worked, text in results]
        errors = sum(not worked for worked, _ in results)
        return Step(list(map(as_text, texts)), tool_errors=errors, seconds=time.monotonic() - began)

    async def _call(self, call: Call) -> tuple[bool, str]:
        if call.fault:
            return False, call.fault
        if call.name not in self._tools:
            return False, f"there is no tool {shorten(call.name, 60)}. {did_you_mean(call.name[:60], self._tools)}"
        try:
            result = await maybe_await(self._tools[call.name](**call.arguments))
            return True, result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except pydantic.ValidationError as error:
            return False, "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the model is told, and the log has the rest)
            traceback.print_exc()
            return False, f"{type(error).__name__}: {error}"


def _schema(name: str, function: Any) -> dict[str, Any]:
    """Describes a tool as transformers' get_json_schema does, whose import would bring torch into each worker."""
    if not (docstring := inspect.getdoc(function)):
        raise InputError(f"the tool {name} has no docstring. Write one: it tells the model what the tool is for.")
    if any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in inspect.signature(function).parameters.values()):
        raise InputError(f"the tool {name} takes arguments by position only. Let it take each by name.")
    parameters = pydantic.TypeAdapter(function).json_schema()
    parameters.pop("additionalProperties", None)
    summary, *sections = _SECTION.split(docstring)
    for argument, schema in parameters["properties"].items():
        schema.pop("title", None)
        entry = rf"^( +){re.escape(argument)}(?: \(.*?\))?:(.*(?:\n\1 +\S.*)*)"
        if found := re.search(entry, "".join(sections), re.MULTILINE):
            schema["description"] = " ".join(found[2].split())
    return {"type": "function", "function": {"name": name, "description": summary.strip(), "parameters": parameters}}
