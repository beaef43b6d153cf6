"""Reads one source of rows, checks and hashes each row, and reports what it has found."""

import hashlib
import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from grpo.config import DataConfig
from grpo.config.libraries import is_made_by_a_library
from grpo.data.compressed_list import CompressedList
from grpo.data.doubts import OnDoubt
from grpo.data.extras import Extras, Shown
from grpo.data.final_replies import FinalReplies
from grpo.data.images import RowImages, candidates
from grpo.data.layout import Layout, expected_names
from grpo.data.leaks import short_hash, wording_of
from grpo.data.libraries.table import LibraryTable
from grpo.data.parquet_files import StoredCell
from grpo.data.parts import Parts
from grpo.data.record import MAX_SIZE, TOO_LARGE, BadRow, Record, normalize_name
from grpo.data.sources import DataSource, find_files
from grpo.data.stored_cells import RowStore
from grpo.data.table import Table
from grpo.errors import InputError, shorten
from grpo.images import images_in
from grpo.types import REWARD_ARGUMENTS, Chat

log = logging.getLogger(__name__)

_SUBSETS = ("data_source", "task", "task_type", "dataset", "source", "ability")  # columns that name a row's task
_ENCODER = msgspec.json.Encoder(order="sorted", enc_hook=str)


class _Hashes(NamedTuple):
    """Holds three hashes for each row."""

    plain: NDArray[np.uint64]  # of its prompt without the parts that are added to it, and of where its images are
    whole: NDArray[np.uint64]  # the same, with those parts
    wording: NDArray[np.uint64]  # of all its text, whatever the spacing


class Dataset:
    """Holds all rows of one source, read and checked."""

    def __init__(
        self, source: DataSource, config: DataConfig, can_see: Callable[[], bool], on_doubt: OnDoubt, store: RowStore
    ) -> None:
        self.table: Table
        if is_made_by_a_library(source.path):
            self.table = LibraryTable(source, config, store)
            self.name = self.table.name
        else:
            paths, self.name = find_files(source)
            expected = expected_names(source, config)
            self.table = Table(paths, expected, source.limit, candidates(config), can_see, store)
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
        self.contents: CompressedList[tuple[Any, ...]] = CompressedList(store.spill)  # `Shown` is slow to pickle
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
