"""Reports many tasks' samples together: each kind of finding once, with the names of the tasks that it holds for."""

import logging
from collections.abc import Callable

from grpo.commands.forecast.learning import errors_of, suggested_overrides, warnings_of
from grpo.commands.forecast.sample import Sample
from grpo.config.root import Config

log = logging.getLogger(__name__)

_MOST_NAMED = 30  # tasks


def report_in_sum(samples: list[Sample], config: Config, model_context: int | None) -> None:
    def failures(sample: Sample) -> dict[str, str]:
        errors = errors_of(sample)
        return {"errors": errors} if errors else {}

    def changes(sample: Sample) -> dict[str, str]:
        task = config.by_task[sample.task.name]
        overrides = suggested_overrides(sample, config, model_context)
        return {override.partition("=")[0]: f"Try {task.key(override)}." for override in overrides}

    without_a_signal = [sample.task.name for sample in samples if not sample.signal]
    with_a_signal = len(samples) - len(without_a_signal)
    log.info("\nWill they learn? %d of %d tasks have a group with a signal.", with_a_signal, len(samples))
    if without_a_signal:
        log.info("  Every group is flat in %s.", _naming(without_a_signal))
    if config.warm_start:
        log.info("  That is before the warm start, which may change all of it.")
    _report_by_kind(samples, failures, logging.INFO)
    _report_by_kind(samples, lambda sample: warnings_of(sample, config), logging.WARNING)
    _report_by_kind(samples, changes, logging.INFO)


def _report_by_kind(samples: list[Sample], findings_of: Callable[[Sample], dict[str, str]], level: int) -> None:
    """Logs the first task's finding of each kind, and names the other tasks that have one."""
    by_kind: dict[str, dict[str, str]] = {}  # then by task
    for sample in samples:
        for kind, finding in findings_of(sample).items():
            by_kind.setdefault(kind, {})[sample.task.name] = finding
    for by_task in by_kind.values():
        first, *others = by_task
        also = f"\n  The same goes for {_naming(others)}." if others else ""
        log.log(level, "In the task %s: %s%s", first, by_task[first], also)


def _naming(tasks: list[str]) -> str:
    named = ", ".join(tasks[:_MOST_NAMED])
    unnamed = len(tasks) - _MOST_NAMED
    return f"{named}, and {unnamed} more" if unnamed > 0 else named
