"""Reads a run's rows. This needs no model, so that errors in the data come at once."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from grpo.config import TaskSettings
from grpo.config.root import Config
from grpo.data.demonstrations import Demonstrations
from grpo.data.doubts import OnDoubt, refuse
from grpo.data.image_tokens import SAMPLED_ROWS
from grpo.data.leaks import Evaluated, evaluated_texts, without_evaluated
from grpo.data.parquet_files import StoredCell
from grpo.data.rows import Data, Rows, read_data
from grpo.data.spill import Spill
from grpo.data.stored_cells import RowStore
from grpo.errors import InputError
from grpo.supervisor import Thread


@dataclass(frozen=True)
class Inputs:
    """Holds all of a run's rows."""

    by_task: dict[str, Data]
    evals: dict[str, Rows]  # by the name that each set has in the run
    store: RowStore
    demonstrations: Demonstrations | None = None
    for_training: bool = True

    @property
    def rows(self) -> int:
        """Returns how many rows an epoch goes through."""
        return sum(len(data.train.with_withheld) for data in self.by_task.values())

    @property
    def has_images(self) -> bool:
        return any(part and part.has_images for part in (*self.by_task.values(), self.demonstrations))

    def stored_cells(self) -> Iterator[StoredCell]:
        """Yields the images in Parquet files that will be read. Without training, a few of its rows are measured."""
        for data in self.by_task.values():
            yield from data.train.stored_cells(None if self.for_training else SAMPLED_ROWS)
        for rows in self.evals.values():
            yield from rows.stored_cells()
        if self.demonstrations:
            yield from self.demonstrations.stored_cells()


def store_for(config: Config) -> RowStore:
    return RowStore(Spill(Path(config.run.dir)))


async def make_quick_to_read(cells: Iterable[StoredCell], store: RowStore, thread: Thread) -> None:
    """Copies them a few at a time, so that a signal is heeded meanwhile."""
    steps = store.cells.copying(cells)
    while await thread.call(next, steps, False):
        pass


def read_inputs(config: Config, for_training: bool = True, on_doubt: OnDoubt = refuse) -> Inputs:
    by_task = {}
    evals: dict[str, Rows] = {}
    sees = cache(partial(can_see, config))
    store = store_for(config)
    for name, task in config.by_task.items():
        with naming_the_task(task):
            by_task[name] = read_data(task.data, sees, on_doubt, store)
        evals |= {task.set_name(key): rows for key, rows in by_task[name].evals.items()}
    evaluated = Evaluated(evals)
    for name, data in by_task.items():
        suspects = evaluated.sets_with_a_wording_of(data.train)
        of_other_tasks = {key: rows for key, rows in suspects.items() if rows not in data.evals.values()}
        by_task[name] = replace(data, train=without_evaluated(data.train, of_other_tasks))
    has_demonstrations = for_training and config.warm_start and config.warm_start.data
    demonstrations = read_demonstrations(config, store, evals) if has_demonstrations else None
    return Inputs(by_task, evals, store, demonstrations, for_training)


def read_demonstrations(config: Config, store: RowStore, evals: dict[str, Rows] | None = None) -> Demonstrations:
    assert config.warm_start
    assert config.warm_start.data
    candidates = [config.data, *(task.data for task in config.by_task.values())]
    settings = next((data for data in candidates if data.images), config.data)  # any that names the images' column
    is_evaluated = evaluated_texts(evals or {})
    return Demonstrations(config.warm_start.data, settings, partial(can_see, config), is_evaluated, store)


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
