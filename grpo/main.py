"""The command line: `grpo train ...`, which is also `python -m grpo.main ...`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from grpo.errors import InputError

_EPILOG = """\
example:
  grpo train --config quickstart learner.steps=50 rewards.last_number.weight=2

The same command on the same run.dir resumes.
Exit codes: 0 finished; 1 failed; 2 bad config or input; 75 time limit; 130 SIGINT; 143 SIGTERM.
"""


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="grpo [train]",
        description="Post-trains a language model with asynchronous GRPO.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", required=True, metavar="FILE", help="a YAML file, or a bundled one: quickstart, gsm8k"
    )
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="section.key=value", help="a setting; the value is YAML"
    )
    return parser.parse_intermixed_args(arguments[1:] if arguments[:1] == ["train"] else arguments)


def run_and_exit() -> NoReturn:
    options = _parse(sys.argv[1:])
    # Imported only now, so that --help answers at once.
    from grpo.config_file import load_config
    from grpo.lifecycle import Session
    from grpo.monitor.console import printable
    from grpo.supervisor import process

    def report(problem: str) -> None:
        if problem:
            print(f"Error: {printable(problem)}", file=sys.stderr, flush=True)

    try:
        config = load_config(options.config, options.overrides)
    except InputError as error:
        report(str(error))
        sys.exit(2)

    def leave() -> NoReturn:
        process.exit_hard(session.exit_code, session.write_last_status, lambda: report(session.failure_report()))

    process.allow_many_connections()
    process.keep_freed_memory()
    session = Session(config, process.age())
    session.supervisor.give_up = leave
    with process.stopping_on_signals(session.supervisor):
        process.run_to_completion(session.run())
        leave()


if __name__ == "__main__":
    run_and_exit()
