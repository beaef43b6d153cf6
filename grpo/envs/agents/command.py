"""Runs an agent that is a command, in the process of its episode."""

import json
import os
import selectors
import shutil
import subprocess
import sys
import tempfile
from typing import Any

from grpo.envs.agents.preloading import ForkedScript, can_be_forked
from grpo.envs.agents.process import OF_THE_ENDPOINT, Agent, CommandFailed
from grpo.errors import InputError, how_it_ended
from grpo.supervisor.keeper import kill_descendants

_TAIL_BYTES = 64_000

_Child = subprocess.Popen[bytes] | ForkedScript  # noqa: TID251 (in a worker)


def command_agent(command: list[str]) -> Agent:
    if not shutil.which(command[0]):
        raise InputError(f"there is no program {command[0]}. Install it, or give its path in agent.command.")
    is_forked = can_be_forked(command, _variables("", "", "").keys())
    start = ForkedScript if is_forked else subprocess.Popen  # noqa: TID251

    def call(inputs: dict[str, Any]) -> Any:
        environment = os.environ | _variables(*(inputs.pop(name) for name in OF_THE_ENDPOINT))
        output_pipe, stdout = os.pipe()
        error_pipe, stderr = os.pipe()
        with os.fdopen(output_pipe, "rb"), os.fdopen(error_pipe, "rb"), tempfile.TemporaryFile() as row:
            row.write(json.dumps(inputs, default=str).encode() + b"\n")
            row.seek(0)
            with os.fdopen(stdout, "wb"), os.fdopen(stderr, "wb"):
                child = start(command, stdin=row.fileno(), stdout=stdout, stderr=stderr, env=environment)
            output, errors = _tails(child, [output_pipe, error_pipe])
        if code := child.wait():
            raise CommandFailed(f"it {how_it_ended(code)}. Its standard error ended with:\n{errors[-2000:].rstrip()}")
        return _printed_reward(output)

    return Agent(call)


def _variables(base_url: str, api_key: str, model: str) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_KEY": api_key,
        "OPENAI_MODEL": model,
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),  # its clients add that themselves
        "ANTHROPIC_API_KEY": api_key,
    }


def _printed_reward(output: str) -> Any:
    """Returns the number or the JSON object on the output's last line, or None if that line holds anything else."""
    last_line = output.rstrip().rpartition("\n")[2]
    try:
        value = json.loads(last_line)
    except ValueError:
        return None
    return value if type(value) in (int, float, dict) else None  # `isinstance` would take a bool for an int


def _tails(child: _Child, pipes: list[int]) -> list[str]:
    """Copies the command's output to the log, and returns its ends. A child that it leaves may hold the pipes open."""
    tails = dict.fromkeys(pipes, b"")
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
