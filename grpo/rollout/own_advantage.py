"""Calls the users' function for a group's advantages, in a worker, where it can't hang the run."""

import math
import numbers
from functools import partial
from typing import Any

from grpo.config import LearnerConfig, RewardConfig
from grpo.errors import RunError, shorten
from grpo.rewards.calling import accepted
from grpo.types import Episode
from grpo.workers import user_code
from grpo.workers.executor import Executor
from grpo.workers.job import Job
from grpo.workers.wire import BadResult
from grpo.workers.worker import Service, maybe_await

_KEY = "learner.advantage"
_TIMEOUT = 30


def advantage_jobs(config: LearnerConfig) -> list[Job]:
    """Returns the users' advantage function, if there is one, for the executor."""
    if not config.advantage:
        return []
    limits = RewardConfig(use=config.advantage, timeout=_TIMEOUT, workers=1)
    return [Job("advantage", "advantage function", _KEY, limits, partial(_Function, config.advantage))]


class OwnAdvantage:
    """Computes advantages by the function that learner.advantage names."""

    def __init__(self, executor: Executor) -> None:
        self._runner = executor[_KEY]

    async def __call__(self, scored: list[Episode], seed: int) -> list[float]:
        """Returns the episodes' advantages. A failure ends the run, as it would recur for like rewards."""
        if not scored:
            return []
        inputs = _inputs(scored)
        outcome = await self._runner.call(inputs, seed)
        if outcome.kind != "returned":
            if outcome.kind == "bad result":
                what = ""  # the detail says what it returned
            elif outcome.kind == "timed out":
                what = f"took over {_TIMEOUT} s.\n"
            else:
                what = f"{outcome.kind}.\n"
            given = shorten(repr(inputs), 1000)
            raise RunError(f"learner.advantage {what}{outcome.detail.rstrip()}\nMend it. Its input was {given}")
        return list(outcome.value)


def _inputs(episodes: list[Episode]) -> dict[str, Any]:
    return {
        "rewards": [episode.reward for episode in episodes],
        "rewards_by_name": {name: [episode.rewards[name] for episode in episodes] for name in episodes[0].rewards},
        "lengths": [episode.sampled_tokens for episode in episodes],
        "truncated": [episode.finish_reason == "length" for episode in episodes],
    }


class _Function(Service):
    """Runs in the worker, where it calls the function and checks the result."""

    def __init__(self, use: str) -> None:
        self._function = user_code.load(use)
        offered = list(_inputs([Episode()]))
        self._accepted = accepted(self._function, {}, offered, cure="Remove that argument")

    async def answer(self, request: dict[str, Any]) -> list[float]:
        arguments = {name: request[name] for name in self._accepted}
        result = await maybe_await(self._function(**arguments))
        if hasattr(result, "tolist"):
            result = result.tolist()
        count = len(request["lengths"])
        is_list = isinstance(result, list | tuple) and len(result) == count
        if not is_list or not all(isinstance(value, numbers.Real) and math.isfinite(value) for value in result):
            raise BadResult(f"returned {shorten(repr(result), 200)}, and not a list of {count} finite numbers.")
        return [float(value) for value in result]
