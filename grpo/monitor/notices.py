"""Puts the warnings of one kind together, so that a mix of many sick tasks gets one notice and not one for each."""

from collections.abc import Iterable
from dataclasses import dataclass

from grpo.storage.lines import Line

_MOST_NAMED = 30  # tasks
_MOST_WITH_A_GROUP = 5  # of more tasks, only the names are given


@dataclass(frozen=True)
class Notice:
    """Holds some warnings of one kind, as status.json lists them. The first stands for all."""

    warnings: list[Line]

    @property
    def kind(self) -> str:
        return str(self.warnings[0]["kind"])

    @property
    def tasks(self) -> list[str]:
        return [warning["task"] for warning in self.warnings if warning["task"]]

    @property
    def text(self) -> str:
        """Returns the first warning's message and its groups, and then names the other tasks."""
        first, *others = self.warnings
        sentences = [first["message"]]
        if shown := first["episodes"]:
            ids = ", ".join(str(group["group_id"]) for group in shown)
            sentences.append(f"See group_id {ids} in the episodes of step {shown[0]['step']}.")
        if others:
            sentences.append(f"This warning also holds for {_naming(others)}.")
        return " ".join(sentences)


def by_kind(warnings: Iterable[Line]) -> list[Notice]:
    """Returns a notice for each kind. A warning about the whole run comes before those about its tasks."""
    kinds: dict[str, list[Line]] = {}
    for warning in sorted(warnings, key=lambda warning: warning["task"] is not None):
        kinds.setdefault(warning["kind"], []).append(warning)
    return [Notice(of_kind) for of_kind in kinds.values()]


def _naming(warnings: list[Line]) -> str:
    names = []
    for warning in warnings[:_MOST_NAMED]:
        name = warning["task"]
        if warning["episodes"] and len(warnings) <= _MOST_WITH_A_GROUP:
            name += " (group_id {group_id} of step {step})".format(**warning["episodes"][0])
        names.append(name)
    if len(warnings) == 1:
        return f"the task {names[0]}"
    unnamed = len(warnings) - len(names)
    rest = f", and {unnamed} more that the dashboard lists" if unnamed else ""
    return f"{len(warnings)} tasks: {', '.join(names)}{rest}"
