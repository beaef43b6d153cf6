"""Implements `grpo report`, which writes the dashboard of one or several runs as one HTML file."""

import base64
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.service import page
from grpo.service.view import RunView, explaining_read_errors, views_of
from grpo.storage import episodes
from grpo.storage.episodes import Filter
from grpo.storage.lines import all_lines
from grpo.storage.paths import RunPaths
from grpo.supervisor.masking import masked

_EPISODE_CHARACTERS = 8_000_000  # for all runs together, with their images
_LEAST_FILES = 32  # of episodes, that get a turn before any gets a second one


def write_report(run_dirs: list[Path], output: Path | None) -> Path:
    """Writes the report and returns its path: by default report.html, in the run's folder or for several runs here."""
    views = views_of(run_dirs)
    output = output or RunPaths(run_dirs[0] if len(run_dirs) == 1 else Path()).report
    if output.is_dir():
        output = RunPaths(output).report
    runs = {}
    room = _EPISODE_CHARACTERS
    with explaining_read_errors():
        # The smallest first, so that the others get the room that it leaves.
        for done, view in enumerate(sorted(views, key=_episode_bytes)):
            run = view.catch_up({})
            for key in ("url", "start_id", "pid", "process_space"):
                run["status"].pop(key, None)
            sample = _Sample(view.paths, room // (len(views) - done))
            runs[view] = run | sample.take(run["status"])
            room -= sample.used
    try:
        output.write_text(page.render(masked([runs[view] for view in views])), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{output}: can't be written: {error.strerror}. Give another --output.") from None
    return output


def _episode_bytes(view: RunView) -> int:
    return sum(file.stat().st_size for file in view.paths.episodes_after(-1))


class _Sample:
    """Collects as many of a run's groups as fit in `room` characters, with each of their images once."""

    def __init__(self, paths: RunPaths, room: int) -> None:
        self.used = 0
        self._paths = paths
        self._room = room
        self._is_whole = True  # no group has been left out
        self._groups: dict[tuple[Any, ...], episodes.Group] = {}
        self._images: dict[str, str] = {}

    def take(self, status: dict[str, Any]) -> dict[str, Any]:
        turns = deque((step, wanted, 0) for step, wanted in self._files(status))
        # One huge group that doesn't fit must not end it while much room is left.
        while turns and (self._is_whole or self.used < 0.95 * self._room):
            step, wanted, offset = turns.popleft()
            enough = self.used + self._room // _LEAST_FILES
            for group, end in episodes.groups_of(self._paths, step, wanted, offset):
                if group and (not self._add(group) or self.used > enough):
                    turns.append((step, wanted, end))
                    break
        groups = sorted(self._groups.values(), key=lambda group: -group["step"])
        return {"groups": groups, "images": self._images, "all_groups": self._is_whole}

    def _files(self, status: dict[str, Any]) -> Iterator[tuple[int, Filter]]:
        """Yields first what warnings and a failure lead to, and then training and evaluations by turns."""
        for warning in status["warnings"]:
            for shown in warning["episodes"]:
                yield shown["step"], Filter(group_id=shown["group_id"])
        sets = dict.fromkeys(line["set"] for line in all_lines(self._paths.eval_scores))
        kinds = [Filter(unfinished=True), Filter(), *(Filter(set=name) for name in sets)]
        last_step = status["step"]
        stored = episodes.stored_steps(self._paths) | {last_step}
        spreads = []
        for kind in kinds:
            of_kind = episodes.steps_of(self._paths, kind, last_step)
            spreads.append(_spread([step for step in of_kind if step in stored]))
        for steps in zip_longest(*spreads):
            for step, kind in zip(steps, kinds, strict=True):
                if step is not None:
                    yield step, kind

    def _add(self, group: episodes.Group) -> bool:
        """Keeps the group if it fits, and returns whether it did."""
        key = (group["set"], group["unfinished"], group["step"], group["group_id"])
        if key in self._groups:
            return True
        text = page.as_json(group)
        names = set(episodes.IMAGE.findall(text)) - self._images.keys()
        found = {name: episodes.read_image(self._paths, name) for name in names}
        images = {name: base64.b64encode(image).decode() for name, image in found.items() if image}
        size = len(text) + len(page.as_json(images))
        if self.used + size > self._room:
            self._is_whole = False
            return False
        self.used += size
        self._groups[key] = group
        self._images |= images
        return True


def _spread(steps: Sequence[int]) -> list[int]:
    """Returns the last step, the first, the middle one, the quarters and so on, so that any prefix spans the run."""
    if not steps:
        return []
    spread = []
    for halvings in range(len(steps).bit_length() + 1):
        parts = 2**halvings
        spread += [steps[(len(steps) - 1) * part // parts] for part in range(parts + 1)]
    return list(dict.fromkeys(spread))
