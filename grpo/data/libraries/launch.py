"""Says how to start the programs in programs/."""

import os
from pathlib import Path

_PROGRAMS = Path(__file__).with_name("programs")


def variables() -> dict[str, str]:
    """Returns their environment variables. The working directory is on Python's path, for a module of the user's."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONHOME"} | {
        "PYTHONPATH": os.pathsep.join([str(_PROGRAMS), str(Path.cwd())]),
        "PYTHONHASHSEED": "0",  # some problems depend on the order of a set, and a resume needs the same ones
    }


def command(python: str, module: str, *arguments: str) -> list[str]:
    return [python, "-P", "-m", module, *arguments]
