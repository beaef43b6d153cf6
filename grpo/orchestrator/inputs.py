"""Reads a run's rows. This needs no model, so that errors in the data come at once."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from grpo.config import TaskSettings
from grpo.config.root import Config
from grpo.data.demonstrations import Demonstrations
from grpo.data.doubts import OnDoubt, refuse
from grpo.data.leaks import evaluated_texts, without_evaluated
from grpo.data.rows import Data, Rows, read_data
from grpo.errors import InputError


@dataclass(frozen=True)
class Inputs:
    """Holds all of a run's rows."""

    by_task: dict[str, Data]
    evals: dict[str, Rows]  # by the name that each set has in the run
    demonstrations: Demonstrations | None = None

    @property
    def rows(self) -> int:
        """Returns how many rows an epoch goes through."""
        return sum(len(data.train.with_withheld) for data in self.by_task.values())

    @property
    def has_images(self) -> bool:
        return any(part and part.has_images for part in (*self.by_task.values(), self.demonstrations))


def read_inputs(config: Config, for_training: bool = True, on_doubt: OnDoubt = refuse) -> Inputs:
    by_task = {}
    evals: dict[str, Rows] = {}
    sees = cache(partial(can_see, config))
    for name, task in config.by_task.items():
        with naming_the_task(task):
            by_task[name] = read_data(task.data, sees, on_doubt)
        evals |= {task.set_name(key): rows for key, rows in by_task[name].evals.items()}
    for name, data in by_task.items():
        of_other_tasks = {key: rows for key, rows in evals.items() if rows not in data.evals.values()}
        by_task[name] = replace(data, train=without_evaluated(data.train, of_other_tasks))
    has_demonstrations = for_training and config.warm_start and config.warm_start.data
    return Inputs(by_task, evals, read_demonstrations(config, evals) if has_demonstrations else None)


def read_demonstrations(config: Config, evals: dict[str, Rows] | None = None) -> Demonstrations:
    assert config.warm_start
    assert config.warm_start.data
    candidates = [config.data, *(task.data for task in config.by_task.values())]
    settings = next((data for data in candidates if data.images), config.data)  # any that names the images' column
    return Demonstrations(config.warm_start.data, settings, partial(can_see, config), evaluated_texts(evals or {}))


def can_see(config: Config) -> bool:
    """Says whether the model takes images. That costs the import of transformers, so ask only if the data has some."""
    from grpo.model.source import takes_images

    return takes_images(config.model.name)


@contextlib.contextmanager
def naming_the_task(task: TaskSettings) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(task.about(str(error))) from error.__cause__
