"""Parses the command line. `grpo` and `python -m grpo.main` are the same, and with no command they train.

Each command imports what it needs only when it runs, so that --help and a config's errors answer at once.
"""

import argparse
import sys
import textwrap
from pathlib import Path
from typing import NoReturn

from grpo import __version__
from grpo.commands import help_texts
from grpo.errors import InputError, RunError, did_you_mean

_ON_A_CONFIG = ("train", "check", "eval", "generator")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = argparse.ArgumentParser(
        prog="grpo",
        description="Post-trains a language model with asynchronous GRPO.",
        epilog=help_texts.OF_THE_PROGRAM,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"grpo {__version__}")
    subparsers = top.add_subparsers(metavar="COMMAND", required=True)
    commands = {}
    for name, text in help_texts.OF_THE_COMMANDS.items():
        parser = subparsers.add_parser(
            name,
            help=text.summary,
            description=textwrap.fill(text.description, width=78, break_on_hyphens=False),
            epilog="\n  ".join(["example:", *text.examples]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if name == "init":
            _add_init_arguments(parser)
        elif name in _ON_A_CONFIG:
            _add_config_arguments(name, parser)
        else:
            _add_run_arguments(name, parser)
        commands[name] = parser
    return top, commands


def _add_init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="the training data: a file, a folder, a glob or a Hub data set")
    parser.add_argument("--name", default="task", help="name the files NAME.yaml and NAME_reward.py (default: task)")
    _add_overrides(parser)


def _add_config_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    config = "a YAML config, or the name of one that comes with grpo, such as quickstart"
    parser.add_argument("--config", required=True, metavar="FILE", help=config)
    _add_overrides(parser)
    if command == "check":
        sample = "also sample from the model, and forecast whether it will learn and how long the run will take"
        gpus = "skip the checks, and plan the run for these GPUs, such as 16xH100 or 16x80GB; this works on any machine"
        either = parser.add_mutually_exclusive_group()
        either.add_argument("--sample", action="store_true", help=sample)
        either.add_argument("--gpus", help=gpus)


def _add_overrides(parser: argparse.ArgumentParser) -> None:
    override = "override a setting, such as learner.lr=3e-6; the value is read as YAML"
    parser.add_argument("overrides", nargs="*", default=[], metavar="section.key=value", help=override)


def _add_run_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    if command == "status":
        parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", nargs="+", help="a run's folder, or several")
    elif command in ("dashboard", "report"):
        parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", nargs="+", help="the folders of up to 8 runs")
    else:
        parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the run's folder, such as runs/task")
    if command == "dashboard":
        parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
        parser.add_argument("--port", type=int, default=0, help="the port (default: 8642, or a free one if it is busy)")
    elif command == "report":
        output = "the file to write (default: report.html in RUN_DIR, or for several runs in the working directory)"
        parser.add_argument("--output", type=Path, metavar="PATH", help=output)
    elif command == "export":
        output = "the folder to write, which must be new or empty (default: a folder in RUN_DIR/exports)"
        parser.add_argument("--output", type=Path, metavar="PATH", help=output)
        _add_step(parser)
        parser.add_argument("--push", metavar="USER/NAME", help="also upload the model to this repository on the Hub")
        parser.add_argument("--public", action="store_true", help="if --push creates the repository, make it public")
    elif command == "chat":
        _add_step(parser)
    else:
        parser.add_argument("--json", action="store_true", help="print the run's status as JSON")


def _add_step(parser: argparse.ArgumentParser) -> None:
    step = "which checkpoint: a step's number, best for the best evaluation, or last (default: last)"
    parser.add_argument("--step", default="last", help=step)


def _parse(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    top, commands = _parsers()
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        top.parse_args(arguments)  # it exits
    if arguments[0] in commands:
        return arguments[0], commands[arguments[0]].parse_intermixed_args(arguments[1:])
    if arguments[0].isidentifier():
        top.error(f"there is no command {arguments[0]}. {did_you_mean(arguments[0], commands)}")
    return "train", commands["train"].parse_intermixed_args(arguments)


def _without_config(command: str, options: argparse.Namespace) -> int:
    if command == "init":
        from grpo.commands.init import init

        init(options.data, options.name, options.overrides)
    elif command == "export":
        from grpo.commands.export import export

        print(export(options.run_dir, options.step, options.output, options.push, options.public))
    elif command == "chat":
        from grpo.commands.chat import chat

        chat(options.run_dir, options.step)
    elif command == "dashboard":
        from grpo.commands.dashboard import serve

        serve(options.run_dir, options.host, options.port)
    elif command == "report":
        from grpo.commands.report import write_report

        print(f"The report is in {write_report(options.run_dir, options.output)}")
    elif command == "status" and len(options.run_dir) > 1:
        from grpo.commands.status.comparison import compare_runs

        return compare_runs(options.run_dir, options.json)
    else:
        from grpo.commands.control import run_command

        run_dir = options.run_dir[0] if command == "status" else options.run_dir
        return run_command(command, run_dir, options.json)
    return 0


def run_and_exit() -> NoReturn:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a completion may hold any character
    command, options = _parse(sys.argv[1:])
    try:
        if command == "check" and options.gpus is not None:
            from grpo.commands.plan import plan

            plan(options.gpus, options.config, options.overrides)
            sys.exit(0)
        if command in _ON_A_CONFIG:
            from grpo.commands.on_config import run_on_config

            run_on_config(command, options.config, options.overrides, getattr(options, "sample", False))
        sys.exit(_without_config(command, options))
    except (InputError, RunError) as error:
        from grpo.monitor.console import print_error

        print_error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    run_and_exit()
