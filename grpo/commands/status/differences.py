"""Finds the settings in which runs differ, and words their values for a table."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

from rich.cells import cell_len, set_cell_size

from grpo.commands.status.table import NOTHING, on_one_line

Settings = dict[str, Any]  # by dotted key

_ROWS = " (rows)"  # ends the key of a hash of the rows that a setting names
_CONTEXT = 12  # the characters that are kept before the place where long values begin to differ
# A part is a section that a run may lack: a task, a reward, an agent, and so on. This matches the innermost one.
_PART = re.compile(
    r"(tasks\.[^.]+\.)?(rewards\.[^.]+|environment|agent|warm_start|teacher|model\.lora|model\.vision)(?=\.)"
    r"|tasks\.[^.]+(?=\.)"
)
_NAMED_PART = re.compile(r"(tasks|(?:tasks\.[^.]+\.)?rewards)\.([^.]+)")


def differing(runs: list[Settings]) -> list[Settings]:
    """Returns, for each run, those of its settings in which the runs differ.

    A part that only some runs have is one difference, and its own settings are compared among those runs alone.
    A run without settings, which ended in its start-up, takes no part.
    """
    runs = [settings | _summary_of_parts(settings) for settings in runs]
    parts = [_parts_of(settings) for settings in runs]
    differences: list[Settings] = [{} for _ in runs]
    for key in sorted({key for settings in runs for key in settings}):
        having = [place for place, settings in enumerate(runs) if _applies(key, settings, parts[place])]
        if len({_canonical(runs[place].get(key)) for place in having}) < 2:
            continue
        if key.endswith(_ROWS) and any(key.removesuffix(_ROWS) in found for found in differences):
            continue  # other files are expected to have other rows
        for place in having:
            differences[place][key] = runs[place].get(key)
    return differences


def _applies(key: str, settings: Settings, parts: set[str]) -> bool:
    if key.endswith(_ROWS):  # only a run with a checkpoint has it
        return key in settings
    part = _PART.match(key)
    return part[0] in parts if part else bool(settings)


def _parts_of(keys: Iterable[str]) -> set[str]:
    parts = set()
    for key in keys:
        while part := _PART.match(key):
            key = part[0]  # which may lie within a task
            parts.add(key)
    return parts


def _summary_of_parts(settings: Settings) -> Settings:
    """Returns a list of the tasks' names, lists of the rewards' names, and `true` for each other part."""
    summary: Settings = {}
    for part in sorted(_parts_of(settings)):
        if named := _NAMED_PART.fullmatch(part):
            summary.setdefault(named[1], []).append(named[2])
        else:
            summary[part] = True
    return summary


def _canonical(value: Any) -> str:
    return json.dumps(None if value == [] else value, sort_keys=True, default=str)


def cells_of(key: str, runs: list[Settings], width: int) -> list[str]:
    """Returns each run's value of the setting as a text of at most that width. Different values never look alike."""
    texts = [_text(settings[key]) if key in settings else NOTHING for settings in runs]
    long_texts = list(dict.fromkeys(text for text in texts if cell_len(text) > width))
    shortened = dict(zip(long_texts, _shortened(long_texts, width), strict=True))
    return [shortened.get(text, text) for text in texts]


def _text(value: Any) -> str:
    if value is None or value == []:
        return "none"
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, str) and value == value.strip() and value not in ("", "none", NOTHING):
        return on_one_line(value)
    return on_one_line(json.dumps(value, ensure_ascii=False, default=str))


def _shortened(texts: list[str], width: int) -> list[str]:
    """Keeps the place where the texts begin to differ, or the end of paths, and numbers those that still look alike."""
    if all("/" in text and " " not in text for text in texts):
        ends = ["..." + _start_of(text[::-1], width - 3)[::-1] for text in texts]
        if len(set(ends)) == len(texts):
            return ends
    shared = len(os.path.commonprefix(texts)) if len(texts) > 1 else 0
    start = max(shared - min(_CONTEXT, width // 4), 0)
    rests = ["..." + text[start:] if start else text for text in texts]
    cut = [rest if cell_len(rest) <= width else _start_of(rest, width - 3) + "..." for rest in rests]
    if len(set(cut)) == len(texts):
        return cut
    return [f"{_start_of(rest, width - 7)}... #{number}" for number, rest in enumerate(rests, 1)]


def _start_of(text: str, width: int) -> str:
    return set_cell_size(text, width).rstrip()
