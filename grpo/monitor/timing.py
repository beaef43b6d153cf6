"""Times the parts of each step, and sums up where a run's time went and which setting would speed it up."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from grpo.config import RolloutConfig

RECENT_STEPS = 30  # rates are averaged over this many steps, since single steps vary
_STAGES = {"generation": "generation", "agent": "the agent", "environment": "the environment", "reward": "rewards"}
_SUMMED = ("step", "wait", "backward", "update", "sync_wait", "write_wait", "eval", *_STAGES)
_PARTS = ("wait", "backward", "update", "sync", "sync_wait", "write_wait", "eval", "pause")


def seconds_per_step(recent: Iterable[dict[str, Any]]) -> float:
    """Returns the mean time of a step, without pauses and evaluations, which say nothing of the steps to come."""
    return fmean(line["step_seconds"] - line.get("pause_seconds", 0) - line.get("eval_seconds", 0) for line in recent)


class StepTimer:
    """Measures how long a step takes, and how much of that each of its parts takes."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys((f"{part}_seconds" for part in _PARTS), 0.0)
        self._lap_began = time.monotonic()

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds[part] += time.monotonic() - began

    def restart(self) -> None:
        """Forgets the time since the last lap, which was no part of a step."""
        self._seconds = dict.fromkeys(self._seconds, 0.0)
        self._lap_began = time.monotonic()

    def lap(self) -> dict[str, float]:
        """Returns the seconds spent in each part since the last call, and starts again from zero."""
        now = time.monotonic()
        step_seconds = now - self._lap_began
        seconds = self._seconds
        self._lap_began = now
        self._seconds = dict.fromkeys(seconds, 0.0)
        training = step_seconds - seconds["eval_seconds"] - seconds["pause_seconds"]
        busy = (seconds["backward_seconds"] + seconds["update_seconds"]) / training
        return {"step_seconds": step_seconds, **seconds, "learner_busy": busy}


class TimeBreakdown:
    """Adds up the times of all steps, to name the run's bottleneck and its cure."""

    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()

    def add(self, metrics: dict[str, Any]) -> None:
        self._sums.update({part: metrics[f"{part}_seconds"] for part in _SUMMED})
        self._sums.update(trained=metrics["trained_tokens"], sampled=metrics["sampled_tokens"])
        self._sums["step"] -= metrics["pause_seconds"]
        # With no staleness the learner's wait for episodes begins with a wait for its own weights.
        self._sums["sync"] += min(metrics["sync_seconds"], metrics["wait_seconds"])

    def summary(self, rollout: RolloutConfig, uses_vllm: bool) -> str | None:
        sums = self._sums
        if not sums:
            return None
        seconds = self._seconds_by_cause()
        shares = ", ".join(f"{cause} {spent / sums['step']:.0%}" for cause, spent in seconds.items())
        worst = max(seconds, key=lambda cause: seconds[cause])
        return (
            f"It trained {sums['trained'] / sums['step']:,.0f} tokens a second. The time went to {shares}.\n"
            f"The bottleneck is {worst}: {self._cures(rollout, uses_vllm)[worst]}."
        )

    def _seconds_by_cause(self) -> dict[str, float]:
        """Splits the wait for episodes between the stages of a group, by the time that it spends in each."""
        sums = self._sums
        for_episodes = max(sums["wait"] - sums["sync"], 0)
        in_all_stages = sum(sums[stage] for stage in _STAGES)
        seconds = {
            "the learner": sums["backward"] + sums["update"],
            **{cause: for_episodes * sums[stage] / in_all_stages for stage, cause in _STAGES.items() if sums[stage]},
            "syncing": sums["sync_wait"] + sums["sync"],
            "writing": sums["write_wait"],
        }
        if sums["eval"]:
            seconds["evaluation"] = sums["eval"]
        return seconds

    def _cures(self, rollout: RolloutConfig, uses_vllm: bool) -> dict[str, str]:
        waits_for_slow_groups = rollout.max_staleness and rollout.on_stale != "keep"
        keep = "set rollout.on_stale=keep, so that no step waits for a slow group, or " if waits_for_slow_groups else ""
        limit = ", and rollout.max_inflight" if rollout.max_inflight else ""
        if self._sums["trained"] < self._sums["sampled"] / 2:
            generation = "most sampled tokens were dropped, so see rollout.drop_flat_groups and rollout.truncated"
        elif not rollout.max_staleness:
            generation = f"raise rollout.max_staleness{limit}"
        elif uses_vllm:
            generation = f"{keep}raise generator.replicas or rollout.max_staleness{limit}"
        else:
            generation = "use vLLM, on a GPU"
        return {
            "the learner": "raise learner.micro_batch_tokens, or try learner.compile=true",
            "generation": generation,
            "the agent": f"make it faster, or {keep}raise agent.workers or rollout.max_staleness{limit}",
            "the environment": f"make it faster or async, or {keep}raise environment.workers or "
            f"rollout.max_staleness{limit}",
            "rewards": f"{keep}raise the slow reward's `workers`, or rollout.max_staleness{limit}",
            "syncing": "raise learner.groups_per_step, for fewer and larger steps",
            "writing": "raise checkpoint.every, or put run.dir on a faster disk",
            "evaluation": "raise eval.every, or give a set a `limit`",
        }
