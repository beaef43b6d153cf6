"""Runs a taskset, which is what an environment is from `verifiers` 0.4 on."""

import contextlib
import importlib.util
import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import pydantic
from grpo_listing import Refusal
from verifiers.v1.clients import BaseClientConfig, EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.runtimes import SubprocessConfig, runtime_is_local
from verifiers.v1.utils import loaders
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing

from . import local
from .adapter import Failed, Scores, Task


class Current:
    """Holds the library's `Env`, set to run on this machine."""

    def __init__(self, job: dict[str, Any], module: str) -> None:
        local.install()
        _check_that_it_has_a_taskset(job["name"], module)
        config = _config_of(job)
        self._seat = _seat_of_the_policy(config, job["name"])
        _refuse_the_cloud(config, "env")
        self._env = loaders.load_environment(config)
        self._task_class = type(self._env.taskset).task_type()

    def tasks(self, job: dict[str, Any]) -> Iterator[Task]:
        taskset = self._env.taskset
        if job["evaluates"] and not job["has_own_settings"]:
            raise Refusal(
                f"{job['name']} has one set of tasks. Hold some out of training with data.holdout, or give this set "
                "`args` that choose others, such as {split: test}."
            )
        size = job["size"] or (None if taskset.bounded else job["size_if_endless"])
        harness = loaders.load_harness(self._env.config.agent_harnesses()[self._seat])
        runtime = getattr(self._env.config, self._seat).runtime
        for task in itertools.islice(taskset, size):
            _check_that_it_runs_here(task, harness, runtime, self._seat)
            data = task.data
            messages = list(map(message_to_wire, data.prompt)) if isinstance(data.prompt, list) else data.prompt
            content = data.model_dump(mode="json", exclude={"idx", "id", "name"})
            yield Task(messages, content, data.model_dump_json())

    def serving(self) -> contextlib.AbstractAsyncContextManager[None]:
        serving: contextlib.AbstractAsyncContextManager[None] = self._env.serving()
        return serving

    async def play(self, task: str, base_url: str, api_key: str, model: str) -> Scores:
        data = self._task_class.data_type().model_validate(json.loads(task))
        [slot] = self._env.slots(self._task_class(data, self._env.config.taskset.task))
        context = ModelContext(model, EvalClientConfig(base_url=base_url, api_key_var=local.KEY_OF_THE_EPISODE))
        with local.keyed(api_key) as on_trace:
            episode = await self._env.run_slot(slot, context, on_trace=on_trace)
        if not self._env.complete(episode):
            errors = [error for part in (*episode.traces, episode) for error in part.errors]
            raise Failed("\n".join(f"{error.type}: {error.message}" for error in errors))
        return _mean_scores([trace for trace in episode.traces if trace.agent.name == self._seat])


def _check_that_it_has_a_taskset(name: str, module: str) -> None:
    if not (importlib.util.find_spec(module) or importlib.util.find_spec(f"verifiers.v1.tasksets.{module}")):
        raise Refusal(f"{sys.executable} has no module {module}. Install {name} with that Python.")
    try:
        loaders.taskset_class(name)
    except (AttributeError, ImportError, TypeError) as error:
        older = "If it has `load_environment`, it is for an older version: install 'verifiers<0.4' beside it."
        raise Refusal(f"{name} has no taskset that loads: {str(error).rstrip('.')}. {older}") from error


def _check_that_it_runs_here(task: Any, harness: Any, runtime: Any, seat: str) -> None:
    try:
        validate_pairing(harness, type(task), resolve_runtime_config(runtime, task))
    except ValueError as error:
        cure = f"Cloud runtimes are off. A local one is set in `env`, as {{{seat}: {{runtime: {{type: docker}}}}}}."
        raise Refusal(f"{str(error).partition('; use ')[0]}. {cure}") from error


def _config_of(job: dict[str, Any]) -> Any:
    """Returns the library's config, with each agent's default changed from a cloud sandbox and a shell to a chat."""
    name = job["name"]
    known = loaders.taskset_config_type(name).model_fields
    for key in job["settings"]:
        if key not in known:
            raise Refusal(f"{name} takes no setting {key}.", key, known)
    given = job["env"]
    taskset = given.get("taskset", {}) | job["settings"] | {"id": name}
    try:
        config = loaders.resolve_env_config(given | {"taskset": taskset})
    except pydantic.ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise Refusal(f"{name} refuses its settings: {faults}.") from error
    has_its_own_harness = loaders.default_harness_id(name) == name
    for seat, agent in agent_config_fields(config).items():
        if not runtime_is_local(agent.runtime) and "runtime" not in given.get(seat, {}):
            agent.runtime = SubprocessConfig()
        if agent.harness is None and not has_its_own_harness:
            agent.harness = loaders.harness_config_type("null")(id="null")
    return config


def _seat_of_the_policy(config: Any, name: str) -> str:
    seats: list[str] = [seat for seat, agent in agent_config_fields(config).items() if agent.client is None]
    if len(seats) != 1:
        raise Refusal(
            f"{name} has the agents {', '.join(agent_config_fields(config))}, of which one is trained. In `env`, give "
            "each other a `model`, and a `client` with `base_url` and `api_key_var`."
        )
    return seats[0]


def _refuse_the_cloud(value: Any, key: str) -> None:
    """Looks through the config for a runtime that is not local, and for a model whose address is left to a default."""
    if key.endswith(".runtime") and isinstance(value, pydantic.BaseModel) and not runtime_is_local(value):
        raise Refusal(f"{key}: cloud runtimes are off. Set it to {{type: subprocess}}.")
    if isinstance(value, BaseClientConfig) and value.base_url.startswith("off://"):
        raise Refusal(f"{key}: would send the episodes to {PRIME_INFERENCE_HOST}. Give it a `base_url`.")
    if isinstance(value, pydantic.BaseModel | list):
        for name, inner in enumerate(value) if isinstance(value, list) else value:
            _refuse_the_cloud(inner, f"{key}.{name}")


def _mean_scores(traces: list[Any]) -> Scores:
    """Takes the policy's traces, of which an episode usually has one."""
    scores = defaultdict(list)
    weights = {}
    for trace in traces:
        for name, value in trace.metrics.items():
            if value is not None and name not in trace.rewards:
                scores[name].append(value)
        for name, reward in trace.rewards.items():
            if reward is not None:
                scores[name].append(reward.score)
                weights[name] = reward.weight
    return {name: (fmean(values), weights.get(name, 0.0)) for name, values in scores.items()}
