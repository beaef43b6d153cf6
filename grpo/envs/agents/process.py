"""Runs the users' agent, one episode at a time, in a process that launcher.py has forked."""

import faulthandler
import json
import os
import random
import selectors
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from grpo.errors import InputError, how_it_ended, shorten
from grpo.rewards.calling import accepted, score
from grpo.sandbox import folders
from grpo.sandbox.confinement import narrow_to, with_advice
from grpo.supervisor.keeper import adopt_orphans, kill_descendants
from grpo.workers import user_code
from grpo.workers.wire import SHOW_STACK, BadResult, Outcome
from grpo.workers.worker import failed, maybe_await, without_a_loop

_OF_THE_ENDPOINT = ("base_url", "api_key", "model")
_TAIL_BYTES = 64_000

Agent = Callable[[dict[str, Any]], Any]


class CommandFailed(Exception):
    """Says that an agent's command has ended with an error."""


def function_agent(use: str, args: dict[str, Any], columns: list[str]) -> Agent:
    function = user_code.load(use)
    offered = list(dict.fromkeys([*_OF_THE_ENDPOINT, "prompt", "seed", "workdir", *columns]))
    names = accepted(function, args, offered)
    if not {"base_url", "api_key"} <= set(names):
        raise InputError("it must take `base_url` and `api_key`, and give them to its client.")

    def run(inputs: dict[str, Any]) -> Any:
        result = function(**{name: inputs[name] for name in names}, **args)
        return without_a_loop(maybe_await(result))

    return run


def command_agent(command: list[str]) -> Agent:
    if not shutil.which(command[0]):
        raise InputError(f"there is no program {command[0]}. Install it, or give its path in agent.command.")

    def run(inputs: dict[str, Any]) -> Any:
        environment = os.environ | {f"OPENAI_{name.upper()}": inputs.pop(name) for name in _OF_THE_ENDPOINT}
        with tempfile.TemporaryFile() as row:
            row.write(json.dumps(inputs, default=str).encode() + b"\n")
            row.seek(0)
            pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            with subprocess.Popen(command, stdin=row, env=environment, **pipes) as child:  # noqa: TID251 (in a worker)
                output, errors = _tails(child)
        if code := child.returncode:
            raise CommandFailed(f"it {how_it_ended(code)}. Its standard error ended with:\n{errors[-2000:].rstrip()}")
        return _printed_reward(output)

    return run


def _printed_reward(output: str) -> Any:
    """Returns the number or the JSON object on the output's last line, or None if that line holds anything else."""
    last_line = output.rstrip().rpartition("\n")[2]
    try:
        value = json.loads(last_line)
    except ValueError:
        return None
    return value if type(value) in (int, float, dict) else None  # `isinstance` would take a bool for an int


def _tails(child: subprocess.Popen[bytes]) -> list[str]:  # noqa: TID251
    """Copies the command's output to the log, and returns its ends. A child that it leaves may hold the pipes open."""
    tails = {pipe.fileno(): b"" for pipe in (child.stdout, child.stderr) if pipe}
    with selectors.DefaultSelector() as selector:
        for pipe in tails:
            selector.register(pipe, selectors.EVENT_READ)
        while selector.get_map():
            if child.poll() is not None:
                kill_descendants()
            for key, _ in selector.select(0.05):
                data = os.read(key.fd, _TAIL_BYTES)
                if not data:
                    selector.unregister(key.fd)
                sys.stdout.buffer.write(data)
                tails[key.fd] = (tails[key.fd] + data)[-_TAIL_BYTES:]
    return [tail.decode(errors="replace") for tail in tails.values()]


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
            outcome = Outcome("returned", _rewards(agents[number](inputs | {"workdir": workdir})))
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


def _rewards(result: Any) -> dict[str, float | None]:
    def refusal(what: str) -> BadResult:
        return BadResult(f"returned {what}. It must return None, a finite number, or a dict of such numbers by name.")

    if result is None:
        return {}
    named = result if isinstance(result, Mapping) else {"agent": result}
    return {shorten(str(name), 100): score(value, refusal) for name, value in named.items()}
