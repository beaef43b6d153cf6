"""Reads and checks every set. It needs no tokenizer, so its errors come at once."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from grpo.config import DataConfig
from grpo.data.chats import BadRow
from grpo.data.compressed_list import CompressedList
from grpo.data.layout import Layout, Wanted
from grpo.data.record import MAX_SIZE, TOO_LARGE, folded
from grpo.data.sources import Source, find_files
from grpo.data.table import Table
from grpo.errors import InputError
from grpo.types import REWARD_ARGUMENTS, Chat

log = logging.getLogger(__name__)

_MAX_PROBLEMS = 10
_ENCODER = msgspec.json.Encoder(order="sorted", enc_hook=str)


@dataclass(frozen=True)
class Row:
    place: str
    content: str | Chat
    columns: dict[str, Any]  # the file's own, and the gold value as `answer`


@dataclass(frozen=True)
class _Set:
    """All the rows of one source."""

    name: str
    table: Table
    layout: Layout
    contents: CompressedList[str | Chat]
    hashes: NDArray[np.uint64]  # of each prompt
    spellings: dict[str, str]  # by each name that rewards may use, the file's
    has_answers: bool
    digest: bytes


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows in use of one source. A row's id is its number there, from 0."""

    _set: _Set
    ids: NDArray[np.int64]
    columns: list[str]

    @property
    def name(self) -> str:
        return self._set.name

    @property
    def fingerprint(self) -> str:
        """Of what the rows say, not of how their files were saved."""
        return hashlib.sha256(self._set.digest + self.ids.astype("<i8").tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, prompt_id: int) -> Row:
        record = self._set.table.records[prompt_id]
        content, answer = self._set.layout.read(record)
        columns = dict.fromkeys(self.columns) | {name: record.get(own) for name, own in self._set.spellings.items()}
        if "answer" in columns:
            columns["answer"] = answer
        return Row(self.place(prompt_id), content, columns)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, self.ids.tolist())

    def place(self, prompt_id: int) -> str:
        return self._set.table.place(prompt_id)

    def contents(self, ids: NDArray[np.int64]) -> Iterator[tuple[int, str | Chat]]:
        """Each of these ids with its prompt, much faster than row by row."""
        return ((prompt_id, self._set.contents[prompt_id]) for prompt_id in ids.tolist())


@dataclass(frozen=True)
class Data:
    train: Rows
    evals: dict[str, Rows]
    columns: list[str]  # of all sets; every row has each of them


def read_data(config: DataConfig) -> Data:
    training, *others = sets = _read_sets(config)
    columns = list({name: None for one in sets for name in [*one.spellings, *["answer"] * one.has_answers]})
    ids = _ids(training, config.deduplicate)
    evals = {
        name: Rows(one, _ids(one, config.deduplicate), columns) for name, one in zip(config.eval, others, strict=True)
    }
    if config.holdout:
        held = _hold_out(training, config.holdout)
        ids = ids[~np.isin(training.hashes[ids], training.hashes[held])]
        evals["holdout"] = Rows(training, held, columns)
        log.info("Holding out %s prompts, which leaves %s rows for training.", f"{len(held):,}", f"{len(ids):,}")
    for name, one in zip(config.eval, others, strict=True):
        rows = evals[name]
        if one.has_answers and not training.has_answers:
            log.warning(
                "data.eval.%s has gold values, but %s has none: rewards that need one will give None in training. "
                "If it has them, set data.answer to one of: %s.",
                *(name, training.name, ", ".join(training.table.names)),
            )
        if len(shared := rows.ids[np.isin(one.hashes[rows.ids], training.hashes[ids])]):
            log.warning(
                "%s of the %s prompts of data.eval.%s are also trained on (the first: %s), so its score overstates "
                "the gain. Remove them, or use data.holdout.",
                *(f"{len(shared):,}", f"{len(rows):,}", name, rows.place(int(shared[0]))),
            )
    return Data(Rows(training, ids, columns), evals, columns)


def _read_sets(config: DataConfig) -> list[_Set]:
    """The training set, then those of data.eval. One set's problems don't hide another's."""
    wanted = Wanted("data", config.prompt, config.answer, config.template)
    requests: list[tuple[Source, Wanted, int | None]] = [
        (Source("data", config.train, config.subset, config.split), wanted, None)
    ]
    for name, given in config.eval.items():
        key, subset = f"data.eval.{name}", given.subset or (config.subset if given.path == config.train else None)
        wanted = Wanted(key, given.prompt, given.answer, config.template, config.prompt, config.answer)
        requests.append((Source(key, given.path, subset, given.split), wanted, given.limit))
    sets, problems = [], []
    for request in requests:
        try:
            sets.append(_read_set(*request))
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return sets


def _read_set(source: Source, wanted: Wanted, limit: int | None) -> _Set:
    paths, name = find_files(source)
    table = Table(paths, wanted.expected_names(), limit)
    if not (count := len(table.records)):
        raise InputError(f"{name}: has no rows. Give it at least one, with a `prompt`.")
    layout = Layout(wanted, table.names, name)
    scan = _scan(table, layout)
    has_answers = len(scan.unanswered) < count
    title = "Data" if source.is_training else f"Evaluation set {source.key.removeprefix('data.eval.')}"
    log.info("%s: %s rows from %s; %s.", title, f"{count:,}", name, layout.describe(has_answers))

    if layout.answer and not has_answers:
        log.warning("%s: no row has a value in `%s`. Check %s.answer.", name, ".".join(layout.answer), source.key)
    elif has_answers and (rows := scan.unanswered):
        message = "%s of %s rows have no answer (the first: %s). Fill it in, or remove rows such as totals."
        log.warning(message, f"{len(rows):,}", f"{count:,}", table.place(rows[0]))
    if rows := scan.oddly_spaced:
        message = "%s of %s prompts have a no-break space, or a space at either end (the first: %s). These are kept."
        log.info(message, f"{len(rows):,}", f"{count:,}", table.place(rows[0]))
    if not source.is_training and (wanted.prompt or wanted.answer):  # the same rows, read another way, are another set
        scan.digest += _encode([wanted.prompt, wanted.answer])
    hashes, spellings = np.frombuffer(scan.hashes, "<u8"), _spellings(table.names, layout, has_answers)
    return _Set(name, table, layout, scan.contents, hashes, spellings, has_answers, scan.digest)


@dataclass
class _Scan:
    contents: CompressedList[str | Chat] = field(default_factory=CompressedList)
    hashes: bytearray = field(default_factory=bytearray)
    unanswered: list[int] = field(default_factory=list)
    oddly_spaced: list[int] = field(default_factory=list)
    digest: bytes = b""


def _scan(table: Table, layout: Layout) -> _Scan:
    """Checks each row."""
    scan, problems = _Scan(), []
    names = sorted(table.names, key=folded)
    digest = hashlib.sha256(ascii([folded(name) for name in names]).encode())
    for row, record in enumerate(table.records):
        try:
            content, answer = layout.read(record)
            # Text and a lone user's message are the same prompt.
            is_lone = not isinstance(content, str) and len(content) == 1 and content[0]["role"] == "user"
            prompt = _encode(content[0]["content"] if is_lone else content)  # type: ignore[index]
            digest.update(_encode(list(map(record.get, names))))
        except BadRow as problem:
            problems.append(f"{table.place(row)}: {problem}.")
            if len(problems) == _MAX_PROBLEMS:
                problems.append("Later rows were not checked.")
                break
            continue
        scan.contents.append(content)
        scan.hashes += hashlib.blake2b(prompt, digest_size=8).digest()
        if answer is None or answer == "":
            scan.unanswered.append(row)
        if prompt.startswith(b'" ') or prompt.endswith(b' "') or b"\xc2\xa0" in prompt:
            scan.oddly_spaced.append(row)
    if problems:
        raise InputError("\n".join(problems))
    scan.digest = digest.digest()
    return scan


def _encode(value: Any) -> bytes:
    try:
        encoded = _ENCODER.encode(value)
    except UnicodeEncodeError:
        raise BadRow("is not UTF-8, or has half of a surrogate pair (\\ud800...). Save it all as UTF-8") from None
    if len(encoded) > MAX_SIZE:
        raise BadRow(f"{TOO_LARGE}. Shorten it")
    return encoded


def _spellings(names: list[str], layout: Layout, has_answers: bool) -> dict[str, str]:
    """Rewards get a column as the file spells it, and in lower case."""
    spellings = {folded(name): name for name in names} | {name: name for name in names}
    if has_answers and "answer" in spellings and (layout.derivations or layout.answer != (spellings["answer"],)):
        spellings.setdefault("original_answer", spellings["answer"])
    for name, own in list(spellings.items()):
        is_prompt = layout.prompt == (own,)
        if name in REWARD_ARGUMENTS or (is_prompt and folded(name) == "prompt"):
            del spellings[name]
            if not is_prompt:
                log.warning("Rewards don't get the column `%s`, since they have an argument of that name.", name)
    return spellings


def _ids(one: _Set, deduplicate: bool) -> NDArray[np.int64]:
    if not deduplicate:
        return np.arange(len(one.hashes))
    ids = np.sort(np.unique(one.hashes, return_index=True)[1])
    log.info("%s: leaving out %s rows that repeat a prompt.", one.name, f"{len(one.hashes) - len(ids):,}")
    return ids


def _hold_out(one: _Set, count: int) -> NDArray[np.int64]:
    """The prompts with the lowest hashes: a fair sample that neither the seed nor the rows' order changes."""
    firsts = np.unique(one.hashes, return_index=True)[1]
    if count >= len(firsts):
        raise InputError(
            f"data.holdout: {one.name} has {len(firsts):,} different prompts, so holding out {count:,} "
            "leaves none to train on. Lower it."
        )
    return np.sort(firsts[:count])
