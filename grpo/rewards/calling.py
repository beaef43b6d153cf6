"""Loads a reward, calls it in TRL's convention, and checks what it returns. This runs in the workers."""

import importlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo import rewards
from grpo.errors import InputError, did_you_mean, shorten

ARGUMENTS = ("prompts", "completions", "completion_ids")


class BadResult(Exception):
    """The reward returned something other than one score for each completion."""


class Reward:
    def __init__(self, use: str, args: dict[str, Any], columns: list[str]) -> None:
        self._function, self._args = _load(use), args
        call = type(self._function).__call__
        self.is_async = inspect.iscoroutinefunction(self._function) or inspect.iscoroutinefunction(call)
        self._accepted = _accepted(self._function, args, [*ARGUMENTS, *columns])

    def __call__(self, inputs: dict[str, Any]) -> Any:
        return self._function(**{name: inputs[name] for name in self._accepted}, **self._args)


def scores(result: Any, count: int) -> list[float | None]:
    result = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
    if isinstance(result, str | bytes | Mapping | set) or not isinstance(result, Iterable):
        raise BadResult(f"returned {shorten(repr(result), 80)}, not a list")
    values = list(result)
    if len(values) != count:
        raise BadResult(f"returned {len(values)} scores for {count} completions")
    return [_score(value) for value in values]


def _score(value: Any) -> float | None:
    if value is None:
        return None
    is_array = bool(getattr(value, "shape", None))
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or is_array:
        raise BadResult(f"returned {shorten(repr(value), 80)} as a score")
    if math.isinf(number := float(value)):
        raise BadResult(f"returned {number} as a score")
    return None if math.isnan(number) else number


def _load(use: str) -> Callable[..., Any]:
    source, _, name = use.rpartition(":")
    if not source and name not in rewards.__all__:
        own = "Your own is written file.py:function or package.module:function."
        raise InputError(f"no built-in reward is called {name}. {did_you_mean(name, rewards.__all__)} {own}")
    module = _import(source) if source else rewards
    if not callable(function := getattr(module, name, None)):
        names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"{source} has no function {name}. {did_you_mean(name, names) if names else ''}")
    if inspect.isclass(function):
        raise InputError(f"{name} is a class. Name a function, or an instance that can be called.")
    return function  # type: ignore[no-any-return]


def _import(source: str) -> ModuleType:
    try:
        if not source.endswith(".py"):
            sys.path.append(str(Path.cwd()))  # as `python -m` would have it
            return importlib.import_module(source)
        path = Path(source)
        sys.path.append(str(path.parent))  # for the files beside it; last, so that it shadows nothing
        # The name must not be that of a module in use: people do call their file math.py.
        spec = importlib.util.spec_from_file_location(f"_grpo_user_{path.stem}", path)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        cure = "Install it where grpo is installed." if isinstance(error, ImportError) else "Mend that file."
        raise InputError(f"importing {source} failed{place}: {type(error).__name__}: {error}. {cure}") from error


def _accepted(function: Callable[..., Any], args: dict[str, Any], inputs: list[str]) -> list[str]:
    """The inputs that the function takes. One without `**kwargs` gets only those that it names."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in inputs and name not in args:
            cure = "Set data.answer to the gold values' column" if name == "answer" else "Add that column"
            raise InputError(f"it needs `{name}`, but gets only {', '.join(inputs)}. {cure}, or give it in `args`.")
    # The built-in rewards take any column, but would silently ignore a misspelt argument.
    built_in = getattr(function, "__module__", "").startswith(f"{rewards.__name__}.")
    for name in args:
        if name not in named and (built_in or not takes_any):
            known = [known for known in named if known not in inputs]
            raise InputError(f"it takes no argument {name}. {did_you_mean(name, known) if known else 'Remove it.'}")
    return [name for name in inputs if name not in args and (takes_any or name in named)]
