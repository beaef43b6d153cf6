"""Runs a command that takes a config, under a supervisor, and then ends the process with the right exit code."""

import os
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NoReturn

from grpo.config.files import load_config
from grpo.config.root import Config
from grpo.config.secrets import secrets_in
from grpo.monitor.console import print_error
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor, Thread, masking, process

Work = Callable[[Config, Supervisor, AsyncExitStack], Coroutine[Any, Any, None]]


def run_on_config(command: str, file: str, overrides: list[str], sample: bool) -> NoReturn:
    if process.is_under_torchrun():
        process.end_with_the_parent()
    # Before torch is imported: on a GPU it would build Triton kernels for common operations, which takes a C compiler.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    config = load_config(file, overrides)
    process.allow_many_connections()
    process.keep_freed_memory()
    if command != "train":
        _run_once(command, config, sample)
    elif process.torchrun_rank() in (None, 0):
        _train(config)
    else:
        _run_once("follow", config, sample)


def _train(config: Config) -> NoReturn:
    from grpo.orchestrator.lifecycle import Run

    def leave() -> NoReturn:
        report = partial(print_error, run.failure_report())
        process.exit_hard(run.exit_code, run.write_final_status, run.send_ending_now, report)

    run = Run(config, process.age(), give_up=leave, owns_the_process=True)
    process.run_then_exit(run.supervisor, run.execute(), leave)


def _run_once(command: str, config: Config, sample: bool) -> NoReturn:
    """Runs a command that keeps no run folder of its own, or a rank that follows rank 0."""
    masking.also_mask(secrets_in(config.model_dump(mode="json")))
    done = False

    async def work(stack: AsyncExitStack) -> None:
        nonlocal done
        with supervisor.starting("Start-up"):
            async with Thread("imports") as thread:  # it takes seconds, in which the loop must hear signals
                function = await thread.call(_import_work, command, sample)
        await function(config, supervisor, stack)
        done = True

    async def supervise() -> None:
        try:
            async with supervisor, AsyncExitStack() as stack:
                # A follower outlasts a signal: rank 0 decides when to stop, and needs it for the last checkpoint.
                await supervisor.run(command, work(stack), while_ending=command == "follow")
                supervisor.begin_shutdown()
        except Exception as error:  # noqa: BLE001 (`leave` reports it)
            supervisor.fail("closing", error)

    def leave() -> NoReturn:
        if failure := supervisor.failure:
            process.exit_hard(failure.exit_code, lambda: print_error(failure.report()))
        process.exit_hard(supervisor.stop.exit_code if supervisor.stop and not done else 0)

    stack_files = RunPaths(config.evaluation_dir) if command == "eval" else None
    supervisor = Supervisor(config.supervisor, stack_files, give_up=leave)
    process.run_then_exit(supervisor, supervise(), leave)


def _import_work(command: str, sample: bool) -> Work:
    from grpo.commands import check, evaluate, generator
    from grpo.orchestrator.distributed import follow

    works: dict[str, Work] = {
        "check": partial(check.check, sample=sample),
        "eval": evaluate.score,
        "generator": generator.serve,
        "follow": follow,
    }
    return works[command]
