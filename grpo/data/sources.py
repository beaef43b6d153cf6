"""Finds the files of a data source: a file, a glob, or a split of a data set in a folder or on the Hub.

A data set is laid out as the Hub documents it. The `datasets` library would do this too, but it also converts
the values ("007" to 7, "NA" to None), and can't tell a split's files offline.
"""

import glob
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from grpo.data.table import SUFFIXES, suffix_of
from grpo.errors import InputError, did_you_mean

log = logging.getLogger(__name__)

_CARD = "README.md"
_NOT_DATA = re.compile(r"(^|/)(\.|__|~\$|(config|state|dataset_(info|infos|dict))\.json$)")
_SHARD = re.compile(r"^(?:data/)?(\w+)-\d{5}-of-\d{5}[^/]*$")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_UNNAMED = ""  # the split of files whose names mention no split

Splits = dict[str, list[str]]


@dataclass(frozen=True)
class DataSource:
    """Holds the config's settings for one training or evaluation set."""

    key: str  # its section of the config: data, or data.eval.NAME
    path: str
    subset: str | None
    split: str | None
    prompt: str | None = None
    answer: str | None = None
    limit: int | None = None
    args: dict[str, Any] = field(default_factory=dict)  # of a library that makes the rows

    @property
    def is_training(self) -> bool:
        return self.key in ("data", "warm_start")

    @property
    def path_key(self) -> str:
        return {"data": "data.train", "warm_start": "warm_start.data"}.get(self.key, self.key)


def find_files(source: DataSource) -> tuple[list[Path], str]:
    """Returns the source's files in reading order, and a description of it for messages."""
    path = Path(source.path)
    if path.is_dir():
        # Unlike Path.glob, this follows links and leaves out what is hidden.
        names = glob.glob("**", root_dir=path, recursive=True)  # noqa: PTH207
        return _from_data_set(source, names, lambda chosen: [path / name for name in chosen])
    if not path.is_absolute() and not path.exists() and not glob.has_magic(source.path):
        from grpo.data.hub import HubDataset  # slow to import

        remote = HubDataset(source.path, source.path_key)
        return _from_data_set(source, remote.names, remote.fetch)
    if source.subset or source.split:
        log.warning("%s: subset and split are for folders and the Hub, so all of %s is read.", source.key, path)
    if path.is_file():
        return [path], source.path
    files = _glob_files(path)
    if not files:
        raise InputError(f"{source.path_key}: no file matches {path}. Check the path.")
    splits = {_split_of(file.name) for file in files} - {_UNNAMED}
    if source.split and len(splits) > 1:
        raise InputError(
            f"{source.key}.split: does not choose among a glob's files, and {path} has the splits "
            f"{', '.join(sorted(splits))}. Set {source.path_key} to their folder, or set the split to null."
        )
    return files, f"{path} ({_count_files(files)})"


def _glob_files(pattern: Path) -> list[Path]:
    # The config's own folder may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    files = [root / name for name in sorted(names) if (root / name).is_file()]
    return [file for file in files if _is_data(file.name)] or files


def _is_data(name: str) -> bool:
    return suffix_of(name) in SUFFIXES and not _NOT_DATA.search(name)


def _count_files(files: Sequence[object]) -> str:
    return "1 file" if len(files) == 1 else f"{len(files):,} files"


def _from_data_set(
    source: DataSource, all_names: list[str], fetch: Callable[[list[str]], list[Path]]
) -> tuple[list[Path], str]:
    names = sorted(filter(_is_data, all_names))
    if not names:
        raise InputError(f"{source.path_key}: {source.path} has no file of these types: {', '.join(SUFFIXES)}.")
    card = fetch([_CARD])[0] if _CARD in all_names else None
    try:
        subsets = _read_subsets(card) if card else {}
        subset, splits = _choose_subset(source, subsets, names)
    except (yaml.YAMLError, OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{card}: its front matter doesn't list `configs` as the Hub documents them ({error!r}). "
            f"Mend it, or set {source.path_key} to the files themselves."
        ) from None
    split = _choose_split(source, splits)
    unnamed = splits.get(_UNNAMED)
    if unnamed and split != _UNNAMED:
        message = "%s: leaving out %s whose name tells no split, such as %s. A glob would read them all."
        log.warning(message, source.path, _count_files(unnamed), unnamed[0])
    parts = []
    if subset:
        parts.append(f"subset {subset}")
    if split:
        parts.append(f"split {split}")
    parts.append(_count_files(splits[split]))
    return fetch(splits[split]), f"{source.path} ({', '.join(parts)})"


def _read_subsets(card: Path) -> dict[str, Any]:
    front = re.match(r"\s*---\s*\n(.*?)\n---", card.read_text("utf-8-sig", errors="replace"), re.DOTALL)
    metadata = yaml.safe_load(front[1]) if front else None
    configs = metadata.get("configs") if isinstance(metadata, dict) else None
    return {str(config["config_name"]): config for config in configs or []}


def _choose_subset(source: DataSource, subsets: dict[str, Any], names: list[str]) -> tuple[str | None, Splits]:
    chosen = source.subset
    if not subsets:  # then a subset is a folder
        if chosen in (None, "default"):
            return None, _splits_by_name(names, "")
        folders = [name.partition("/")[0] for name in names if "/" in name]
        subsets = {folder: {"data_dir": folder} for folder in folders}
    if chosen is None:
        defaults = [name for name, given in subsets.items() if given.get("default") or name == "default"]
        if not defaults and len(subsets) > 1:
            raise InputError(
                f"{source.path}: has several subsets. Set {source.key}.subset to one of: {', '.join(subsets)}."
            )
        chosen = (defaults or list(subsets))[0]
    if chosen not in subsets:
        cure = did_you_mean(chosen, subsets) if subsets else "It has none; set that key to null."
        raise InputError(f"{source.key}.subset: {source.path} has no subset {chosen}. {cure}")
    return chosen, _splits_of_subset(subsets[chosen], names)


def _splits_of_subset(subset: dict[str, Any], names: list[str]) -> Splits:
    """Returns the files of each split. `subset` is an entry of `configs` in the data set's card."""
    folder = f"{subset.get('data_dir') or ''}/"
    folder = folder.removeprefix("./").lstrip("/").replace("//", "/")
    files = subset.get("data_files")
    if not files:
        return _splits_by_name(_match_patterns(names, folder, "**"), folder)
    if isinstance(files, list) and isinstance(files[0], dict):
        return {str(entry["split"]): _match_patterns(names, folder, entry["path"]) for entry in files}
    return {"train": _match_patterns(names, folder, files)}


def _match_patterns(names: list[str], folder: str, patterns: str | list[str]) -> list[str]:
    from fsspec.utils import glob_translate  # type: ignore[import-untyped]

    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        regex = re.compile(re.escape(folder) + glob_translate(pattern.removeprefix("./")))
        found += filter(regex.match, names)
    return list(dict.fromkeys(found))


def _splits_by_name(names: list[str], folder: str) -> Splits:
    splits: Splits = {}
    for name in names:
        splits.setdefault(_split_of(name.removeprefix(folder)), []).append(name)
    return splits


def _split_of(name: str) -> str:
    """Returns a file's split: a shard's prefix, or else the first split that a part of its path mentions."""
    if shard := _SHARD.match(name):
        return shard[1]
    for part in name.lower().split("/"):
        words = set(re.split(r"[-._ \d]+", part))
        if named := [split for split, known in _SPLIT_WORDS.items() if words & known]:
            return named[0]
    return _UNNAMED


def _choose_split(source: DataSource, splits: Splits) -> str:
    named = [split for split in splits if split != _UNNAMED]
    if not named and source.split in (None, "train"):
        candidates = [_UNNAMED]
    elif source.split:
        candidates = [source.split, *(split for split, words in _SPLIT_WORDS.items() if source.split in words)]
    elif source.is_training:
        candidates = ["train"]
    else:
        candidates = ["test", "validation"]
        if len(named) == 1:
            candidates += named
    split = next((split for split in candidates if split in splits), None)
    if split is None:
        others = f"Set it to one of: {', '.join(named)}" if named else "Set it to null"
        raise InputError(
            f"{source.key}.split: {source.path} has no split {' or '.join(dict.fromkeys(candidates))}. "
            f"{others}; or set {source.path_key} to a file or a glob."
        )
    if not splits[split]:
        raise InputError(f"{source.path}: none of the files of its split {split} is there. Download it again.")
    return split
