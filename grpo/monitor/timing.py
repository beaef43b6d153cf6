"""Times the parts of each step, and sums up where a run's time went and which setting would speed it up."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from grpo.config import RolloutConfig

RECENT_STEPS = 30  # rates are averaged over this many steps, since single steps vary
_SUMMED = ("step", "wait", "backward", "update", "sync_wait", "write_wait", "generation", "reward", "eval")
_PARTS = ("wait", "backward", "update", "sync", "sync_wait", "write_wait", "eval", "pause")


def seconds_per_step(recent: Iterable[dict[str, Any]]) -> float:
    """Returns the mean time of a step, without pauses and evaluations, which say nothing of the steps to come."""
    return fmean(line["step_seconds"] - line.get("pause_seconds", 0) - line.get("eval_seconds", 0) for line in recent)


class StepTimer:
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
        now, seconds = time.monotonic(), self._seconds
        step_seconds, self._lap_began, self._seconds = now - self._lap_began, now, dict.fromkeys(seconds, 0.0)
        training = step_seconds - seconds["eval_seconds"] - seconds["pause_seconds"]
        busy = (seconds["backward_seconds"] + seconds["update_seconds"]) / training
        return {"step_seconds": step_seconds, **seconds, "learner_busy": busy}


class TimeBreakdown:
    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()

    def add(self, metrics: dict[str, Any]) -> None:
        self._sums.update({part: metrics[f"{part}_seconds"] for part in _SUMMED})
        self._sums.update(trained=metrics["trained_tokens"], sampled=metrics["sampled_tokens"])
        self._sums["step"] -= metrics["pause_seconds"]
        # With no staleness the learner's wait for episodes begins with a wait for its own weights.
        self._sums["sync"] += min(metrics["sync_seconds"], metrics["wait_seconds"])

    def summary(self, rollout: RolloutConfig, uses_vllm: bool) -> str | None:
        if not (sums := self._sums):
            return None
        for_episodes = max(sums["wait"] - sums["sync"], 0)
        scoring = sums["reward"] / (sums["reward"] + sums["generation"])
        seconds = {
            "the learner": sums["backward"] + sums["update"],
            "generation": for_episodes * (1 - scoring),
            "rewards": for_episodes * scoring,
            "syncing": sums["sync_wait"] + sums["sync"],
            "writing": sums["write_wait"],
            **({"evaluation": sums["eval"]} if sums["eval"] else {}),
        }
        waits = rollout.max_staleness and rollout.on_stale != "keep"
        keep = "set rollout.on_stale=keep, so that no step waits for a slow group, or " if waits else ""
        limit = ", and rollout.max_inflight" if rollout.max_inflight else ""
        if sums["trained"] < sums["sampled"] / 2:
            generation = "most sampled tokens were dropped, so see rollout.drop_flat_groups and rollout.truncated"
        elif not rollout.max_staleness:
            generation = f"raise rollout.max_staleness{limit}"
        else:
            generation = f"{keep}raise generator.replicas or rollout.max_staleness{limit}"
            generation = generation if uses_vllm else "use vLLM, on a GPU"
        cures = {
            "the learner": "raise learner.micro_batch_tokens, or try learner.compile=true",
            "generation": generation,
            "rewards": f"{keep}raise the slow reward's `workers`, or rollout.max_staleness{limit}",
            "syncing": "raise learner.groups_per_step, for fewer and larger steps",
            "writing": "raise checkpoint.every, or put run.dir on a faster disk",
            "evaluation": "raise eval.every, or give a set a `limit`",
        }
        shares = ", ".join(f"{part} {time / sums['step']:.0%}" for part, time in seconds.items())
        worst = max(seconds, key=seconds.__getitem__)
        return (
            f"It trained {sums['trained'] / sums['step']:,.0f} tokens a second. The time went to {shares}.\n"
            f"The bottleneck is {worst}: {cures[worst]}."
        )
