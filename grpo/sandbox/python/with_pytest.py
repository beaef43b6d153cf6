"""Runs tests that have functions or classes in the style of pytest or unittest. Only these wait for pytest."""

import asyncio
import functools
import importlib
import inspect
import os
import sys
import types
import unittest
from pathlib import Path
from typing import Any

import pytest

from grpo.sandbox.python import tester

_run_pytest = pytest.main
_OPTIONS = ["--exitfirst", "--assert=plain", "--tb=no", "--noconftest", "--capture=no"]
_NOT_NEEDED = ["cacheprovider", "doctest", "faulthandler", "junitxml", "pastebin", "stepwise"]

for _plugin in importlib.import_module("_pytest.config").default_plugins:  # once in the server, and not in each fork
    importlib.import_module(f"_pytest.{_plugin}")


def main(tests: tester.Tests) -> int:
    # A file of tests often ends by calling one of these. Its tests are run once, after that.
    unittest.main = pytest.main = lambda *_, **__: 0  # type: ignore[assignment]
    return tester.run(tests, functools.partial(_collected_tests_pass, tests["helper_functions"]))


def _collected_tests_pass(helper_functions: list[str], module: types.ModuleType) -> bool:
    assert module.__file__
    file = Path(module.__file__)
    file.touch()
    file.with_name("pytest.ini").touch()  # so that pytest looks no further up
    sys.modules[file.stem] = module  # so that pytest does not run the source again
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = [*_OPTIONS, *(f"-pno:{plugin}" for plugin in _NOT_NEEDED), f"--basetemp={Path.cwd() / 'pytest'}"]
    code = _run_pytest([*options, str(file)], plugins=[_Plugin(helper_functions)])
    return code in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class _Plugin:
    """Adapts pytest to tests of a program in another process."""

    def __init__(self, helper_functions: list[str]) -> None:
        self._helper_functions = helper_functions

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: Any) -> list[Any] | None:
        """Passes over helpers, and what the tests have imported from the program. Either may be called `test_prime`."""
        is_a_helper = isinstance(collector, pytest.Module) and name in self._helper_functions
        is_the_programs = "StandInClass" in (type(obj).__name__, type(type(obj)).__name__)
        return [] if is_a_helper or is_the_programs else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """Runs an `async def` test, for which pytest would need a plugin."""
        if not inspect.iscoroutinefunction(pyfuncitem.obj):
            return None
        wanted = inspect.signature(pyfuncitem.obj).parameters
        asyncio.run(pyfuncitem.obj(**{name: value for name, value in pyfuncitem.funcargs.items() if name in wanted}))
        return True
