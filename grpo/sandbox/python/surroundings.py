"""Repeats in the program's process what the tests change in their own: patches, variables, the folder, the seed."""

import contextlib
import os
import pkgutil
import random
from collections.abc import Callable
from typing import Any

_originals: dict[str, Any] = {}  # of what is patched in the program's process, by its dotted name


class Mirror:
    """Notices the changes, in the tests' process."""

    def __init__(self, ask: Callable[..., Any], patched: list[str]) -> None:
        """Takes in `patched` the dotted names that the tests may replace, such as `random.randint`."""
        self._ask = ask
        self._owners: dict[str, Any] = {}
        self._originals: dict[str, Any] = {}
        for target in patched:
            with contextlib.suppress(ImportError, AttributeError, ValueError):  # it is a variable of the tests
                self._originals[target] = pkgutil.resolve_name(target)
                self._owners[target] = pkgutil.resolve_name(target.rpartition(".")[0])
        self._patches: dict[str, Any] = {}  # those that the program has now
        self._variables = dict(os.environ)
        self._folder = _working_folder()
        random.seed = self._seed_both

    def pass_on_changes(self) -> None:
        self._pass_on_patches()
        variables = dict(os.environ)
        for name in {name for name, _ in variables.items() ^ self._variables.items()}:
            self._ask("set a variable", name, variables.get(name))
        self._variables = variables
        if _working_folder() != self._folder:
            self._folder = _working_folder()
            self._ask("enter a folder", self._folder)

    def _pass_on_patches(self) -> None:
        for target, owner in self._owners.items():
            original = self._originals[target]
            value = getattr(owner, target.rpartition(".")[2], original)
            if value is self._patches.get(target, original):
                continue
            if value is original:
                del self._patches[target]
                self._ask("undo a patch", target)
            else:
                self._patches[target] = value
                self._ask("patch", target, value)

    def _seed_both(self, a: Any = None, version: int = 2) -> None:
        _seed(a, version)
        self._ask("seed", a, version)


# These are bound now, as a test may patch them.
_seed = random.seed
_working_folder = os.getcwd


def _replace(target: str, value: Any) -> None:
    owner, _, name = target.rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, value)


def _patch(target: str, value: Any) -> None:
    _originals.setdefault(target, pkgutil.resolve_name(target))
    _replace(target, value)


def _set_a_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


# What the program's process does when a Mirror asks.
SERVICES: dict[str, Callable[..., Any]] = {
    "patch": _patch,
    "undo a patch": lambda target: _replace(target, _originals.pop(target)),
    "set a variable": _set_a_variable,
    "enter a folder": os.chdir,
    "seed": _seed,
}
