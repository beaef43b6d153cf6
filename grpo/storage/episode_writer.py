"""Writes episodes as JSON lines, and the thumbnails of their images. episodes.py reads them back."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grpo.images import Image, with_parts
from grpo.images.decoding import thumbnail
from grpo.storage import disk
from grpo.storage.lines import Line
from grpo.storage.paths import RunPaths
from grpo.supervisor.masking import masked
from grpo.types import Episode, Group


class EpisodeWriter:
    """Writes files that have a line for each episode, into one run's folder."""

    def __init__(self, paths: RunPaths, save_tokens: bool) -> None:
        self._paths = paths
        self._save_tokens = save_tokens

    def write(self, path: Path, groups: Iterable[Group], step: int | None = None) -> None:
        """Returns when the file is on the disk. With the `step` that took the groups, lines have their staleness."""
        with path.open("w", encoding="utf-8") as file:
            for group in groups:
                for episode in group.episodes:
                    file.write(json.dumps(self._line(group, episode, step)) + "\n")
        disk.sync(path)

    def _line(self, group: Group, episode: Episode, step: int | None) -> Line:
        line: Line = {
            "prompt_id": group.ref.prompt_id,
            "epoch": group.ref.epoch,
            "task": group.ref.task,
            "group_id": group.id,
            "policy_version": group.policy_version,
            "fate": episode.fate,
            "reward": episode.reward,
            "rewards": episode.rewards,
            "advantage": episode.advantage,
            "finish_reason": episode.finish_reason,
            "prompt": self._with_thumbnails(group.prompt_of(episode)),
            "completion": episode.text,
        }
        if episode.turns:
            line["turns"] = self._with_thumbnails(episode.turns)
        if episode.cut_by:
            line["cut_by"] = episode.cut_by
        if episode.error:
            line["error"] = episode.error
        if episode.is_penalized:
            line["penalized"] = True
        if episode.extra:
            line["extra"] = episode.extra
        if episode.transcript:
            line["calls"] = len(episode.transcript)
            line["transcript"] = [
                call | {"messages": self._with_thumbnails(call["messages"])} for call in episode.transcript
            ]
        if group.put_off_epochs:
            line["put_off_epochs"] = group.put_off_epochs
        if step is not None:
            line["staleness"] = max(step - 1 - group.policy_version, 0)
        safe_line: Line = masked(line)
        if not self._save_tokens:
            return safe_line
        tokens = _tokens(group, episode)
        if any(masked(shown) != shown for shown in _in_the_context(group, line)):  # its ids would spell the secret
            tokens = {key: [] for key in tokens}
        return safe_line | tokens

    def _with_thumbnails(self, content: Any) -> Any:
        return with_parts(content, part=self._thumbnail_part)

    def _thumbnail_part(self, image: Image) -> dict[str, Any]:
        """Returns the part that stands for an image in a record, and writes its thumbnail if it is new."""
        file = self._paths.thumbnails / f"{image.key}.jpg"
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            disk.replace_file(file, thumbnail(image), durable=False)
        return {"type": "image", "image": str(file.relative_to(self._paths.root))}


def _in_the_context(group: Group, line: Line) -> list[Any]:
    """Returns all that an episode's tokens were made from."""
    texts = [line.get(key) for key in ("prompt", "completion", "turns", "transcript")]
    return [*texts, group.prompt.template_args, group.prompt.reply_start]


def _tokens(group: Group, episode: Episode) -> Line:
    """Returns the keys that run.save_tokens adds to a line."""
    row = group.completion_row(episode)
    return {
        "prompt_ids": group.prompt.token_ids,
        "completion_ids": row.token_ids,
        "logprobs": row.arrays["logprobs"],
        "mask": row.loss_mask,
        "samples": [
            {"token_ids": sample.token_ids, "loss_mask": sample.loss_mask, "logprobs": sample.arrays["logprobs"]}
            for sample in episode.training_samples()
        ],
    }
