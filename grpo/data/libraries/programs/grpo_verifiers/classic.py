"""Runs an environment that has a function `load_environment`, as those for `verifiers` before 0.4 do."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import math
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

import openai
import verifiers
from grpo_listing import Refusal

from .adapter import Failed, Scores, Task

_IN_THE_CLOUD = {"SandboxEnv", "SandboxMixin"}  # the library's classes that rent a sandbox from Prime Intellect


class Classic:
    """Holds what `load_environment` has returned."""

    def __init__(self, job: dict[str, Any], module: str) -> None:
        name = job["name"]
        if job["env"]:
            raise Refusal("`env` is for verifiers 0.4. Give the arguments of `load_environment` in `settings`.")
        if not importlib.util.find_spec(module):
            raise Refusal(f"{sys.executable} has no module {module}. Install {name} with that Python.")
        load_environment = getattr(importlib.import_module(module), "load_environment", None)
        if not load_environment:
            raise Refusal(f"{name} has no `load_environment`. If it has a taskset, install verifiers 0.4 beside it.")
        parameters = inspect.signature(load_environment).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for key in job["settings"]:
            if key not in parameters and not takes_any:
                raise Refusal(f"{name} takes no setting {key}.", key, parameters)
        self._environment = load_environment(**job["settings"])
        self._connections = openai.DefaultAsyncHttpxClient()  # a new one for each episode would load the certificates
        for part in getattr(self._environment, "envs", [self._environment]):
            if _IN_THE_CLOUD & {kind.__name__ for kind in type(part).__mro__}:
                raise Refusal(f"{name} runs its episodes in Prime Intellect's cloud, which is off. Choose another.")
        if self._environment.requires_group_rollouts:
            raise Refusal(f"{name} has a reward for a whole group, but each episode is scored alone. Choose another.")

    def tasks(self, job: dict[str, Any]) -> Iterator[Task]:
        environment = self._environment
        dataset = environment.build_eval_dataset() if job["evaluates"] else environment.build_dataset()
        if dataset is None and job.get("has_own_settings"):
            dataset = environment.build_dataset()
        if dataset is None and job["evaluates"]:
            raise Refusal(f"{job['name']} has no evaluation set. Hold tasks out of training with data.holdout.")
        if dataset is None:
            raise Refusal(f"{job['name']} has no training set, and is only for evaluation. Choose another.")
        for example in dataset.select(range(min(job["size"] or len(dataset), len(dataset)))):
            content = {key: value for key, value in example.items() if key != "example_id"}
            yield Task(example["prompt"], content, json.dumps(example, default=str))

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with self._connections:
            yield

    async def play(self, task: str, base_url: str, api_key: str, model: str) -> Scores:
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=None, http_client=self._connections)
        wrapped = verifiers.OpenAIChatCompletionsClient(client)
        output = await self._environment.run_rollout(json.loads(task), wrapped, model, {})
        error = output["error"]
        if error and error["error"] != "EmptyModelResponseError":  # an empty reply is only a wrong one
            raise Failed(error["error_chain_repr"])
        rubric = self._environment.rubric
        weights = dict(zip(rubric._get_reward_func_names(), rubric._get_reward_weights(), strict=False))
        scores = {name: (score, weights.get(name, 0.0)) for name, score in (output["metrics"] or {}).items()}
        if math.isclose(sum(score * weight for score, weight in scores.values()), output["reward"], abs_tol=1e-9):
            return scores
        # The rubric sums in a way of its own, as that of several environments in one does.
        return {name: (score, 0.0) for name, (score, _) in scores.items()} | {"reward": (output["reward"], 1.0)}
