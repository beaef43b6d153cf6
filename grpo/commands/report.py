"""Implements `grpo report`, which writes the dashboard of one or several runs as one HTML file."""

import json
from pathlib import Path
from typing import Any

import yaml

from grpo.errors import InputError
from grpo.service import page
from grpo.service.history import History
from grpo.service.summary import comparable_settings, summary_of
from grpo.storage import episodes
from grpo.storage.paths import RunPaths
from grpo.supervisor.masking import masked

_MOST_RUNS = 8  # the colours that can be told apart
_EPISODE_CHARACTERS = 8_000_000  # for all runs together
_MOST_STEPS, _LEAST_STEPS = 512, 16


def write_report(run_dirs: list[Path], output: Path | None) -> Path:
    """Writes the report and returns its path: by default report.html, in the run's folder or for several runs here."""
    if len(run_dirs) > _MOST_RUNS:
        raise InputError(f"A report holds up to {_MOST_RUNS} runs, and {len(run_dirs)} were given. Give fewer.")
    output = output or RunPaths(run_dirs[0] if len(run_dirs) == 1 else Path()).report
    if output.is_dir():
        output = RunPaths(output).report
    names = [run_dir.resolve().name for run_dir in run_dirs]
    if len(set(names)) < len(names):
        names = list(map(str, run_dirs))
    try:
        runs = [
            {"name": name, **_view(run_dir, _EPISODE_CHARACTERS // len(run_dirs))}
            for run_dir, name in zip(run_dirs, names, strict=True)
        ]
    except OSError as error:
        raise InputError(f"{error.filename}: can't be read: {error.strerror}. Run as the folder's owner.") from None
    try:
        output.write_text(page.render(masked(runs)), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{output}: can't be written: {error.strerror}. Give another --output.") from None
    return output


def _view(run_dir: Path, room: int) -> dict[str, Any]:
    paths = RunPaths(run_dir)
    status, history, settings = summary_of(run_dir), History(paths), _settings(paths.config)
    while any(history.read_more(status["step"])):
        pass
    return {
        "model": settings.get("model.name", ""),
        "settings": settings,
        "status": {key: status[key] for key in status if key not in ("url", "start_id", "pid", "process_space")},
        "training": history.training.view(),
        "evaluation": history.evaluation.view(),
        **_sample_of_episodes(paths, status["step"], room),
    }


def _settings(path: Path) -> dict[str, Any]:
    try:
        return comparable_settings(yaml.safe_load(path.read_bytes()))
    except FileNotFoundError:  # it ended in its start-up
        return {}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise InputError(f"{path}: is not as a run wrote it. Put it back, or remove it.") from None


def _sample_of_episodes(paths: RunPaths, last: int, room: int) -> dict[str, Any]:
    """Returns as many groups as fit in `room` characters, from steps all over the run."""
    groups: list[episodes.Group] = []
    steps, used, whole = _spread(last), 0, True
    for step in steps:
        enough = min(used + room // min(last, _LEAST_STEPS), room)
        for group, _ in episodes.groups_of(paths, step, episodes.Filter()):
            if used >= enough:
                whole = False
                break
            assert group
            groups.append(group)
            used += len(json.dumps(group))
    return {"groups": sorted(groups, key=lambda group: -group["step"]), "all_groups": whole and len(steps) == last}


def _spread(last: int) -> list[int]:
    """Returns the last step, the first, the middle one, the quarters and so on, so that any prefix spans the run."""
    halvings = (2**power for power in range(_MOST_STEPS.bit_length()))
    steps = (last - (last - 1) * part // parts for parts in halvings for part in range(parts + 1))
    return list(dict.fromkeys(steps)) if last else []
