"""Runs a command that needs a supervisor but keeps no run: `check`, `eval`, `generator`, and a rank that follows."""

import importlib
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, NoReturn

from grpo.config.root import Config
from grpo.supervisor import Supervisor, Thread, process


def run_errand(
    module: str,
    function: str,
    config: Config,
    report: Callable[[str], None],
    *,
    outlasts_signals: bool = False,
    **options: Any,
) -> NoReturn:
    """Awaits `function(config, supervisor, stack, **options)`. Its module may take seconds to import."""
    supervisor, done = Supervisor(config.supervisor), False

    async def work(stack: AsyncExitStack) -> None:
        nonlocal done
        with supervisor.starting("Start-up"):
            async with Thread("imports") as thread:  # meanwhile the loop hears signals
                found = getattr(await thread.call(importlib.import_module, module), function)
        await found(config, supervisor, stack, **options)
        done = True

    async def supervise() -> None:
        try:
            async with supervisor, AsyncExitStack() as stack:
                await supervisor.run(function, work(stack), while_ending=outlasts_signals)
                supervisor.only_closing_is_left()
        except Exception as error:  # noqa: BLE001 (`leave` reports it)
            supervisor.fail("closing", error)

    def leave() -> NoReturn:
        if failure := supervisor.failure:
            process.exit_hard(failure.exit_code, lambda: report(failure.report()))
        process.exit_hard(supervisor.stop.exit_code if supervisor.stop and not done else 0)

    process.run_and_leave(supervisor, supervise(), leave)
