"""Turns an environment's tasks into rows of data. The environment writes what the model reads, and not the row."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from .adapter import Task


def rows_of(tasks: list[Task]) -> Iterator[dict[str, Any]]:
    """Yields the rows. A prompt is what tells one problem from another, as when some are held out."""
    texts = [_text_of(task) for task in tasks]
    mostly_alike = 2 * len(set(texts)) <= len(texts)  # as in a game, whose rules are the prompt of every task
    for task, text in zip(tasks, texts, strict=True):
        digest = hashlib.sha256(json.dumps(task.content, sort_keys=True, default=str).encode()).hexdigest()
        told_apart = f"{text}\n\n[task {digest[:12]}]".lstrip() if mostly_alike or not text else text
        row: dict[str, Any] = {"prompt": [{"role": "user", "content": told_apart}], "task_data": task.data}
        answer = task.content.get("answer")
        yield row | {"answer": answer} if answer not in (None, "") else row


def _text_of(task: Task) -> str:
    if not isinstance(task.prompt, list):
        return (task.prompt or "").strip()
    texts = []
    for message in task.prompt:
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [{"text": content}]
        if message["role"] != "system":
            texts += [part.get("text") or "" for part in parts]
    return "\n\n".join(texts).strip()
