"""Defines what sections are made of: their base class, and the types of their settings."""

import re
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo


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
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def section_in(field: FieldInfo) -> type[Section] | None:
    """Returns the section that the field holds, be it one, or a list or a dict of them."""
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
