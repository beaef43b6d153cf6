"""Has a library make its problems in a process of its own, and holds them as a table like a file's."""

import importlib.util
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from grpo.config import DataConfig
from grpo.config.libraries import REASONING_GYM, VERIFIERS, VerifiersArgs, arguments
from grpo.data.libraries import launch
from grpo.data.record import Record
from grpo.data.sources import DataSource
from grpo.data.stored_cells import RowStore
from grpo.data.table import Table
from grpo.errors import InputError, did_you_mean, how_it_ended
from grpo.supervisor.masking import masked

log = logging.getLogger(__name__)

_TRAINING_SIZE = 2000  # of a data set that never ends
_EVALUATION_SIZE = 200
_EVALUATION_SEED = 10**9  # reasoning-gym seeds each problem with the sum of the set's seed and its number
_MOST_SECONDS = 3600
_INSTRUCTION = "Give your final answer between <answer> and </answer>, in the form that the problem asks for."


class LibraryTable(Table):
    """Holds the rows that reasoning-gym or an environment of `verifiers` has made."""

    def __init__(self, source: DataSource, config: DataConfig, store: RowStore) -> None:
        self._source = source
        if source.path == VERIFIERS:
            self._job = _job_for_verifiers(source, config)
            self._command = launch.command(self._job["python"], "grpo_verifiers", "list")
            self._key = "agent.args" if source.is_training else source.key
            self.name = f"the verifiers environment {self._job['name']}"
        else:
            self._job = _job_for_reasoning_gym(source, config)
            self._command = launch.command(sys.executable, "grpo_gym")
            self._key = source.key
            self.name = source.path
        super().__init__([Path(source.path)], (), source.limit, store=store)

    def location(self, row: int) -> str:
        return f"{self.name}, problem {row}"

    def _read(self, expected: Collection[str]) -> Iterator[Record]:
        log.info("Loading the problems of %s. If that takes long, give it a lower `size`.", self.name)
        self._first_rows.append(0)
        with tempfile.TemporaryFile() as rows:
            self._run(rows.fileno())
            rows.seek(0)
            for line in rows:
                yield self._unify_names(json.loads(line))

    def _run(self, rows: int) -> None:
        """Runs the program, which writes its rows to this open file, or else prints why it can't as its last line."""
        job = json.dumps(self._job | {"rows": rows}, default=str)
        options: dict[str, Any] = {"env": launch.variables(), "errors": "replace", "timeout": _MOST_SECONDS}
        try:
            ended = subprocess.run(self._command, input=job, pass_fds=[rows], capture_output=True, **options)
        except subprocess.TimeoutExpired:
            raise InputError(f"{self._key}: {self.name} has not loaded in an hour. Give it a lower `size`.") from None
        except OSError as error:
            cure = "Name the program bin/python of a virtual environment."
            raise InputError(f"agent.args.python: can't run {self._command[0]}: {error.strerror}. {cure}") from None
        if ended.returncode:
            raise InputError(masked(f"{self._key}: {self._why(ended)}"))

    def _why(self, ended: "subprocess.CompletedProcess[str]") -> str:
        _, mark, refusal = ended.stdout.rpartition("\nrefused: ")
        if not mark:
            return f"loading {self.name} {how_it_ended(ended.returncode)}:\n{ended.stderr[-2000:].strip()}"
        told = json.loads(refusal.partition("\n")[0])
        suggestion = did_you_mean(told["word"], told["known"]) if told.get("known") else ""
        return f"{told['message']} {suggestion}".strip()


def _job_for_reasoning_gym(source: DataSource, config: DataConfig) -> dict[str, Any]:
    if not importlib.util.find_spec("reasoning_gym"):
        raise InputError(f"{source.path_key}: it needs a library. Install it: pip install 'reasoning-gym>=0.1.25'")
    args = {"size": _TRAINING_SIZE, "seed": 0} | source.args
    if not source.is_training:
        of_training = config.args if source.path == config.train else {}
        args = of_training | {"size": source.limit or _EVALUATION_SIZE, "seed": _EVALUATION_SEED} | source.args
    says_how_to_answer = config.system_prompt or config.template or not config.use_chat_template
    return {
        "name": source.path.removeprefix(REASONING_GYM).strip(),
        "args": args,
        "system": None if says_how_to_answer else _INSTRUCTION,
    }


def _job_for_verifiers(source: DataSource, config: DataConfig) -> dict[str, Any]:
    """An evaluation set is the environment's own, or else its tasks under the settings that the set's `args` change."""
    job = arguments(VerifiersArgs, config.args).model_dump()
    if source.is_training:
        return job | {"evaluates": False, "size_if_endless": _TRAINING_SIZE}
    return job | {
        "settings": job["settings"] | source.args,
        "evaluates": True,
        "has_own_settings": bool(source.args),
        "size": source.limit,
        "size_if_endless": _EVALUATION_SIZE,
    }
