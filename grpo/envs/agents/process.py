"""Runs the users' agent, one episode at a time, in a process that launcher.py has forked."""

import faulthandler
import inspect
import os
import random
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from grpo.errors import InputError, shorten
from grpo.rewards.calling import accepted, score
from grpo.sandbox import folders
from grpo.sandbox.confinement import narrow_to, with_advice
from grpo.supervisor.keeper import adopt_orphans, kill_descendants
from grpo.workers import user_code
from grpo.workers.wire import SHOW_STACK, BadResult, Outcome
from grpo.workers.worker import failed, is_async, maybe_await, without_a_loop

OF_THE_ENDPOINT = ("base_url", "api_key", "model")
_HOW_TO_GET_A_KEY = (
    "Each episode has a key of its own, so make the policy's client inside the function, with the `base_url` and the "
    "`api_key` that it gets. Or run a script as `agent.command`, which finds them in the usual variables."
)


@dataclass(frozen=True)
class Agent:
    """Holds a function or a command that has been loaded."""

    call: Callable[[dict[str, Any]], Any]  # takes an episode's inputs
    is_async: bool = False
    globals: dict[str, Any] = field(default_factory=dict)  # of the function's module


class CommandFailed(Exception):
    """Says that an agent's command has ended with an error."""


def function_agent(use: str, args: dict[str, Any], columns: list[str]) -> Agent:
    try:
        function = user_code.load(use)
    except InputError as error:
        if "api_key" not in str(error.__cause__).lower():
            raise
        raise InputError(f"{error} {_HOW_TO_GET_A_KEY}") from error
    offered = list(dict.fromkeys([*OF_THE_ENDPOINT, "prompt", "seed", "workdir", *columns]))
    names = accepted(function, args, offered)
    if not {"base_url", "api_key"} <= set(names):
        raise InputError(f"it must take `base_url` and `api_key`. {_HOW_TO_GET_A_KEY}")

    def call(inputs: dict[str, Any]) -> Any:
        return function(**{name: inputs[name] for name in names}, **args)

    return Agent(call, is_async(function), getattr(inspect.unwrap(function), "__globals__", {}))


def serve(agents: list[Agent], channel: Connection, folder: Path) -> None:
    """Answers each episode's inputs with an Outcome, whose value is the agent's rewards by name.

    The process may write only to the folder, which is emptied after each episode.
    """
    narrow_to(folder)
    project = Path.cwd()
    adopt_orphans()
    faulthandler.register(SHOW_STACK)
    os.register_at_fork(after_in_child=channel.close)  # or the launcher would not see this process die
    while True:
        number, inputs = channel.recv()
        random.seed(inputs["seed"])
        workdir = tempfile.mkdtemp(prefix="episode-", dir=folder)
        os.environ["TMPDIR"] = workdir
        tempfile.tempdir = workdir
        try:
            result = agents[number].call(inputs | {"workdir": workdir})
            outcome = Outcome("returned", named_rewards(without_a_loop(maybe_await(result))))
        except CommandFailed as error:
            outcome = Outcome("died", detail=with_advice(f"Its command failed: {error}"))
        except BaseException as error:  # noqa: BLE001 (reported to the run; it may be a SystemExit)
            outcome = failed(error)
        if channel.closed:  # this is a fork of the agent's
            return
        kill_descendants()
        os.chdir(project)
        folders.empty(folder)
        channel.send(outcome)


def named_rewards(result: Any) -> dict[str, float | None]:
    def refusal(what: str) -> BadResult:
        return BadResult(f"returned {what}. It must return None, a finite number, or a dict of such numbers by name.")

    if result is None:
        return {}
    named = result if isinstance(result, Mapping) else {"agent": result}
    return {shorten(str(name), 100): score(value, refusal) for name, value in named.items()}
