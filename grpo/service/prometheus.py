"""Renders /metrics: gauges for the last step, and counters that start from zero with each process."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from grpo.service.history import columns
from grpo.storage.lines import Line
from grpo.storage.run_folder import LIVE

_GAUGES = {
    "reward": ("reward", "Mean reward of the last step"),
    "loss": ("loss", "Loss of the last step"),
    "grad_norm": ("gradient_norm", "Norm of the last gradient, before clipping"),
    "lr": ("learning_rate", "Learning rate of the last step"),
    "entropy": ("entropy_nats", "Mean entropy of the last step's tokens"),
    "kl": ("kl_nats", "Mean KL estimate against the starting model"),
    "logprob_gap": ("logprob_gap_nats", "Mean absolute difference between generator and learner"),
    "staleness_max": ("staleness_max_steps", "Largest staleness of the last step"),
    "completion_tokens": ("completion_mean_tokens", "Mean length of the last step's completions"),
    "truncated_share": ("truncated_ratio", "Share of the last step's completions that were cut"),
    "flat_share": ("flat_groups_ratio", "Share of the last step's groups that were flat"),
    "clip_share": ("clipped_ratio", "Share of the last step's tokens that were clipped"),
    "learner_busy": ("learner_busy_ratio", "Share of the last step in which the learner worked"),
    "mfu": ("model_flops_utilization_ratio", "MFU of the last step"),
    "step_seconds": ("step_duration_seconds", "Wall time of the last step"),
}
_LEARNER_PARTS = ("wait", "backward", "update", "sync_wait", "write_wait", "eval", "pause")


class Exporter(Collector):
    """Turns a run's status and its lines of metrics into Prometheus's text format."""

    def __init__(self, first_step: int) -> None:
        self.first_step = first_step  # the counters count only later steps
        self._totals: Counter[str] = Counter()
        self._evaluations: dict[str, Line] = {}
        self._status: dict[str, Any] = {}

    def add(self, metrics: list[Line], evaluations: list[Line]) -> None:
        new = [line for line in metrics if line["step"] > self.first_step]
        self._totals.update({name: sum(values) for name, values in columns(new)})
        self._evaluations |= {line["set"]: line for line in evaluations}

    def text(self, status: dict[str, Any]) -> bytes:
        self._status = status
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._status_gauges()
        yield from self._step_gauges()
        yield from self._counters()

    def _status_gauges(self) -> Iterator[Metric]:
        status = self._status
        yield _gauge("step", "Optimizer steps taken", status["step"])
        yield _gauge("planned_steps", "learner.steps", status["steps"])
        yield _gauge("checkpoint_step", "Step of the newest checkpoint", status["checkpoint_step"] or 0)
        yield _gauge("remaining_seconds", "Estimate of the time left", status["seconds_left"])
        yield _gauge("quiet_seconds", "Time without progress; it stands still in a pause", status["quiet_seconds"])
        yield _gauge("state", "1 for the run's state", {state: state == status["state"] for state in LIVE}, "state")
        yield _gauge("warning", "1 for each active warning", {each["name"]: 1 for each in status["warnings"]}, "name")
        yield _gauge("pipeline_groups", "Groups in each stage", status["pipeline"], "stage")

    def _step_gauges(self) -> Iterator[Metric]:
        last = self._status["metrics"] or {}
        for key, (name, description) in _GAUGES.items():
            yield _gauge(name, description, last.get(key))
        yield _gauge("reward_part", "Each reward's mean in the last step", last.get("rewards", {}), "name")
        rewards = {name: line["reward"] for name, line in self._evaluations.items()}
        yield _gauge("eval_reward", "Mean reward of the last evaluation", rewards, "set")

    def _counters(self) -> Iterator[Metric]:
        totals = self._totals
        yield _counter("episodes", "Episodes settled", self._under("fates/"), "fate")
        yield _counter("tokens", "Tokens sampled", self._under("tokens_by_fate/"), "fate")
        seconds = {part: totals[f"{part}_seconds"] for part in _LEARNER_PARTS}
        yield _counter("learner_seconds", "Where the learner's time went", seconds, "part")
        yield _counter("reward_failures", "Calls of a reward that gave no score", totals["reward_failures"])
        yield _counter("reward_timeouts", "Calls of a reward that overran", totals["reward_timeouts"])

    def _under(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): total for name, total in self._totals.items() if name.startswith(prefix)}


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    description: str,
    value: Any,
    label: str | None = None,
) -> Metric:
    """Builds a metric from a number, or with `label` from a dict of numbers by label value. It skips None."""
    family = kind(f"grpo_{name}", description, labels=[label] if label else [])
    numbers = value if label else {"": value}
    for key, number in numbers.items():
        if number is not None:
            family.add_metric([key] if label else [], number)
    return family


_gauge = partial(_family, GaugeMetricFamily)
_counter = partial(_family, CounterMetricFamily)
