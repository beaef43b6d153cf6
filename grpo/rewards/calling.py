"""Loads a reward, calls it in TRL's or verl's convention, and checks what it returns. This runs in the workers."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo import rewards
from grpo.errors import InputError, did_you_mean, shorten
from grpo.images import as_words
from grpo.images.decoding import for_users
from grpo.rewards import messages
from grpo.rewards.shown import conversations_in
from grpo.types import REWARD_ARGUMENTS
from grpo.workers import user_code
from grpo.workers.wire import BadResult
from grpo.workers.worker import Service, is_async, maybe_await

TRANSCRIPTS = "<transcripts>"  # in a request for an agent's episodes, the key of each one's calls of the model
_TRL_HELPERS = ("trainer_state", "log_extra", "log_metric")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_MAX_EXTRA_CHARACTERS = 10_000


@dataclass(frozen=True)
class TrainerState:
    """Holds the fields that rewards read from transformers' class of this name."""

    global_step: int
    max_steps: int
    epoch: float


@dataclass
class Scored:
    """Holds the scores from one call of a reward, and what the reward logged."""

    scores: list[float | None] = field(default_factory=list)
    extra: dict[str, list[Any]] = field(default_factory=dict)  # a value for each completion
    metrics: list[tuple[str, float]] = field(default_factory=list)
    took_messages_for_text: bool = False


class Reward(Service):
    """Serves one reward function in a worker process."""

    def __init__(self, use: str, args: dict[str, Any], columns: list[str], gets_text: bool = False) -> None:
        self._function = _load(use)
        self._args = args
        self._gets_text = gets_text
        self.is_async = is_async(self._function)
        parameters = inspect.signature(self._function).parameters
        self._is_verl = "solution_str" in parameters and "solution_str" not in columns
        inputs = list(_VERL_ARGUMENTS) if self._is_verl else [*REWARD_ARGUMENTS, *columns, *_TRL_HELPERS]
        self._accepted = accepted(self._function, args, inputs)
        if self._is_verl and "ground_truth" in self._accepted and "answer" not in columns:
            raise InputError("it needs `ground_truth`, but the data has none. Set data.answer to its column.")
        self.metadata = {"judges_the_answer": self._judges_the_answer(columns)}
        if _is_built_in(self._function):  # given no completions, each checks its arguments and returns
            asyncio.run(self._call({name: [] for name in inputs}))

    def _judges_the_answer(self, columns: list[str]) -> bool:
        """Says whether the reward is known to judge an answer. A reward for the form has no use for the row."""
        if _is_built_in(self._function):
            partial_credit = (rewards.stated_answer, rewards.json_fields)
            return self._function not in (rewards.matches_format, rewards.length_penalty, *partial_credit)
        return self._is_verl or not inspect.signature(self._function).parameters.keys().isdisjoint(columns)

    async def answer(self, request: dict[str, Any]) -> Scored:
        sees_whole_episodes = self._function is rewards.group_judge and not self._gets_text
        if sees_whole_episodes and TRANSCRIPTS in request:  # an agent writes its own prompts, which the row lacks
            request["completions"] = list(map(conversations_in, request[TRANSCRIPTS]))
            request["prompts"] = [[] for _ in request["completions"]]
        if not sees_whole_episodes and (self._is_verl or self._gets_text or _is_built_in(self._function)):
            request |= {name: list(map(as_words, request[name])) for name in ("prompts", "completions")}
        if not _is_built_in(self._function):
            request |= for_users({name: request[name] for name in self._accepted if name in request})
        if self._is_verl:
            return await self._score_as_verl(request)
        return await self._score_as_trl(request)

    async def _call(self, inputs: dict[str, Any]) -> Any:
        given = {name: inputs[name] for name in self._accepted if name in inputs}  # only some have `environments`
        return await maybe_await(self._function(**given, **self._args))

    async def _score_as_trl(self, inputs: dict[str, Any]) -> Scored:
        scored = Scored()

        def log_extra(column: str, values: Iterable[Any]) -> None:
            scored.extra.setdefault(str(column), []).extend(map(_as_json, values))

        def log_metric(name: str, value: float) -> None:
            if math.isfinite(value):
                scored.metrics.append((str(name), float(value)))

        if self._gets_text:
            inputs["prompts"] = [messages.as_text(prompt, "user") for prompt in inputs["prompts"]]
            inputs["completions"] = [messages.as_text(reply, "assistant") for reply in inputs["completions"]]
        elif not _is_built_in(self._function):
            inputs["completions"] = [
                reply if isinstance(reply, str) else messages.Messages(reply) for reply in inputs["completions"]
            ]
        watched = [completion for completion in inputs["completions"] if isinstance(completion, messages.Messages)]
        try:
            result = await self._call(inputs | {"log_extra": log_extra, "log_metric": log_metric})
        except (TypeError, AttributeError) as error:
            if watched and "Messages" in str(error):
                error.add_note(f"Each completion is a list of messages, not a string. {messages.CURE}")
            raise
        scored.took_messages_for_text = any(completion.taken_for_text for completion in watched)
        scored.scores = _trl_scores(result, len(inputs["completions"]))
        return scored

    async def _score_as_verl(self, inputs: dict[str, Any]) -> Scored:
        rows = [_verl_inputs(inputs, index) for index in range(len(inputs["completions"]))]
        if self.is_async:
            results = await asyncio.gather(*map(self._call, rows))
        else:
            results = [await self._call(row) for row in rows]
        scored = Scored()
        for index, result in enumerate(results):
            extras = dict(result) if isinstance(result, Mapping) and "score" in result else {"score": result}
            scored.scores.append(score(extras.pop("score"), _bad_verl_result))
            for name, value in extras.items():
                extra = _as_json(value)
                column = scored.extra.setdefault(str(name), [None] * len(rows))
                column[index] = extra
                if isinstance(extra, int | float):
                    scored.metrics.append((str(name), float(extra)))
        return scored


def score(value: Any, make_error: Callable[[str], BadResult]) -> float | None:
    """Returns a reward's value as a float, or None for None and NaN. Raises if it is no finite number."""
    if value is None:
        return None
    is_array = bool(getattr(value, "shape", None))
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or is_array:
        raise make_error(f"{shorten(repr(value), 80)} as a score")
    number = float(value)
    if math.isinf(number):
        raise make_error(f"{number} as a score")
    return None if math.isnan(number) else number


def accepted(function: Callable[..., Any], args: dict[str, Any], inputs: list[str], cure: str = "") -> list[str]:
    """Returns the inputs that the function takes: all with `**kwargs`, else those it names. Raises on bad `args`."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    # Built-in rewards take any column. Keep columns from filling their settings, and refuse a misspelt setting.
    settings = [name for name, p in named.items() if p.kind is p.KEYWORD_ONLY and _is_built_in(function)]
    inputs = [name for name in inputs if name not in settings]
    for name in args:
        if name not in named and (_is_built_in(function) or not takes_any):
            known = [known for known in named if known not in inputs]
            advice = did_you_mean(name, known) if known else "Remove it."
            raise InputError(f"it takes no argument {name}. {advice}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in inputs and name not in args:
            if not inputs or name in settings:
                raise InputError(f"it needs `{name}`. Give it in `args`.")
            raise _missing_input(name, inputs, cure)
    return [name for name in inputs if name not in args and (takes_any or name in named)]


def _missing_input(name: str, inputs: list[str], cure: str) -> InputError:
    if not cure:
        column = "Set data.answer to the gold values' column" if name == "answer" else "Add that column"
        cure = f"{column}, or give it in `args`"
    given = ", ".join(other for other in inputs if other not in _TRL_HELPERS)
    return InputError(f"it needs `{name}`, but gets only {given}. {cure}.")


def _trl_scores(result: Any, completions: int) -> list[float | None]:
    if hasattr(result, "tolist"):  # an array or a tensor
        result = result.tolist()
    if isinstance(result, str | bytes | Mapping | set) or not isinstance(result, Iterable):
        raise _bad_trl_result(f"{shorten(repr(result), 80)}, not a list")
    values = list(result)
    if len(values) != completions:
        raise _bad_trl_result(f"{len(values)} scores for {completions} completions")
    return [score(value, _bad_trl_result) for value in values]


def _bad_trl_result(what: str) -> BadResult:
    return BadResult(f"returned {what}. It must return a list with a finite number, or None, for each completion.")


def _bad_verl_result(what: str) -> BadResult:
    return BadResult(f"returned {what}. It must return a finite number, or a dict that has one as `score`.")


def _verl_inputs(inputs: dict[str, Any], index: int) -> dict[str, Any]:
    def column(name: str) -> Any:
        return inputs[name][index] if name in inputs else None

    info = column("extra_info") or {}
    return {
        "data_source": column("data_source") or "",
        "solution_str": messages.as_text(column("completions"), "assistant"),
        "ground_truth": column("answer"),
        "extra_info": dict(info) if isinstance(info, dict) else info,  # a copy, as the completions share one row
    }


def _as_json(value: Any) -> Any:
    """Converts a value to plain JSON of a bounded size, since the run can't unpickle the users' own classes."""
    try:
        text = json.dumps(value.tolist() if hasattr(value, "tolist") else value, allow_nan=False)
    except (TypeError, ValueError):
        return shorten(str(value), _MAX_EXTRA_CHARACTERS)
    return json.loads(text) if len(text) <= _MAX_EXTRA_CHARACTERS else shorten(str(value), _MAX_EXTRA_CHARACTERS)


def _is_built_in(function: Callable[..., Any]) -> bool:
    return any(function is getattr(rewards, name) for name in rewards.__all__)


def _load(use: str) -> Callable[..., Any]:
    source, _, name = use.rpartition(":")
    if not source and name not in rewards.__all__:
        own = "Your own is written file.py:function or package.module:function."
        raise InputError(f"no built-in reward is called {name}. {did_you_mean(name, rewards.__all__)} {own}")
    function: Callable[..., Any] = user_code.load(use) if source else getattr(rewards, name)
    if inspect.isclass(function):
        raise InputError(f"{name} is a class. Name a function, or an instance that can be called.")
    return function
