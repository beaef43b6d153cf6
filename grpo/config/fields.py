"""Defines what sections are made of: their base class, and the types and traits of their settings."""

import re
from enum import Enum, auto
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo


class Trait(Enum):
    """Says how the product treats a setting. It is in the field's annotation. A section's holds for all its keys."""

    # On resume, a setting must be what the checkpoint was trained with, unless it is free.
    FREE = auto()
    ORDERS_DATA = auto()  # after a change, a place in the data's order means other rows
    DECIDES_SCORE = auto()  # after a change, new scores can't be compared with old ones
    DECIDES_WARM_START = auto()  # after a change, a warm start begins again

    WHOLE_RUN = auto()  # a task of a mix can't have its own
    SECRET = auto()  # it may hold a key or a password, which is not saved; pages and reports show only a digest

    # The setting may name a file, whose path counts from the config's folder.
    MODEL = auto()  # a model's folder, or its name on the Hub
    DATA = auto()  # a file, folder or glob of rows, or a data set on the Hub
    FILE = auto()  # a text file
    PLACE = auto()  # a list of files or folders, which need exist only when a run starts
    CODE = auto()  # `file.py:name` or `package.module:name`, or a list of those
    COMMAND = auto()  # a list of words, of which some are files; or a list of such lists


def traits_of(field: FieldInfo) -> frozenset[Trait]:
    return frozenset(item for item in field.metadata if isinstance(item, Trait))


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", value):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    raise ValueError(f"{value!r} is not a length of time. Write seconds, or 90m, 4h or 04:00:00")


def numbers_as_words(value: Any) -> Any:
    """Turns numbers back into words, since YAML reads the 64 of `[--max-num-seqs, 64]` as a number."""
    if isinstance(value, list):
        return [str(word) if isinstance(word, int | float) else word for word in value]
    return value


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Words = Annotated[list[str], BeforeValidator(numbers_as_words)]


class Section(BaseModel):
    """Is the base of every part of the config: it is frozen, and refuses unknown keys and loose types."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def section_in(field: FieldInfo) -> type[Section] | None:
    """Returns the section that the field holds, be it one, or a list or a dict of them."""
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
