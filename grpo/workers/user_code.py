"""Imports the code that a config names as `file.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import inspect
import pickle
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo.errors import InputError, did_you_mean
from grpo.types import OBJECT_FILE


def load(use: str) -> Any:
    """Returns the function, class or other callable that `use` names."""
    source, _, name = use.rpartition(":")
    if not source:
        raise InputError(f"{use} names no file. Write file.py:{name} or package.module:{name}.")
    if source.endswith(OBJECT_FILE):
        return _unpickle(source, name)
    module = _import(source)
    found = getattr(module, name, None)
    if not callable(found):
        names = [key for key, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)]
        advice = did_you_mean(name, names) if names else ""
        raise InputError(f"{source} has no function or class {name}. {advice}")
    return found


def _unpickle(file: str, name: str) -> Any:
    try:
        return pickle.loads(Path(file).read_bytes())
    except Exception as error:  # it imports the users' modules, which may raise anything
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{name} can't be loaded from {file}: {cause}. Give it to `grpo.train` again.") from error


@functools.cache  # so that the functions of one file share its state
def _import(source: str) -> ModuleType:
    try:
        if source.endswith(".py"):
            return _import_file(Path(source))
        sys.path.append(str(Path.cwd()))  # as `python -m` does
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        cure = "Install it where grpo is installed." if isinstance(error, ImportError) else "Mend that file."
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        raise InputError(f"importing {source} failed{place}: {cause}. {cure}") from error


def _import_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # for the files beside it; last, so that it shadows nothing
    # The name must not be that of a module in use: people do call their file math.py.
    name = f"_grpo_user_{path.stem}"
    while name in sys.modules:  # another task has a file of that name
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
