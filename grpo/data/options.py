"""Finds the options of a multiple-choice question, in one column or in a column each, and writes them as lines."""

import re
import string
from typing import Any

from grpo.data.record import BadRow, normalize_name, parse_cell, without_nulls

Options = dict[str, Any]  # by label, such as A or 1

LIST_NAME = re.compile(r"(?:(?:answer|mc|multiple)[_ ]?)?(?:options|choices)(?:[_ ]?list)?|endings")
# Of the columns with an option each. The group is the option's label.
_OWN_COLUMN_NAMES = (
    re.compile(r"(?:option|opt|choice|alternative|ending)[_ -]?([a-j]|\d\d?)"),
    re.compile(r"(?:op|ans|answer)[_ -]?([a-j])"),
    re.compile(r"(?:ans|answer)[_ -]?(\d)"),
    re.compile(r"\(?([a-j])[).]?"),
)
_LABEL = re.compile(r"\(?([A-Za-z]|\d\d?)[).]?")
_HAS_ITS_LETTER = re.compile(r"\s*\(?([A-Za-z])\s?[.):]")


def option_columns(names: list[str], gold: Any) -> dict[str, str]:
    """Returns the columns that hold an option each, by their labels. `gold` is one row's gold value."""
    for pattern in _OWN_COLUMN_NAMES:
        matches = {name: pattern.fullmatch(normalize_name(name)) for name in names}
        by_label = {match[1].upper(): name for name, match in matches.items() if match}
        columns = _from_the_first_label(by_label)
        if len(columns) > 1 and _are_options(columns, gold):
            return columns
    return {}


def _from_the_first_label(by_label: dict[str, str]) -> dict[str, str]:
    """Returns the entries in order, from A, 0 or 1 up to the first gap."""
    first_number = 0 if "0" in by_label else 1
    labels = string.ascii_uppercase if "A" in by_label else map(str, range(first_number, 100))
    in_order = {}
    for label in labels:
        if label not in by_label:
            break
        in_order[label] = by_label[label]
    return in_order


def _are_options(columns: dict[str, str], gold: Any) -> bool:
    """Tells options from a sum's operands `a` and `b`, and from the right answers `answer1` and `answer2`."""
    label, first = next(iter(columns.items()))
    if letter_of(gold) in columns:
        return True
    if len(first) == 1:
        return len(columns) >= (3 if first.isupper() else 4)
    return not (label == "1" and normalize_name(first).startswith("ans"))


def letter_of(gold: Any) -> str | None:
    """Returns the gold value as a capital, if it is only a letter."""
    match = _LABEL.fullmatch(str(gold).strip())
    return match[1].upper() if match and match[1].isalpha() else None


def listed_options(value: Any) -> Options | str | None:
    """Returns the options in one cell: by label, or as the text that they are. None if the form is unknown.

    An unknown form must not be shown as it is, since it may mark the right option.
    """
    if isinstance(value, str):
        try:
            value = parse_cell(value, "")
        except BadRow:
            return str(value)
    value = without_nulls(value)
    if isinstance(value, dict) and value.keys() == {"label", "text"}:  # as ARC has them
        value = _paired(value["label"], value["text"])
    if isinstance(value, list):
        value = _labelled([item for item in value if item is not None])
    if not isinstance(value, dict) or not all(_LABEL.fullmatch(str(label)) for label in value):
        return None
    return value if all(isinstance(text, str | int | float) for text in value.values()) else None


def _labelled(items: list[Any]) -> Options | None:
    letters = list(string.ascii_uppercase[: len(items)])
    if not all(isinstance(item, dict) for item in items):
        return _paired(letters, items)
    labels = [item.get("label", item.get("key")) for item in items]
    texts = [item.get("text", item.get("value")) for item in items]
    return _paired(labels, texts) or _paired(letters, texts)


def _paired(labels: Any, texts: Any) -> Options | None:
    """Pairs each text with its label. Labels that are numbers, or that repeat, may say which option is right."""
    are_lists = isinstance(labels, list) and isinstance(texts, list)
    if not are_lists or not all(isinstance(label, str) for label in labels) or len(set(labels)) != len(texts):
        return None
    return dict(zip(labels, texts, strict=False))


def as_lines(options: Options) -> str:
    """Puts each option on a line of its own, after its label, unless they all begin with that."""
    own_letters = [_HAS_ITS_LETTER.match(str(text)) for text in options.values()]
    if [match and match[1].upper() for match in own_letters] == list(options):
        return "\n".join(options.values())
    return "\n".join(f"{label}. {text}" for label, text in options.items())
