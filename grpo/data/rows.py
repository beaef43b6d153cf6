"""Gives a task its training and evaluation rows. This needs no tokenizer, so its errors come at once."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo.config import DataConfig
from grpo.data.dataset import Dataset
from grpo.data.doubts import OnDoubt, refuse
from grpo.data.extras import Shown
from grpo.data.final_replies import FinalReplies
from grpo.data.images import image_key
from grpo.data.leaks import without_evaluated
from grpo.data.parquet_files import StoredCell
from grpo.data.record import BadRow, normalize_name
from grpo.data.selection import hashes_to_hold_out_by, hold_out, ids_in_use
from grpo.data.sources import DataSource
from grpo.data.stored_cells import RowStore
from grpo.errors import InputError
from grpo.images import images_in
from grpo.types import Chat

log = logging.getLogger(__name__)

_BLANK_ROWS = 1000  # in an epoch without data
_MAX_ANSWERS = 20_000


@dataclass(frozen=True)
class Row:
    """Holds what the model is shown of one row, and the columns that rewards get."""

    shown: Shown
    columns: dict[str, Any]  # the file's own, and the gold value as `answer`

    @property
    def content(self) -> str | Chat:
        return self.shown.content


@dataclass(frozen=True, eq=False)
class Rows:
    """Holds the rows of one source that the run uses. A row's id is its number in the source, from 0."""

    _dataset: Dataset
    ids: NDArray[np.int64]
    columns: list[str]
    # Training rows that an evaluation repeats. They keep their places in the order, and are passed over there. So the
    # evaluation sets can change without moving a run's place in its data.
    withheld: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    is_evaluated: bool = False

    @property
    def name(self) -> str:
        return self._dataset.name

    @property
    def with_withheld(self) -> "Rows":
        """Returns all rows that have a place in the order."""
        if not len(self.withheld):
            return self
        return Rows(self._dataset, np.union1d(self.ids, self.withheld), self.columns)

    def withholding(self, ids: NDArray[np.int64]) -> "Rows":
        return replace(self, ids=np.setdiff1d(self.ids, ids), withheld=np.union1d(self.withheld, ids))

    @property
    def wordings(self) -> NDArray[np.uint64]:
        """Returns a hash of each row's text. Rows whose hashes are equal may still differ in their images."""
        return self._dataset.hashes.wording[self.ids]

    def image_keys(self, prompt_id: int, is_exact: bool) -> tuple[object, ...]:
        """Returns what the row's images are, wherever they are stored. Unless it `is_exact`, others may share that."""
        if not self.has_images:
            return ()
        try:
            return tuple(image_key(ref, is_exact) for ref in images_in(self.shown(prompt_id).content))
        except BadRow:  # the row equals no other, and it fails with this cause when its turn comes
            return (self.location(prompt_id),)

    def report_doubt(self, message: str) -> None:
        self._dataset.on_doubt(message)

    @property
    def fingerprint(self) -> str:
        """Returns a hash of the rows' values and ids, which does not depend on how their files were saved."""
        hashed = self._dataset.digest + self.with_withheld.ids.astype("<i8").tobytes()
        if self.is_evaluated and self.has_additions:  # scores with and without the options don't compare
            hashed += b"with additions"
        return hashlib.sha256(hashed).hexdigest()

    @property
    def has_additions(self) -> bool:
        """Says whether the prompts hold more than the settings ask for: options, starter code or a reply's start."""
        dataset = self._dataset
        return bool(dataset and (dataset.parts.added or dataset.layout.final_replies is FinalReplies.STARTS))

    def without_additions(self, prompt_id: int) -> Shown:
        record = self._dataset.table.records[prompt_id]
        plain = self._dataset.layout.read_plainly(record)
        shown = Shown(*self._dataset.contents[prompt_id])._replace(content=plain.content, reply_start=plain.reply_start)
        if shown.is_on_disk or not self.has_images:
            return shown
        return self._dataset.with_images(shown, record, prompt_id)

    @property
    def has_images(self) -> bool:
        return bool(self._dataset and self._dataset.has_images)

    @property
    def columns_beside_prompt(self) -> list[str]:
        """Returns the other columns, as the file names them."""
        return [name for name in self._dataset.table.names if self._dataset.layout.prompt != (name,)]

    @property
    def answer_column(self) -> str:
        """Returns the name of the column of the gold values, or nothing if they have none."""
        return ".".join(self._dataset.layout.answer or ())

    @property
    def fuller_template(self) -> str | None:
        """Returns a data.template that also shows columns such as `context`, if the prompts leave any out."""
        parts = self._dataset.parts
        return parts.template(self._dataset.config.template) if parts.left_out else None

    @property
    def adds_options(self) -> bool:
        """Says whether the prompts get options from columns that no template names."""
        return self._dataset.parts.adds_options

    def answers(self) -> list[Any]:
        """Returns the gold values of all rows, or in a large set of a sample. A row without one gives None."""
        if "answer" not in self.columns:
            return []
        ids = self.ids
        if len(ids) > _MAX_ANSWERS:
            ids = np.sort(np.random.default_rng(0).choice(ids, _MAX_ANSWERS, replace=False))
        return [self._dataset.layout.read(self._dataset.table.records[row]).answer for row in ids.tolist()]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, prompt_id: int) -> Row:
        """Returns the row, with its images read. Raises BadRow if one of them can't be."""
        record = self._dataset.table.records[prompt_id]
        columns = dict.fromkeys(self.columns)
        columns |= {name: record.get(stored) for name, stored in self._dataset.reward_columns.items()}
        if "answer" in columns:
            columns["answer"] = self._dataset.layout.read(record).answer
        shown = self.shown(prompt_id)
        if self.has_images:
            shown = shown._replace(content=self._dataset.images.load(shown.content))
            images = images_in(shown.content)
            columns["images"] = images
            if "image" in columns and normalize_name(self._dataset.images.column or "") == "image":
                columns["image"] = images[0] if images else None
        for name, value in columns.items():
            if type(value) is StoredCell:
                columns[name] = self._dataset.images.read(value)
        return Row(shown, columns)

    def check_every_image(self) -> None:
        """Checks all images, also those that a run leaves on the disk until it needs them."""
        if self.has_images:
            self._dataset.table.check_rows(lambda row, _: self.shown(row), self.ids.tolist())

    def stored_cells(self, first: int | None = None) -> Iterator[StoredCell]:
        """Yields the images that were left in Parquet files: of all rows that have a place, or of the first few."""
        if self.has_images:
            yield from self._dataset.table.stored_cells(self.with_withheld.ids[:first].tolist())

    def shown(self, prompt_id: int) -> Shown:
        """Returns what the model is shown of the row, with a checked reference to each image."""
        shown = Shown(*self._dataset.contents[prompt_id])
        if not shown.is_on_disk:
            return shown
        return self._dataset.with_images(shown, self._dataset.table.records[prompt_id], prompt_id)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, self.ids.tolist())

    def location(self, prompt_id: int) -> str:
        return self._dataset.table.location(prompt_id)

    def subset(self, prompt_id: int) -> str:
        """Returns the row's part of a mixed data set, such as `data_source=gsm8k`, or nothing if it has no parts."""
        column = self._dataset.subset_column
        return f"{column}={self._dataset.subsets[prompt_id]}" if column else ""

    def contents(self, ids: NDArray[np.int64]) -> Iterator[tuple[int, Shown]]:
        """Yields each of these ids with its prompt, much faster than reading whole rows."""
        return ((prompt_id, Shown(*self._dataset.contents[prompt_id])) for prompt_id in ids.tolist())


class _BlankRows(Rows):
    """Stands in for data where the environment makes the problems. A row's number and the epoch give their seed."""

    def __init__(self, ids: range) -> None:
        super().__init__(None, np.array(ids, np.int64), [])  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        return "the environment's own problems"

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.ids.astype("<i8").tobytes()).hexdigest()

    @property
    def wordings(self) -> NDArray[np.uint64]:
        return np.zeros(0, np.uint64)

    def __getitem__(self, prompt_id: int) -> Row:
        return Row(Shown(""), {})

    def location(self, prompt_id: int) -> str:
        return f"problem {prompt_id}"

    def subset(self, prompt_id: int) -> str:
        return ""

    def contents(self, ids: NDArray[np.int64]) -> Iterator[tuple[int, Shown]]:
        return ((prompt_id, Shown("")) for prompt_id in ids.tolist())


@dataclass(frozen=True)
class Data:
    """Holds one task's training set and its evaluation sets."""

    train: Rows
    evals: dict[str, Rows]
    columns: list[str]  # of all sets; every row has each of them

    @property
    def has_images(self) -> bool:
        return any(rows.has_images for rows in (self.train, *self.evals.values()))


def read_data(
    config: DataConfig,
    can_see: Callable[[], bool] = lambda: True,
    on_doubt: OnDoubt = refuse,
    store: RowStore | None = None,
) -> Data:
    """Reads all sets. `can_see` says whether the model takes images."""
    if not config.train:
        log.info("Data: none, so each group gets a new seed to make its problem from.")
        held_out = _BlankRows(range(_BLANK_ROWS, _BLANK_ROWS + (config.holdout or 0)))
        return Data(_BlankRows(range(_BLANK_ROWS)), {"holdout": held_out} if config.holdout else {}, [])
    datasets = _read_datasets(config, can_see, on_doubt, store or RowStore())
    train, *others = datasets
    columns = list(dict.fromkeys(name for dataset in datasets for name in dataset.column_names))
    ids = ids_in_use(train, config.deduplicate)
    evals = {
        name: Rows(dataset, ids_in_use(dataset, config.deduplicate), columns, is_evaluated=True)
        for name, dataset in zip(config.eval, others, strict=True)
    }
    if config.holdout:
        hashes = hashes_to_hold_out_by(train)
        held = hold_out(hashes, config.holdout, train.name)
        ids = ids[~np.isin(hashes[ids], hashes[held])]
        evals["holdout"] = Rows(train, held, columns, is_evaluated=True)
        counts = (f"{len(held):,}", f"{len(ids):,}")
        log.info("Holding out %s of the prompts, which leaves %s of the rows for training.", *counts)
    for name, dataset in zip(config.eval, others, strict=True):
        if dataset.has_answers and not train.has_answers:
            log.warning(
                f"data.eval.{name} has gold values, but {train.name} has none: rewards that need one will give None "
                f"in training. If it has them, set data.answer to one of: {', '.join(train.table.names)}."
            )
    return Data(without_evaluated(Rows(train, ids, columns), evals), evals, columns)


def _read_datasets(
    config: DataConfig, can_see: Callable[[], bool], on_doubt: OnDoubt, store: RowStore
) -> list[Dataset]:
    """Returns the training set, then those of data.eval. One error lists the problems of them all."""
    train = config.train or ""
    sources = [DataSource("data", train, config.subset, config.split, config.prompt, config.answer, None, config.args)]
    for name, given in config.eval.items():
        key = f"data.eval.{name}"
        subset = given.subset
        if not subset and given.path == config.train:
            subset = config.subset
        columns = (given.prompt, given.answer)
        sources.append(DataSource(key, given.path, subset, given.split, *columns, given.limit, given.args))
    datasets = []
    problems = []
    for source in sources:
        try:
            datasets.append(Dataset(source, config, can_see, on_doubt, store))
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return datasets
