"""Parses the command line. `grpo` and `python -m grpo.main` are the same, and with no command they train.

Each command imports what it needs only when it runs, so that --help and a config's errors answer at once.
"""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from grpo import __version__
from grpo.errors import InputError, RunError, did_you_mean

_ON_DATA = {"init": "write a first config and reward for your data"}
_ON_A_CONFIG = {
    "train": "train, or resume the run in run.dir",
    "check": "try the config, the data and the rewards, and estimate the memory; or plan for other GPUs",
    "eval": "score model.name on data.eval and data.holdout",
    "generator": "serve vLLM on this node, for a learner with generator.nodes",
}
_ON_A_RUN = {
    "status": "say how a run is doing, or how it ended",
    "pause": "pause a run after its current step",
    "resume": "let a paused run go on",
    "checkpoint": "have a run save a checkpoint",
    "stop": "have a run save and stop",
    "dashboard": "serve the dashboard of runs, live or ended, and compare them",
    "report": "write runs' dashboard as one HTML file",
    "export": "turn a checkpoint into a model folder, and push it to the Hub",
    "chat": "talk to a run's model",
}
_EPILOG = """\
example:
  grpo train --config quickstart learner.steps=50 rewards.last_number.weight=2

`grpo --config FILE` is `grpo train --config FILE`. `grpo COMMAND --help` says more.
Exit codes: 0 finished or stopped on request; 1 failed; 2 bad config or input; 75 time limit;
129 SIGHUP; 130 SIGINT; 143 SIGTERM.
"""


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = argparse.ArgumentParser(
        prog="grpo",
        description="Post-trains a language model with asynchronous GRPO.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"grpo {__version__}")
    subparsers = top.add_subparsers(metavar="COMMAND", required=True)
    commands = {}
    for name, text in (_ON_DATA | _ON_A_CONFIG | _ON_A_RUN).items():
        sentence = f"{text[0].upper()}{text[1:]}."
        commands[name] = subparsers.add_parser(name, help=text, description=sentence, allow_abbrev=False)
    _add_init_arguments(commands["init"])
    for name in _ON_A_CONFIG:
        _add_config_arguments(name, commands[name])
    for name in _ON_A_RUN:
        _add_run_arguments(name, commands[name])
    return top, commands


def _add_init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a file, folder, glob or Hub data set")
    parser.add_argument("--name", default="task", help="write NAME.yaml and NAME_reward.py; by default task")
    _add_overrides(parser)


def _add_config_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a bundled one's name")
    _add_overrides(parser)
    if command == "check":
        either = parser.add_mutually_exclusive_group()
        either.add_argument("--sample", action="store_true", help="also sample: will it learn, and for how long?")
        either.add_argument("--gpus", help="only plan for this hardware, as in 16xH100 or 16x80GB, from any machine")


def _add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="section.key=value", help="a setting; the value is YAML"
    )


def _add_run_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    takes_several = command in ("dashboard", "report")
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", nargs="+" if takes_several else None)
    if command == "dashboard":
        parser.add_argument("--host", default="127.0.0.1", help="where to listen; by default on loopback")
        parser.add_argument("--port", type=int, default=0, help="by default 8642, or else a free one")
    elif command == "report":
        _add_output(parser, default="report.html, in RUN_DIR or for several here")
    elif command == "export":
        _add_output(parser, default="RUN_DIR/exports/step-N")
        _add_step(parser)
        parser.add_argument("--push", metavar="USER/NAME", help="also upload it to this repository on the Hub")
        parser.add_argument("--public", action="store_true", help="make a new repository public")
    elif command == "chat":
        _add_step(parser)
    else:
        parser.add_argument("--json", action="store_true", help="print the run's status as JSON")


def _add_output(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--output", type=Path, metavar="PATH", help=f"where to write; by default {default}")


def _add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", default="last", help="a checkpoint's step, best, or last (the default)")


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
    else:
        from grpo.commands.control import run_command

        return run_command(command, options.run_dir, options.json)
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
