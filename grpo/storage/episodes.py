"""Finds groups in episodes/, newest first, in bounded time and size. Every call blocks on the disk."""

import json
import math
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

from pydantic import BaseModel, FiniteFloat

from grpo.storage.paths import RunPaths
from grpo.types import ONLY_TASK, Fate

Group = dict[str, Any]

_SEARCH_SECONDS = 0.2
_PAGE_CHARACTERS = 2_000_000  # a page ends with the group that passes this
_TEXT_CHARACTERS = 60_000
_GROUP_KEYS = ("group_id", "prompt_id", "epoch", "policy_version")
_TEXT_KEYS = ("completion", "turns", "transcript", "extra")
_EPISODE_KEYS = ("fate", "reward", "rewards", "advantage", "finish_reason")


class Filter(BaseModel):
    """Selects episodes. A group with one that passes is returned whole, since an advantage means nothing alone."""

    fate: Fate | None = None
    min_reward: FiniteFloat | None = None
    max_reward: FiniteFloat | None = None
    prompt_id: int | None = None

    def passes(self, episode: dict[str, Any]) -> bool:
        reward = math.nan if episode["reward"] is None else episode["reward"]
        return (
            self.fate in (None, episode["fate"])
            and self.prompt_id in (None, episode["prompt_id"])
            and (self.min_reward is None or reward >= self.min_reward)
            and (self.max_reward is None or reward <= self.max_reward)
        )


def find(paths: RunPaths, wanted: Filter, step: int, offset: int, limit: int) -> dict[str, Any]:
    """Returns a page of groups from `step` and `offset` on, maybe short or empty. `next` is None after step 1."""
    deadline, size = time.monotonic() + _SEARCH_SECONDS, 0
    groups: list[Group] = []
    while step >= 1:
        for group, end in groups_of(paths, step, wanted, offset):
            if group:
                groups.append(group)
                size += len(json.dumps(group))
            if len(groups) >= limit or size > _PAGE_CHARACTERS or time.monotonic() > deadline:
                return {"groups": groups, "next": {"step": step, "offset": end}}
        step, offset = step - 1, 0
        if time.monotonic() > deadline:
            break
    return {"groups": groups, "next": {"step": step, "offset": 0} if step >= 1 else None}


def groups_of(paths: RunPaths, step: int, wanted: Filter, offset: int = 0) -> Iterator[tuple[Group | None, int]]:
    """Yields each group of a step, or None for one that doesn't pass, with the offset at which the next begins."""
    try:
        file = paths.episodes_of(step).open("rb")
    except FileNotFoundError:  # old ones may be deleted to save space
        return
    with file:
        for episodes, end in _read_groups(file, offset, wanted.prompt_id):
            yield _for_display(step, episodes, wanted) if any(map(wanted.passes, episodes)) else None, end


def _read_groups(file: BinaryIO, offset: int, prompt_id: int | None) -> Iterator[tuple[list[Any], int]]:
    # Looking for a prompt goes through a whole run, and looking at bytes is far faster than parsing them.
    mark = b'"prompt_id": ' if prompt_id is None else b'"prompt_id": %d,' % prompt_id
    episodes: list[dict[str, Any]] = []
    file.seek(offset)
    for text in file:
        if mark in text and (episode := _parse(text)):
            if episodes and episode["group_id"] != episodes[0]["group_id"]:
                yield episodes, offset
                episodes = []
            episodes.append(episode)
        offset += len(text)
    if episodes:
        yield episodes, offset


def _parse(text: bytes) -> dict[str, Any] | None:
    try:
        episode = json.loads(text, parse_constant=lambda _: None)  # unlike msgspec, it takes half a surrogate pair
    except ValueError:  # cut short by a kill, or a reader's offset that is no line's start
        return None
    return episode if isinstance(episode, dict) and episode.keys() >= {*_GROUP_KEYS, *_EPISODE_KEYS} else None


def _for_display(step: int, episodes: list[dict[str, Any]], wanted: Filter) -> Group:
    return {
        "step": step,
        **{key: episodes[0][key] for key in _GROUP_KEYS},
        "task": episodes[0].get("task", ONLY_TASK),
        "prompt": _shorten_texts(episodes[0].get("prompt")),
        "episodes": [
            {key: episode[key] for key in _EPISODE_KEYS}
            | {key: _shorten_texts(episode[key]) for key in _TEXT_KEYS if key in episode}
            | {"matches": wanted.passes(episode)}
            for episode in episodes
        ],
    }


def _shorten_texts(value: Any) -> Any:
    """Removes the middle of each long text, and keeps the end, where the answer is."""
    if isinstance(value, list):
        return [_shorten_texts(item) for item in value]
    if isinstance(value, dict):
        return {key: _shorten_texts(item) for key, item in value.items()}
    if isinstance(value, str) and (extra := len(value) - _TEXT_CHARACTERS) > 0:
        half = _TEXT_CHARACTERS // 2
        return f"{value[:half]}\n[... {extra:,} more characters are in episodes/ ...]\n{value[-half:]}"
    return value
