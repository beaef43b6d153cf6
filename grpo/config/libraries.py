"""Declares the names and the arguments of the ready-made environments of other libraries."""

# ruff: noqa: RUF012 (pydantic copies a default)
import re
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError, model_validator

from grpo.config.fields import Count, Section, Text, Words
from grpo.errors import did_you_mean

S = TypeVar("S", bound=Section)

OPENENV = "openenv"  # a value of environment.use
VERIFIERS = "verifiers"  # a value of agent.use, and the path of that agent's data
REASONING_GYM = "reasoning-gym:"  # begins the path of one of its data sets
FREE_ARGUMENTS = {OPENENV: ("url", "command", "sessions"), VERIFIERS: ("python",)}  # they may change on resume

_PARTS_OF_A_PYTHON = ("bin", "lib", "lib64", "pyvenv.cfg")


class OpenEnvArgs(Section):
    """Names an OpenEnv server, and says how its episodes are played."""

    url: Text | None = None
    """The address of an OpenEnv server that is already running. Set either this or `command`."""

    command: Words = []
    """The command that starts the server. Write `{port}` where it takes the port to listen on."""

    sessions: Count | None = None
    """The most episodes that are played at once. Default: the server's own limit, up to 64."""

    reset: dict[str, Any] = {}
    """Extra arguments for the server's `reset`."""

    show: list[Text] = []
    """The fields of an observation that the model reads. Default: all except `metadata`."""

    @model_validator(mode="after")
    def _url_or_command(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("needs either `url`, a server's address, or `command`, which starts one. Give one of them")
        if self.url and not re.match(r"(http|ws)s?://", self.url):
            raise ValueError("`url` should begin with http:// or https://")
        if self.command and not any("{port}" in word for word in self.command):
            raise ValueError('`command` has no {port}. Tell the server where to listen, as in [..., --port, "{port}"]')
        return self


class VerifiersArgs(Section):
    """Names an environment of the library `verifiers`, and the Python that it is installed in."""

    name: Text
    """It names the environment's package or module."""

    python: Text
    """It is the path of the Python interpreter in which the environment is installed."""

    settings: dict[str, Any] = {}
    """The settings of the environment's taskset, or the arguments of its `load_environment`."""

    env: dict[str, Any] = {}
    """The other keys of the library's `env` block, such as `{agent: {harness: {id: bash}}}`."""

    size: Count | None = None
    """Use only this many of the environment's tasks. Default: all, or 2,000 if it makes tasks without end."""


def arguments(section: type[S], given: dict[str, Any]) -> S:
    """Reads the `args` of a library's environment. Raises ValueError, with a message that begins with `args`."""
    try:
        return section.model_validate(given)
    except ValidationError as error:
        fault = max(error.errors(), key=lambda fault: fault["type"] == "extra_forbidden")  # a typo explains the rest
    key = ".".join(map(str, ["args", *fault["loc"]]))
    match fault["type"]:
        case "extra_forbidden":
            raise ValueError(f"{key}: unknown key. {did_you_mean(str(fault['loc'][0]), section.model_fields)}")
        case "missing":
            raise ValueError(f"{key}: is required. {section.model_fields[str(fault['loc'][0])].description}")
        case "value_error":
            raise ValueError(f"{key}: {fault['ctx']['error']}")
    raise ValueError(f"{key}: {fault['msg'].partition(' ')[2]}")


def is_made_by_a_library(path: str) -> bool:
    """Says whether a path of `data` names a library's problems, and no file."""
    return path == VERIFIERS or path.startswith(REASONING_GYM)


def folders_of_the_python(program: str) -> list[str]:
    """Returns what a program in a virtual or a conda environment reads as it starts. Another program has none."""
    prefix = Path(program).parent.parent
    is_in_an_environment = (prefix / "pyvenv.cfg").is_file() or (prefix / "conda-meta").is_dir()
    if not Path(program).is_absolute() or not is_in_an_environment:
        return []
    base_prefix = (prefix / "bin" / "python").resolve().parent.parent
    parts = [folder / part for folder in (prefix, base_prefix) for part in _PARTS_OF_A_PYTHON]
    return [str(part) for part in parts if part.exists()]
