"""Finds recorded groups and their images, in bounded time and size. Every call blocks on the disk."""

import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, Literal

from pydantic import BaseModel, Field, FiniteFloat

from grpo import migrations
from grpo.storage.lines import all_lines
from grpo.storage.paths import RunPaths
from grpo.types import Fate, FinishReason

Group = dict[str, Any]

IMAGE = re.compile(r"images/[0-9a-f]{32}\.jpg")
_IMAGE_BYTES = 1_000_000  # far more than a thumbnail takes
_SEARCH_SECONDS = 0.2
_PAGE_CHARACTERS = 2_000_000  # a page ends with the group that passes this
_TEXT_CHARACTERS = 60_000
_GROUP_KEYS = ("group_id", "prompt_id", "epoch", "policy_version")
_TEXT_KEYS = ("completion", "turns", "transcript", "extra", "error")
_EPISODE_KEYS = ("fate", "reward", "rewards", "advantage", "finish_reason")
_EXACT_KEYS = ("fate", "finish_reason", "prompt_id", "group_id", "task")


class Filter(BaseModel):
    """Selects episodes. A group with one that passes is returned whole, since an advantage means nothing alone.

    static/search.js does the same for the groups in a report.
    """

    set: str | None = None  # an evaluation set, in place of the training's episodes
    unfinished: bool = False  # or those that were dropped after the last step
    first_step: int = Field(default=0, ge=0)
    task: str | None = None
    fate: Fate | None = None
    finish_reason: FinishReason | None = None
    flat: bool = False  # only groups in which no episode has an advantage, whether they were dropped or trained on
    penalized: bool = False
    min_reward: FiniteFloat | None = None
    max_reward: FiniteFloat | None = None
    prompt_id: int | None = None
    group_id: int | None = None
    text: str = ""
    order: Literal["newest", "worst", "best"] = "newest"

    def takes(self, episodes: list[dict[str, Any]]) -> bool:
        """Says whether the group of these episodes is wanted."""
        return (not self.flat or self.is_flat(episodes)) and any(map(self.passes, episodes))

    def is_flat(self, episodes: list[dict[str, Any]]) -> bool:
        scored = [episode for episode in episodes if episode["reward"] is not None]
        if self.set is not None:  # an evaluation computes no advantages
            return len(scored) > 1 and len({episode["reward"] for episode in scored}) == 1
        return bool(scored) and not any(episode["advantage"] for episode in scored)

    def passes(self, episode: dict[str, Any]) -> bool:
        reward = math.nan if episode["reward"] is None else episode["reward"]  # NaN is within no bound
        return (
            all(getattr(self, key) in (None, episode[key]) for key in _EXACT_KEYS)
            and (not self.penalized or episode.get("penalized", False))
            and (self.min_reward is None or reward >= self.min_reward)
            and (self.max_reward is None or reward <= self.max_reward)
            and (not self.text or _mentions(episode, self.text))
        )

    def rank(self, group: Group) -> tuple[float, float]:
        """Returns a key that sorts by the worst or best matching episode, and then by their mean. No score is worst."""
        rewards = [episode["reward"] for episode in group["episodes"] if episode["matches"]]
        keys = [-math.inf if reward is None else reward for reward in rewards]
        if self.order != "worst":
            keys = [-key for key in keys]
        return min(keys), sum(keys) / len(keys)


class _Page:
    """Collects the groups of one reply. In the order of rewards, a later group may displace an earlier one."""

    def __init__(self, wanted: Filter, limit: int) -> None:
        self.groups: list[Group] = []
        self._rank = wanted.rank
        self._by_reward = wanted.order != "newest"
        self._limit = limit
        self._sizes: dict[int, int] = {}  # in characters, by the group's `id()`

    def offer(self, group: Group) -> None:
        has_room = len(self.groups) < self._limit
        if has_room or self._rank(group) < self._rank(self.groups[-1]):
            self._sizes[id(group)] = len(json.dumps(group))
            self.groups.append(group)
            if self._by_reward:
                self.groups = sorted(self.groups, key=self._rank)[: self._limit]

    @property
    def is_full(self) -> bool:
        if len(self.groups) >= self._limit and not self._by_reward:
            return True
        return sum(self._sizes[id(group)] for group in self.groups) > _PAGE_CHARACTERS


def find(paths: RunPaths, wanted: Filter, step: int, offset: int, limit: int) -> dict[str, Any]:
    """Returns a page of groups from `step` and `offset` back, maybe short or empty. `next` is None at the end.

    In the order of rewards, a page has the first `limit` of the groups that it went through. The reader merges pages.
    """
    deadline = time.monotonic() + _SEARCH_SECONDS
    page = _Page(wanted, limit)
    for steps_read, current in enumerate(steps_of(paths, wanted, step)):
        if steps_read and time.monotonic() > deadline:  # each page gets further, however slow the disk is
            return {"groups": page.groups, "next": {"step": current, "offset": 0}}
        start = offset if current == step else 0
        for group, end in groups_of(paths, current, wanted, start):
            if group:
                page.offer(group)
            if page.is_full or time.monotonic() > deadline:
                return {"groups": page.groups, "next": {"step": current, "offset": end}}
    return {"groups": page.groups, "next": None}


def steps_of(paths: RunPaths, wanted: Filter, last: int) -> Sequence[int]:
    """Returns the steps that may have such episodes, from `last` back."""
    if wanted.unfinished:
        return [last] if has_unfinished(paths) else []
    if wanted.set is None:
        return range(last, max(wanted.first_step, 1) - 1, -1)
    steps = {line["step"] for line in all_lines(paths.eval_scores) if line["set"] == wanted.set}
    return sorted((step for step in steps if wanted.first_step <= step <= last), reverse=True)


def stored_steps(paths: RunPaths) -> set[int]:
    """Returns the steps that have a file, of training or of an evaluation. Old ones may have been deleted."""
    return {int(re.findall(r"\d+", file.name)[0]) for file in paths.episodes_after(-1)}


def has_unfinished(paths: RunPaths) -> bool:
    """Says whether the last start left dropped episodes. The file outlasts a resume, which writes the config anew."""
    try:
        return paths.unfinished_step.stat().st_mtime >= paths.config.stat().st_mtime
    except FileNotFoundError:
        return False


def groups_of(paths: RunPaths, step: int, wanted: Filter, offset: int = 0) -> Iterator[tuple[Group | None, int]]:
    """Yields each group of a step, or None for one that doesn't pass, with the offset at which the next begins."""
    if wanted.unfinished:
        path = paths.unfinished_step
    elif wanted.set is None:
        path = paths.episodes_of(step)
    else:
        path = paths.eval_episodes_of(step, wanted.set, in_training=True)
    try:
        file = path.open("rb")
    except FileNotFoundError:  # old ones may be deleted to save space
        return
    with file:
        for episodes, end in _read_groups(file, offset, wanted.prompt_id):
            group = _for_display(step, episodes, wanted) if wanted.takes(episodes) else None
            yield group, end


def read_image(paths: RunPaths, name: str) -> bytes | None:
    """Returns the thumbnail that an episode names, or None if that is no name of one, or its file is no JPEG."""
    path = paths.root / name
    if not IMAGE.fullmatch(name) or not path.is_file():
        return None
    with path.open("rb") as file:
        data = file.read(_IMAGE_BYTES + 1)
    is_jpeg = data.startswith(b"\xff\xd8")
    return data if is_jpeg and len(data) <= _IMAGE_BYTES else None


def _mentions(episode: dict[str, Any], phrase: str) -> bool:
    texts = _texts([episode.get(key) for key in ("prompt", *_TEXT_KEYS)])
    return any(phrase.lower() in text.lower() for text in texts)


def _texts(value: Any) -> Iterator[str]:
    """Yields what was said in some messages, without the words of their structure."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "type", "image")]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _read_groups(file: BinaryIO, offset: int, prompt_id: int | None) -> Iterator[tuple[list[Any], int]]:
    # Looking for a prompt goes through a whole run, and looking at bytes is far faster than parsing them.
    mark = b'"prompt_id": ' if prompt_id is None else b'"prompt_id": %d,' % prompt_id
    episodes: list[dict[str, Any]] = []
    file.seek(offset)
    for text in file:
        episode = _parse(text) if mark in text else None
        if episode:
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
    is_whole = isinstance(episode, dict) and episode.keys() >= {*_GROUP_KEYS, *_EPISODE_KEYS}
    return migrations.episode(episode) if is_whole else None


def _for_display(step: int, episodes: list[dict[str, Any]], wanted: Filter) -> Group:
    return {
        "step": step,
        "set": wanted.set,
        "unfinished": wanted.unfinished,
        **{key: episodes[0][key] for key in _GROUP_KEYS},
        "task": episodes[0]["task"],
        "flat": wanted.is_flat(episodes),
        "prompt": _shorten_texts(episodes[0].get("prompt")),
        "episodes": [_episode_for_display(episode, episodes[0], wanted) for episode in episodes],
    }


def _episode_for_display(episode: dict[str, Any], first: dict[str, Any], wanted: Filter) -> dict[str, Any]:
    figures = {key: episode[key] for key in _EPISODE_KEYS}
    texts = {key: _shorten_texts(episode[key]) for key in _TEXT_KEYS if key in episode}
    if episode.get("prompt") != first.get("prompt"):  # the environment's `reset` has asked each something else
        texts["prompt"] = _shorten_texts(episode.get("prompt"))
    figures |= {key: episode[key] for key in ("penalized", "cut_by") if episode.get(key)}
    return figures | texts | {"matches": wanted.passes(episode)}


def _shorten_texts(value: Any) -> Any:
    """Removes the middle of each long text, and keeps the end, where the answer is."""
    if isinstance(value, list):
        return [_shorten_texts(item) for item in value]
    if isinstance(value, dict):
        return {key: _shorten_texts(item) for key, item in value.items()}
    if isinstance(value, str) and len(value) > _TEXT_CHARACTERS:
        extra = len(value) - _TEXT_CHARACTERS
        half = _TEXT_CHARACTERS // 2
        return f"{value[:half]}\n[... {extra:,} more characters are in episodes/ ...]\n{value[-half:]}"
    return value
