"""Turns the Python objects in a dict of settings into files in the run folder, which the settings then name.

From there on the run is like any other: its workers load the files, and it resumes and exports by its config.yaml.
"""

import hashlib
import inspect
import json
import os
import tempfile
from collections import Counter
from collections.abc import Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any

from grpo.config import Trait
from grpo.config.object_digest import object_digest
from grpo.config.paths import name_of, places
from grpo.errors import InputError, shorten
from grpo.images.decoding import FILE_STARTS, encode, is_picture
from grpo.types import OBJECT_DIGEST_FILE, OBJECT_FILE


def copied(value: Any) -> Any:
    """Copies the dicts and lists, and no other object, so that the caller's own stay as they are."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(copied, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def store_objects(tree: dict[str, Any], folder: Path) -> None:
    """Writes the tree's rows, functions and classes into the folder, and puts their files' names in their place."""
    _expand_evaluation_sets(tree)
    tasks = tree.get("tasks")
    if isinstance(tasks, dict):
        for task in tasks.values():
            _expand_evaluation_sets(task)
    lambdas = Counter[str]()  # each task numbers its own
    for kind, key, holder, slot in places(tree):
        value = holder[slot]
        if kind is Trait.DATA and not isinstance(value, str | None):
            holder[slot] = str(_stored(_as_jsonl(value, key, folder), folder, "rows.jsonl"))
        elif kind is Trait.CODE and callable(value):
            holder[slot] = _stored_code(value, key, folder, lambdas)


def _expand_evaluation_sets(task: Any) -> None:
    """Writes each evaluation set that is given as its rows in the long form, `NAME: {path: rows}`."""
    match task:
        case {"data": {"eval": sets} as data} if sets is not None:
            named = sets if isinstance(sets, dict) else {"eval": sets}
            if "path" not in named:
                data["eval"] = {
                    name: given if isinstance(given, str | dict) else {"path": given} for name, given in named.items()
                }


def _stored_code(thing: Any, key: str, folder: Path, lambdas: Counter[str]) -> str:
    """Returns the setting that names the function or class. Any but a built-in reward is pickled into the folder."""
    name = name_of(thing)
    if inspect.isfunction(thing) and thing.__module__.startswith("grpo.rewards."):
        return name
    if not name.isidentifier():  # a lambda
        within = key.partition("rewards.")[0]
        lambdas[within] += 1
        name = f"lambda_{lambdas[within]}"
    file = _stored(_pickled(thing, name), folder, OBJECT_FILE)
    file.with_name(OBJECT_DIGEST_FILE).write_text(object_digest(thing))
    return f"{file}:{name}"


def _pickled(thing: Any, name: str) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(thing))
    except Exception as error:  # an object's own code for pickling may raise anything
        raise InputError(
            f"{name} can't be sent to a worker process: {error}. It uses something like a lock, a client or an open "
            "file from outside. Make that inside of it."
        ) from error


def _as_jsonl(rows: Any, key: str, folder: Path) -> bytes:
    if isinstance(rows, Mapping) or not isinstance(rows, Sized):
        cure = "Give a path, a list or a Dataset"
        if isinstance(rows, Mapping):
            cure = 'Give one split, as in dataset["train"]'
        raise InputError(f"{key}: a {type(rows).__name__} is no list of rows. {cure}.")
    lines = []
    for number, row in enumerate(rows):  # type: ignore[arg-type,var-annotated]
        try:
            lines.append(json.dumps({**row}, default=partial(_plain, folder)))
        except (TypeError, ValueError) as error:
            cure = "Make each row a dict of text, numbers, lists and dicts"
            raise InputError(f"{key}: row {number} (from 0) is {shorten(repr(row), 80)}: {error}. {cure}.") from None
    return "\n".join(lines).encode()


def _plain(folder: Path, value: Any) -> Any:
    if is_picture(value) or (isinstance(value, bytes) and value.startswith(FILE_STARTS)):
        content = value if isinstance(value, bytes) else encode(value).data
        file = _stored(content, folder, "image.png")
        return f"../{file.relative_to(folder)}"  # from the rows' file, so that they are the same in any run folder
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if convert := getattr(value, "tolist", None) or getattr(value, "isoformat", None):  # an array, or a date
        return convert()
    raise TypeError(f"JSON has no {type(value).__name__}")


def _stored(content: bytes, folder: Path, name: str) -> Path:
    """Writes a file under its content's hash, so that a run which is using the folder keeps its own."""
    file = folder / hashlib.sha256(content).hexdigest()[:16] / name
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as unfinished:
            unfinished.write(content)
        return Path(unfinished.name).replace(file)
    except OSError as error:
        raise InputError(f"run.dir: can't write {file}: {error.strerror}. Set another run.dir.") from None
