"""Finds in a run's settings the files that the sandbox must hide."""

import glob
from pathlib import Path

from grpo.config import Trait
from grpo.config.paths import places
from grpo.config.root import Config
from grpo.workers.workplace import Bounds


def bounds_of(config: Config) -> Bounds:
    """Hides every file of rows, as any may hold gold answers. The sandbox hides the Hub's cache by itself."""
    named = [place.holder[place.slot] for place in places(config.model_dump()) if place.kind is Trait.DATA]
    private = [Path.cwd() / config.run.dir, *_files_of_output()]
    for name in named:
        if isinstance(name, str):
            private += _files_of(name)
    other_pythons = [folder for task in config.by_task.values() for folder in task.other_pythons]
    sandbox = config.sandbox.model_copy(update={"read": [*config.sandbox.read, *other_pythons]})
    return Bounds(sandbox, private, config.workers)


def _files_of_output() -> list[Path]:
    """Returns the files that this start or an earlier one may have printed to. They hold the dashboard's link."""
    redirected = [Path(stream).resolve() for stream in ("/dev/stdout", "/dev/stderr")]
    usual = [*Path.cwd().glob("slurm-*.out"), Path.cwd() / "nohup.out"]
    return [file for file in redirected + usual if file.is_file()]


def _files_of(name: str) -> list[Path]:
    path = Path(name)
    if path.is_dir():  # the code may be in there too, and a file may be a link that leads out of it
        inside = list(path.rglob("*"))
        if any(file.suffix == ".py" for file in inside):
            return [file for file in inside if file.is_file() and file.suffix != ".py"]
        return [path, *filter(Path.is_symlink, inside)]
    if path.exists():
        return [path]
    return list(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
