"""Holds the instances of the users' environment, one for each episode. This runs in the workers."""

import asyncio
import inspect
import random
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from grpo.errors import InputError, shorten
from grpo.rewards.calling import accepted, score
from grpo.workers import user_code
from grpo.workers.wire import BadResult, StateLost
from grpo.workers.worker import Service, is_async, maybe_await


@dataclass(frozen=True)
class Step:
    """Holds what the users' code answered to one turn of the model, or to `reset`."""

    observations: list[str]  # one, or one for each call of a tool
    reward: float = 0.0
    done: bool = False
    tool_errors: int = 0
    seconds: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class StepRequest:
    """Asks for an episode's next step. It has the whole history, so that a new worker can replay the episode."""

    episode: int
    seed: int
    inputs: dict[str, Any]  # for `reset`
    actions: list[str]  # the last is new
    steps: list[Step]  # the answers to `reset` and to the earlier actions


@dataclass(frozen=True)
class Close:
    episode: int


def as_text(value: str) -> str:
    """Replaces lone surrogates, as in a file name that is not UTF-8, on which the tokenizer would raise."""
    return value.encode(errors="replace").decode()


class Instances(Service):
    holds_state = True

    def __init__(self, use: str, args: dict[str, Any], columns: list[str]) -> None:
        self._class, self._args = user_code.load(use), args
        if not inspect.isclass(self._class):
            raise InputError(f"{use} is no class. Name one with `reset` and `step`, or list functions in `tools`.")
        for method in ("reset", "step"):
            if not callable(getattr(self._class, method, None)):
                raise InputError(
                    f"{use} has no method `{method}`. Give it `reset(self, **columns)` and `step(self, text)`."
                )
        accepted(self._class, args, [])
        self._accepted = accepted(_bound(self._class, "reset"), {}, list(dict.fromkeys(["prompt", "seed", *columns])))
        try:
            inspect.signature(_bound(self._class, "step")).bind("text")
        except TypeError as error:
            raise InputError(
                f"its `step` can't be called with the model's text: {error}. Write `step(self, text)`."
            ) from None
        self.is_async = is_async(_bound(self._class, "step"))
        self._instances: dict[int, Any] = {}
        self._busy: dict[int, asyncio.Task[Any]] = {}

    async def answer(self, request: StepRequest | Close) -> Step | None:
        if isinstance(request, Close):
            await self._close(request.episode)
            return None
        if self.is_async and (task := asyncio.current_task()):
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

    async def _replay(self, request: StepRequest) -> None:
        for turn, expected in enumerate(request.steps):
            if await self._run_turn(request, turn) != expected:
                raise StateLost("Its worker was replaced, and the new instance did not repeat the earlier answers.")

    async def _run_turn(self, request: StepRequest, turn: int) -> Step:
        random.seed(f"{request.seed}/{turn}")
        began = time.monotonic()
        if turn:
            result = await maybe_await(self._instances[request.episode].step(request.actions[turn - 1]))
            return Step(*_checked(result), seconds=time.monotonic() - began)
        instance = self._instances[request.episode] = self._class(**self._args)
        opening = await maybe_await(instance.reset(**{name: request.inputs[name] for name in self._accepted}))
        if not isinstance(opening, str | None):
            raise BadResult(f"returned {shorten(repr(opening), 80)} from `reset`, which must return text or None.")
        return Step([as_text(opening or "")], seconds=time.monotonic() - began)

    async def _close(self, episode: int) -> None:
        if task := self._busy.get(episode):  # the run gave the episode up in the middle of a call
            task.cancel()
            await asyncio.wait([task])
        if close := getattr(self._instances.pop(episode, None), "close", None):
            await maybe_await(close())


def _bound(environment: type, name: str) -> Callable[..., Any]:
    """Returns the method without its `self`, for inspection. Making an instance could have side effects."""
    method: Callable[..., Any] = getattr(environment, name)
    return MethodType(method, environment) if inspect.isfunction(inspect.getattr_static(environment, name)) else method


def _checked(result: Any) -> tuple[list[str], float, bool]:
    def refusal(what: str) -> BadResult:
        return BadResult(
            f"returned {what} from `step`, which must return (observation, reward, done): "
            "text, a finite number, and True or False. Once it is done, the observation may be None."
        )

    if not isinstance(result, tuple | list) or len(result) != 3 or result[2] not in (True, False):
        raise refusal(shorten(repr(result), 80))
    observation, reward, done = result
    if not isinstance(observation, str) and not done:
        raise refusal(f"{shorten(repr(observation), 80)} as an observation")
    if (number := score(reward, refusal)) is None:
        raise refusal(f"{reward} as a score")
    return [] if done else [as_text(observation)], number, bool(done)
