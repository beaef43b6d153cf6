"""Prepares where the workers run: their scratch folders, their variables, and for some their confinement."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from grpo.config import SandboxConfig, WorkersConfig
from grpo.errors import InputError
from grpo.sandbox import client, paths
from grpo.sandbox.confinement import Confinement
from grpo.storage.scratch import scratch_folder
from grpo.supervisor.masking import may_hold_a_secret
from grpo.types import OBJECT_FILE
from grpo.workers.job import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bounds:
    """Says where the users' code runs, and what a run keeps from the model's words there."""

    settings: SandboxConfig
    private: list[Path]  # the data's files and the run folder
    workers: WorkersConfig = field(default_factory=WorkersConfig)


@dataclass(frozen=True)
class Launch:
    """Says how to start one worker."""

    log_file: Path
    variables: dict[str, str]
    confinement_file: Path | None


class Workplace:
    """Gives each worker a `Launch`, while `open` holds the scratch folder."""

    def __init__(self, jobs: list[Job], bounds: Bounds, run_dir: Path) -> None:
        """Looks through the users' project for private files, so it blocks."""
        self._run_dir = run_dir
        self._temporary = Path(tempfile.gettempdir())
        self._scratch: Path | None = None
        self._variables = dict(os.environ)  # as they are before the run sets any for its own sake
        # The last name is none that exists. It keeps the temporary folder from being opened whole.
        private = [*bounds.private, run_dir, *self._temporary.glob("grpo-*"), self._temporary / "grpo-"]
        self._hidden_from_programs = list(map(str, paths.among_software(private)))
        confined = [job for job in jobs if job.is_driven_by_the_model and bounds.settings.enabled]
        self._confinement = _confinement_of(confined, bounds.settings, private) if confined else None

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with scratch_folder(self._temporary, "workers", self._run_dir, locked=False) as self._scratch:
            if self._confinement:
                self._confinement.save(self._scratch / "confinement.json")
            yield

    def launch(self, job: Job, log_file: Path) -> Launch:
        assert self._scratch
        settings = {"scratch": str(self._scratch), "hidden": self._hidden_from_programs}
        variables = {"OMP_NUM_THREADS": "1", **self._variables, client.SETTINGS: json.dumps(settings)}
        if not job.is_driven_by_the_model:
            return Launch(log_file, variables, None)
        folder = self._scratch / log_file.stem
        folder.mkdir(exist_ok=True)
        variables["TMPDIR"] = str(folder)
        if not self._confinement:
            return Launch(log_file, variables, None)
        passed_on = {name: value for name, value in variables.items() if name not in self._confinement.withheld}
        return Launch(log_file, passed_on, self._scratch / "confinement.json")


def _confinement_of(jobs: list[Job], settings: SandboxConfig, private: list[Path]) -> Confinement:
    for key, named in {"read": settings.read, "write": settings.write}.items():
        for path in named:
            if not Path(path).exists():
                raise InputError(f"sandbox.{key}: there is no {path}. Make it first, or list the folder it will be in.")
    code = [file for job in jobs for file in job.files]
    objects = [str(file) for file in code if file.name == OBJECT_FILE]  # these are in the run folder
    projects = [Path.cwd(), *(file.parent for file in code if file.name != OBJECT_FILE)]
    access = paths.for_users_code(projects, private, [*settings.read, *objects], settings.write)
    secret = [name for name, value in os.environ.items() if may_hold_a_secret(name, value)]
    withheld = sorted(set(secret) - set(settings.env))
    without = f", and does not get {', '.join(withheld)}" if withheld else ""
    log.info(
        "The %s is confined: it writes only to its own folder, can't read the data or credentials%s. "
        "The settings in `sandbox` open more.",
        jobs[0].role,
        without,
    )
    return Confinement(access, withheld)
