"""Lists the problems of one data set of reasoning-gym."""

import dataclasses
import enum
import math
import random
import typing
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydantic
from grpo_listing import Refusal, list_rows
from reasoning_gym.composite import DatasetSpec
from reasoning_gym.factory import DATASETS, create_dataset

# These would make the rows differ on the day of a resume.
_WITH_TODAYS_DATE = {("time_intervals", "start_time"), ("time_intervals", "end_time")}


def rows_of(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields each problem, with all that the reward `reasoning_gym` needs in a column of that name."""
    name = job["name"]
    dataset = _dataset(name, job["args"])
    for index in range(len(dataset)):
        random.seed(dataset.seed + index)  # a few data sets draw from the global generators
        np.random.seed((dataset.seed + index) % 2**32)
        try:
            entry = dataset[index]
        except Exception as error:
            raise Refusal(f"{name} can't make problem {index}: {error!r}. Give it other `args`.") from error
        part = entry["metadata"]["source_dataset"] if name == "composite" else name
        metadata = {key: value for key, value in entry["metadata"].items() if (part, key) not in _WITH_TODAYS_DATE}
        problem = {"name": part, "args": _arguments_of(part, job), "answer": entry["answer"], "metadata": metadata}
        row = {
            "prompt": entry["question"],
            "answer": None if entry["answer"] is None else str(entry["answer"]),
            "data_source": part,
            "reasoning_gym": repr(_literal(problem)),
        }
        yield row | {"system": job["system"]} if job["system"] else row


def _arguments_of(part: str, job: dict[str, Any]) -> dict[str, Any]:
    args: dict[str, Any] = job["args"]
    if job["name"] == "composite":
        args = next(spec.get("config") or {} for spec in args["datasets"] if spec["name"] == part)
    return {key: value for key, value in args.items() if key not in ("seed", "size")}


def _dataset(name: str, args: dict[str, Any]) -> Any:
    if name == "composite":
        typed = _typed(name, {key: value for key, value in args.items() if key != "datasets"})
        typed["datasets"] = _parts(args.get("datasets"))
    else:
        typed = _typed(name, args)
    try:
        return create_dataset(name, **typed)
    except (AssertionError, KeyError, OSError, TypeError, ValueError) as error:
        raise Refusal(f"{name} refuses its `args`: {str(error).rstrip('.') or repr(error)}.") from error


def _parts(given: Any) -> list[Any]:
    """Reads the data sets that `composite` mixes."""
    form = "composite needs `args` such as {datasets: [{name: gcd, weight: 1, config: {max_value: 50}}]}."
    if not given or not isinstance(given, list):
        raise Refusal(form)
    parts = []
    for spec in given:
        match spec:
            case {"name": str(name), **rest} if rest.keys() <= {"weight", "config"}:
                config = rest.get("config") or {}
                if not isinstance(config, dict):
                    raise Refusal(form)
                parts.append(DatasetSpec(name, rest.get("weight", 1), _typed(name, config)))
            case _:
                raise Refusal(form)
    return parts


def _typed(name: str, args: dict[str, Any]) -> dict[str, Any]:
    """Checks the arguments' names, and gives them the types that YAML lacks, such as tuples, dates and enums."""
    if name not in DATASETS:
        raise Refusal(f"reasoning-gym has no data set {name}.", name, DATASETS)
    _, config = DATASETS[name]
    known = [field.name for field in dataclasses.fields(config)]
    kinds = typing.get_type_hints(config)
    typed = {}
    for key, value in args.items():
        if key not in known:
            raise Refusal(f"{name} takes no argument {key}.", key, known)
        try:
            typed[key] = None if value is None else pydantic.TypeAdapter(kinds[key]).validate_python(value)
        except pydantic.ValidationError as error:
            raise Refusal(f"the argument {key} of {name} is {value!r}: {error.errors()[0]['msg']}.") from error
    if "seed" in typed and typed["seed"] is None:
        raise Refusal("without a `seed`, a resume would get other problems. Give it a number, or remove it.")
    return typed


def _literal(value: Any) -> Any:
    """Returns what Python can read back from its `repr`. JSON would lose the tuples and sets that scorers compare."""
    if isinstance(value, enum.Enum):
        return _literal(value.value)
    if isinstance(value, np.ndarray | np.generic):
        return _literal(value.tolist())
    if isinstance(value, dict):
        return {_literal(key): _literal(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_literal, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else None  # no scorer reads the others


if __name__ == "__main__":
    list_rows(rows_of)
