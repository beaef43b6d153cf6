"""Holds the instances of the users' environment, one for each episode. This runs in the workers."""

import asyncio
import contextlib
import inspect
import itertools
import json
import random
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import Any

from grpo.config import EnvironmentConfig
from grpo.envs.step import Action, Close, Step, StepRequest, as_text, message_of
from grpo.envs.tool_worker import Tools
from grpo.errors import InputError, shorten
from grpo.images.decoding import for_users, observed
from grpo.rewards.calling import accepted, score
from grpo.sandbox import folders
from grpo.types import Attributes, Chat
from grpo.workers import user_code
from grpo.workers.wire import BadResult, StateLost
from grpo.workers.worker import Service, is_async, maybe_await

_MESSAGES = "images or messages with the role system, user or tool"
_MOST_PIECES = 10_000  # of an attribute's JSON; a larger one, such as a data set, is not copied for the rewards


class Instances(Service):
    """Makes an instance of the users' class for each episode, and calls its methods for the run."""

    holds_state = True

    def __init__(self, config: EnvironmentConfig, columns: list[str]) -> None:
        use = config.use or ""
        self._class = user_code.load(use)
        self._args = config.args
        if not inspect.isclass(self._class):
            raise InputError(f"{use} is no class. Name one with `reset` and `step`, or list functions in `tools`.")
        if not callable(getattr(self._class, "reset", None)):
            raise InputError(f"{use} has no method `reset`. Give it `reset(self, **columns)`.")
        accepted(self._class, self._args, [])
        offered = list(dict.fromkeys(["prompt", "seed", "workdir", *columns]))
        self._accepted = accepted(_bound(self._class, "reset"), {}, offered)
        self._tools = Tools(config)
        has_step = _has_step(self._class)
        tool_methods = [] if has_step else _tool_names(self._class)
        for name in tool_methods:
            self._tools.add(name, _bound(self._class, name))
        if not has_step and not self._tools.metadata.tools:
            raise InputError(f"{use} has no method `step`. Give it `step(self, text)`, or methods that are tools.")
        self.is_async = self._tools.is_async and (not has_step or is_async(_bound(self._class, "step")))
        has_reward = has_step or hasattr(self._class, "get_reward")
        self.metadata = replace(self._tools.metadata, has_step=has_step, has_reward=has_reward)
        self._close_is_a_tool = "close" in tool_methods
        self._instances: dict[int, Any] = {}
        self._workdirs: dict[int, str] = {}
        self._busy: dict[int, asyncio.Task[Any]] = {}

    async def answer(self, request: StepRequest | Close) -> Step | None:
        if isinstance(request, Close):
            await self._close(request.episode)
            return None
        task = asyncio.current_task() if self.is_async else None  # other code runs without an event loop
        if task:
            self._busy[request.episode] = task
        try:
            if request.episode not in self._instances:
                await self._replay(request)
            return await self._run_turn(request, len(request.steps))
        finally:
            self._busy.pop(request.episode, None)

    async def close(self) -> None:
        for episode in list(self._instances):
            try:
                await self._close(episode)
            except Exception:  # noqa: BLE001 (the others still need closing, and only the log is left to tell)
                traceback.print_exc()
        await self._tools.close()

    async def _replay(self, request: StepRequest) -> None:
        for turn, expected in enumerate(request.steps):
            if await self._run_turn(request, turn) != expected:
                raise StateLost("Its worker was replaced, and the new instance did not repeat the earlier answers.")

    async def _run_turn(self, request: StepRequest, turn: int) -> Step:
        random.seed(f"{request.seed}/{turn}")
        began = time.monotonic()
        if not turn:
            instance = self._class(**self._args)
            self._instances[request.episode] = instance
            offered = request.inputs
            if "workdir" in self._accepted and "workdir" not in offered:
                self._workdirs[request.episode] = tempfile.mkdtemp(prefix="episode-")
                offered = offered | {"workdir": self._workdirs[request.episode]}
            inputs = for_users({name: offered[name] for name in self._accepted})
            step = _opening(await maybe_await(instance.reset(**inputs)))
        else:
            step = await self._act(self._instances[request.episode], request.actions[turn - 1])
        return replace(step, seconds=time.monotonic() - began)

    async def _act(self, instance: Any, action: Action) -> Step:
        if isinstance(action, str):
            return _checked(await maybe_await(instance.step(action)))
        if action:
            return await self._tools.answer(action, instance)
        result = await maybe_await(instance.get_reward()) if self.metadata.has_reward else None
        reward = score(result, lambda what: BadResult(f"returned {what} from `get_reward`. Return a finite number."))
        return Step([], reward, attributes=_attributes(instance))

    async def _close(self, episode: int) -> None:
        if task := self._busy.get(episode):  # the run gave the episode up in the middle of a call
            task.cancel()
            await asyncio.wait([task])
        instance = self._instances.pop(episode, None)
        close = getattr(instance, "close", None)
        try:
            if close and not self._close_is_a_tool:
                await maybe_await(close())
        finally:
            if episode in self._workdirs:
                folders.remove(Path(self._workdirs.pop(episode)))


def _bound(environment: type, name: str) -> Callable[..., Any]:
    """Returns the method without its `self`, for inspection. Making an instance could have side effects."""
    method: Callable[..., Any] = getattr(environment, name)
    return MethodType(method, environment) if inspect.isfunction(inspect.getattr_static(environment, name)) else method


def _has_step(environment: type) -> bool:
    """Tells a class that reads the model's turns from a class of tools, one of which may be called `step` too."""
    if not callable(getattr(environment, "step", None)):
        return False
    signature = inspect.signature(_bound(environment, "step"))
    if signature.return_annotation in (str, "str"):
        return False
    try:
        signature.bind("text")
    except TypeError as error:
        raise InputError(
            f"its `step` can't be called with the model's text: {error}. Write `step(self, text)`, "
            "or if it is a tool, say that it returns `str`."
        ) from None
    return True


def _tool_names(environment: type) -> list[str]:
    """Returns the public methods, as TRL does, but for a `close` that takes no arguments."""
    names = [name for name, _ in inspect.getmembers(environment, inspect.isfunction) if not name.startswith("_")]
    not_tools = ["reset", "get_reward"]
    if "close" in names and not inspect.signature(_bound(environment, "close")).parameters:
        not_tools.append("close")
    return [name for name in names if name not in not_tools]


def _attributes(instance: Any) -> Attributes:
    """Copies what JSON can hold, since the run can't unpickle the users' own classes."""
    copied = {}
    for name, value in getattr(instance, "__dict__", {}).items():
        with contextlib.suppress(TypeError, ValueError, RecursionError):  # a reward that asks for it is told
            pieces = json.JSONEncoder().iterencode(list(value) if isinstance(value, set) else value)
            copied[name] = json.loads("".join(itertools.islice(pieces, _MOST_PIECES)))
    return Attributes(**copied)


def _messages(given: Any) -> Chat | None:
    """Returns an observation as messages, or None if it is none."""
    if shown := observed(given):
        return [message_of("user", shown)]
    if isinstance(given, str):
        return [message_of("user", given)]
    listed = given if isinstance(given, list) else [given]
    messages = []
    for message in listed:
        match message:
            case {"role": "system" | "user" | "tool" as role, "content": str(content)}:
                messages.append(message_of(role, content))
            case {"role": "user" | "tool" as role, "content": parts} if shown := observed(parts):
                messages.append(message_of(role, shown))
            case _:
                return None
    return messages or None


def _opening(result: Any) -> Step:
    if isinstance(result, str | None):
        return Step(as_text(result or ""))
    messages = _messages(result)
    if not messages:
        raise BadResult(
            f"returned {shorten(repr(result), 80)} from `reset`, which must return None, text, {_MESSAGES}."
        )
    return Step(messages)


def _checked(result: Any) -> Step:
    def refusal(what: str) -> BadResult:
        return BadResult(
            f"returned {what} from `step`, which must return (observation, reward, done): text, {_MESSAGES}, "
            "a finite number, and True or False. Once it is done, the observation may be None."
        )

    if not isinstance(result, tuple | list) or len(result) != 3 or result[2] not in (True, False):
        raise refusal(shorten(repr(result), 80))
    observation, reward, done = result
    messages = [] if done else _messages(observation)
    if messages is None:
        raise refusal(f"{shorten(repr(observation), 80)} as an observation")
    number = score(reward, refusal)
    if number is None:
        raise refusal(f"{reward} as a score")
    return Step(messages, number)
