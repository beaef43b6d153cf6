"""Reads and checks the training and evaluation sets. This needs no tokenizer, so its errors come at once."""

import hashlib
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from grpo.config import DataConfig
from grpo.config.libraries import is_made_by_a_library
from grpo.data.compressed_list import CompressedList
from grpo.data.doubts import OnDoubt, refuse
from grpo.data.extras import Extras, Shown
from grpo.data.final_replies import FinalReplies
from grpo.data.images import RowImages, candidates, image_key
from grpo.data.layout import Layout, expected_names
from grpo.data.leaks import short_hash, without_evaluated, wording_of
from grpo.data.libraries.table import LibraryTable
from grpo.data.parquet_files import StoredCell
from grpo.data.parts import Parts
from grpo.data.record import MAX_SIZE, TOO_LARGE, BadRow, Record, normalize_name
from grpo.data.sources import DataSource, find_files
from grpo.data.table import Table
from grpo.errors import InputError, shorten
from grpo.images import images_in
from grpo.types import REWARD_ARGUMENTS, Chat

log = logging.getLogger(__name__)

_BLANK_ROWS = 1000  # in an epoch without data
_MAX_ANSWERS = 20_000
_SUBSETS = ("data_source", "task", "task_type", "dataset", "source", "ability")  # columns that name a row's task
_ENCODER = msgspec.json.Encoder(order="sorted", enc_hook=str)


@dataclass(frozen=True)
class Row:
    """Holds what the model is shown of one row, and the columns that rewards get."""

    shown: Shown
    columns: dict[str, Any]  # the file's own, and the gold value as `answer`

    @property
    def content(self) -> str | Chat:
        return self.shown.content


class _Hashes(NamedTuple):
    """Holds three hashes for each row."""

    plain: NDArray[np.uint64]  # of its prompt without the parts that are added to it, and of where its images are
    whole: NDArray[np.uint64]  # the same, with those parts
    wording: NDArray[np.uint64]  # of all its text, whatever the spacing


class _Dataset:
    """Holds all rows of one source, read and checked."""

    def __init__(self, source: DataSource, config: DataConfig, can_see: Callable[[], bool], on_doubt: OnDoubt) -> None:
        self.table: Table
        if is_made_by_a_library(source.path):
            self.table = LibraryTable(source, config)
            self.name = self.table.name
        else:
            paths, self.name = find_files(source)
            self.table = Table(paths, expected_names(source, config), source.limit, candidates(config), can_see)
        if not self.table.records:
            raise InputError(f"{self.name}: has no rows. Give it at least one, with a `prompt`.")
        self.images = RowImages(self.table, config, self.name, can_see, source.is_training, on_doubt)
        self.has_images = bool(self.images.column)
        self._source = source
        self.config = config
        self.on_doubt = on_doubt
        self.layout = Layout(source, config, self.table.names, self.name, self.table.records)
        taken = self.layout.columns_in_use | set(map(normalize_name, config.ignore_columns))
        free = [name for name in self.table.names if normalize_name(name) not in taken]
        self.extras = Extras(config, free, on_doubt)
        question = self.table.spellings.get("question") if "question" in self.layout.columns_in_use else None
        self.parts = Parts(free, question, self._first_gold_value())
        self.contents: CompressedList[tuple[Any, ...]] = CompressedList()  # `Shown` itself is slow to pickle
        self.subset_column = _subset_column(self.table.names)
        self.subsets: list[str] = []  # of each row, if a column names them
        self._unanswered: list[int] = []
        self._oddly_spaced: list[int] = []
        self.hashes, self.digest = self._check_rows()
        # The same rows, read from other columns, are another evaluation set.
        if not source.is_training and (source.prompt or source.answer):
            self.digest += _encode([source.prompt, source.answer])
        self.has_answers = len(self._unanswered) < len(self.contents)
        self._log_findings(source)
        self._report_doubts(source)
        self.reward_columns = _reward_columns(self.table.names, self.layout, self.has_answers)

    def _first_gold_value(self) -> Any:
        try:
            return self.layout.read(self.table.records[0]).answer
        except BadRow:  # it is reported when all rows are checked
            return None

    def _check_rows(self) -> tuple[_Hashes, bytes]:
        """Checks each row and stores its prompt. Returns the hashes of each prompt, and a digest of all rows.

        The plain hashes choose data.holdout, and checkpoints store the digest, so what those two hash must not change.
        """
        hashes = bytearray()
        names = sorted(self.table.names, key=normalize_name)
        digest = hashlib.sha256(ascii([normalize_name(name) for name in names]).encode())

        def check(row: int, record: Record) -> None:
            parsed = self.layout.read(record)
            plain = self.layout.read_plainly(record) if parsed.reply_start else parsed
            if self.parts.has_any and (addition := self.parts.missing_from(parsed.content, record, parsed.answer)):
                parsed = self.layout.read(record, addition)
            prompt = _encode_prompt(plain.content)
            digest.update(_encode([None if type(value) is StoredCell else value for value in map(record.get, names)]))
            shown = self.extras.read(record, parsed, self.table.is_parquet(row), partial(self.table.location, row))
            wording = wording_of(shown.system, shown.content)
            images = b""
            if self.images.column or images_in(parsed.content):
                self.has_images = True
                shown, images = self._with_identity(shown, record, row)
                digest.update(images)
            self.contents.append(tuple(shown))
            if column := self.subset_column:
                self.subsets.append(sys.intern(str(record.get(column))[:60]))
            whole = prompt if parsed is plain else _encode_prompt(parsed.content)
            for hashed in (prompt + images, whole + images, wording):
                hashes.extend(short_hash(hashed))
            if parsed.answer is None or parsed.answer == "":
                self._unanswered.append(row)
            if prompt.startswith(b'" ') or prompt.endswith(b' "') or b"\xc2\xa0" in prompt:
                self._oddly_spaced.append(row)

        self.table.check_rows(check)
        return _Hashes(*np.frombuffer(hashes, "<u8").reshape(-1, 3).T), digest.digest()

    def _with_identity(self, shown: Shown, record: Record, row: int) -> tuple[Shown, bytes]:
        """Returns the prompt with its images, unless they are left on the disk, and what tells them from others."""
        cell = record.get(self.images.column or "")
        if not isinstance(cell, StoredCell):
            in_messages = images_in(shown.content)
            shown = self.with_images(shown, record, row)
            signatures = [ref.signature for ref in images_in(shown.content)]
            return shown, _encode([cell, in_messages, signatures])
        identity = b"%s %d" % (self._source.key.encode(), row)
        if self.config.deduplicate or row == 0:  # in the fingerprint, the first row's images stand for all others
            identity = hashlib.sha256(_ENCODER.encode(self.images.cell(record))).digest()
        return shown._replace(is_on_disk=True), identity

    def with_images(self, shown: Shown, record: Record, row: int) -> Shown:
        content = self.images.place(shown.content, self.images.cell(record), row)
        text = shown.content if isinstance(shown.content, str) else None
        return shown._replace(content=content, text=text, is_on_disk=False)

    def _log_findings(self, source: DataSource) -> None:
        count = f"{len(self.contents):,}"
        title = "Data" if source.is_training else f"Evaluation set {source.key.removeprefix('data.eval.')}"
        also = ""
        if used := self.extras.used | self.parts.added:
            also += f" The prompt also takes `{'`, `'.join(sorted(used))}`."
        if self.images.column:
            also += f" The images are `{self.images.column}`."
        log.info("%s: %s rows from %s; %s.%s", title, count, self.name, self.layout.describe(self.has_answers), also)
        answer = self.layout.answer
        if answer and not self.has_answers and not source.answer:
            log.warning("%s: no row has a value in `%s`. Check %s.answer.", self.name, ".".join(answer), source.key)
        elif self.has_answers and self._unanswered:
            message = "%s of %s rows have no answer (the first: %s). Fill it in, or remove rows such as totals."
            log.warning(message, f"{len(self._unanswered):,}", count, self.table.location(self._unanswered[0]))
        if self._oddly_spaced:
            message = (
                "%s of %s prompts have a no-break space, or a space at either end (the first: %s). These are kept."
            )
            log.info(message, f"{len(self._oddly_spaced):,}", count, self.table.location(self._oddly_spaced[0]))

    def _report_doubts(self, source: DataSource) -> None:
        answer = ".".join(self.layout.answer or ())
        if self.parts.left_out:
            self.on_doubt(f"{self.name}: {self.parts.about_those_left_out(self.config.template)}")
        if self.layout.final_replies is FinalReplies.UNCLEAR:
            self.on_doubt(
                f"{self.name}: its chats end with an assistant's message. If the model should continue those, set "
                "data.continue_final_message=true. If they are reference answers, set it to false."
            )
        if self.layout.shows_the_answer and not self.layout.is_answer_named:
            self.on_doubt(
                f"data.template puts `{answer}` in the prompt, which shows the model the gold value. Take it out, or "
                f"set data.answer to the column of the gold values; data.answer={answer} says that this is intended."
            )
        if source.answer and not self.has_answers:
            self.on_doubt(f"{source.key}.answer: no row of {self.name} has a value in `{answer}`. Correct the name.")
        splits = self.table.spellings.get("split")
        if splits and source.split and Path(source.path).is_file():
            found = sorted({str(record.get(splits)) for record in self.table.records})
            if len(found) > 1:
                self.on_doubt(
                    f"{source.key}.split: chooses files and not rows, so all of {self.name} would be read, with the "
                    f"splits {shorten(', '.join(found), 60)}. Save each split as a file, or set that key to null."
                )

    @property
    def column_names(self) -> list[str]:
        """Returns the names of all that rewards get from a row."""
        names = list(self.reward_columns)
        if self.has_answers:
            names.append("answer")
        if self.has_images:
            names.append("images")
        return names


@dataclass(frozen=True, eq=False)
class Rows:
    """Holds the rows of one source that the run uses. A row's id is its number in the source, from 0."""

    _dataset: _Dataset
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


def read_data(config: DataConfig, can_see: Callable[[], bool] = lambda: True, on_doubt: OnDoubt = refuse) -> Data:
    """Reads all sets. `can_see` says whether the model takes images."""
    if not config.train:
        log.info("Data: none, so each group gets a new seed to make its problem from.")
        held_out = _BlankRows(range(_BLANK_ROWS, _BLANK_ROWS + (config.holdout or 0)))
        return Data(_BlankRows(range(_BLANK_ROWS)), {"holdout": held_out} if config.holdout else {}, [])
    datasets = _read_datasets(config, can_see, on_doubt)
    train, *others = datasets
    columns = list(dict.fromkeys(name for dataset in datasets for name in dataset.column_names))
    ids = _ids_in_use(train, config.deduplicate)
    evals = {
        name: Rows(dataset, _ids_in_use(dataset, config.deduplicate), columns, is_evaluated=True)
        for name, dataset in zip(config.eval, others, strict=True)
    }
    if config.holdout:
        hashes = _hashes_to_hold_out_by(train)
        held = _hold_out(hashes, config.holdout, train.name)
        ids = ids[~np.isin(hashes[ids], hashes[held])]
        evals["holdout"] = Rows(train, held, columns, is_evaluated=True)
        log.info("Holding out %s prompts, which leaves %s rows for training.", f"{len(held):,}", f"{len(ids):,}")
    for name, dataset in zip(config.eval, others, strict=True):
        if dataset.has_answers and not train.has_answers:
            log.warning(
                f"data.eval.{name} has gold values, but {train.name} has none: rewards that need one will give None "
                f"in training. If it has them, set data.answer to one of: {', '.join(train.table.names)}."
            )
    return Data(without_evaluated(Rows(train, ids, columns), evals), evals, columns)


def _read_datasets(config: DataConfig, can_see: Callable[[], bool], on_doubt: OnDoubt) -> list[_Dataset]:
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
            datasets.append(_Dataset(source, config, can_see, on_doubt))
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return datasets


def _subset_column(names: list[str]) -> str | None:
    return next((name for wanted in _SUBSETS for name in names if normalize_name(name) == wanted), None)


def _encode_prompt(content: str | Chat) -> bytes:
    """Encodes a text and a lone user's message alike, since they are the same prompt."""
    if not isinstance(content, str) and len(content) == 1 and content[0]["role"] == "user":
        return _encode(content[0]["content"])
    return _encode(content)


def _encode(value: Any) -> bytes:
    try:
        encoded = _ENCODER.encode(value)
    except UnicodeEncodeError:
        raise BadRow("is not UTF-8, or has half of a surrogate pair (\\ud800...). Save it all as UTF-8") from None
    if len(encoded) > MAX_SIZE:
        raise BadRow(f"{TOO_LARGE}. Shorten it")
    return encoded


def _reward_columns(names: list[str], layout: Layout, has_answers: bool) -> dict[str, str]:
    """Maps each name under which rewards get a column (the file's, and that in lower case) to the file's name."""
    columns = {normalize_name(name): name for name in names} | {name: name for name in names}
    if has_answers and "answer" in columns and (layout.extractions or layout.answer != (columns["answer"],)):
        columns.setdefault("original_answer", columns["answer"])
    for name, stored in list(columns.items()):
        is_prompt = layout.prompt == (stored,)
        if name in REWARD_ARGUMENTS or (is_prompt and normalize_name(name) == "prompt"):
            del columns[name]
            if not is_prompt:
                log.warning("Rewards don't get the column `%s`, since they have an argument of that name.", name)
    return columns


def _ids_in_use(dataset: _Dataset, deduplicate: bool) -> NDArray[np.int64]:
    if not deduplicate:
        return np.arange(len(dataset.contents))
    _, firsts = np.unique(dataset.hashes.whole, return_index=True)
    ids = np.sort(firsts)
    log.info("%s: leaving out %s rows that repeat a prompt.", dataset.name, f"{len(dataset.contents) - len(ids):,}")
    return ids


def _hashes_to_hold_out_by(dataset: _Dataset) -> NDArray[np.uint64]:
    """Goes by the questions alone, so that showing the options moves no row, unless most rows share their question."""
    plain, whole, _ = dataset.hashes
    return plain if 2 * len(np.unique(plain)) > len(np.unique(whole)) else whole


def _hold_out(hashes: NDArray[np.uint64], count: int, name: str) -> NDArray[np.int64]:
    """Returns the ids of the prompts with the lowest hashes: a fair sample that no seed or row order changes."""
    _, firsts = np.unique(hashes, return_index=True)
    if count >= len(firsts):
        raise InputError(
            f"data.holdout: {name} has {len(firsts):,} different prompts, so holding out {count:,} "
            "leaves none to train on. Lower it."
        )
    return np.sort(firsts[:count])
