"""Defines the values that flow from the data to the gradient. Read this file first, and orchestrator/loop.py next.

    PromptRef ─► Prompt ─► Completion ─► Episode ─► Group ─► TrainingSample

The prompt source names a row of the data (`PromptRef`), which is rendered and tokenised (`Prompt`). An environment
has the generator continue it (`Completion`), once or for several turns, and so makes an attempt at it (`Episode`).
The rewards of one prompt's attempts (`Group`) are compared, which gives their advantages. The learner gets only rows
of tokens (`TrainingSample`). A `Task`, in rollout/task.py, holds the data, environment and rewards that do all this.

A policy version is the number of steps behind some weights: step n trains version n - 1 into version n.
"""

import bisect
import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from statistics import fmean
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from grpo.media import Media, ModelInput

if TYPE_CHECKING:  # importing transformers takes seconds
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
Chat = list[dict[str, Any]]  # messages, each with a `role` and a `content`
FinishReason = Literal["stop", "length"]
Arrays = dict[str, list[Any]]  # by name, each with an entry for each token: a number, a list of numbers, or bytes
# By name, what the model is told while it predicts each token, such as the experts to use. An array's entries are
# equally long, but for those of which nothing is known, which are empty. Nothing predicts a row's first token.
InputArrays = dict[str, list[bytes]]

OBJECT_FILE = "object.pickle"  # holds a function or a class that `grpo.train` was given
OBJECT_DIGEST_FILE = "object.digest"  # beside it, a hash of its code that stays the same from process to process
UNWARMED = -1  # the policy version of the weights before a warm start, since the warmed model is version 0
PARTLY_WARMED = -2
EVALUATION_EPOCH = -1  # every evaluation samples with the same seeds, so that chance moves a curve less
REWARD_ARGUMENTS = ("prompts", "completions", "completion_ids")  # a reward gets these, and the data's columns


def hashed_seed(*parts: int) -> int:
    """Derives a sampling seed. vLLM gives completion i the seed plus i, so neighbouring seeds would share samples."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()) >> 2


def gold_texts(answer: Any) -> list[str]:
    """Returns a row's gold value as a reply would give it. A list of plain values offers several right answers."""
    if isinstance(answer, list) and not any(isinstance(member, dict | list) for member in answer):
        return [text for member in answer for text in gold_texts(member)]
    if isinstance(answer, dict | list):
        return [json.dumps(answer, ensure_ascii=False, default=str)]
    if isinstance(answer, float) and answer.is_integer():  # pandas makes floats of whole numbers when one is missing
        answer = int(answer)
    text = "" if answer is None else str(answer).strip()
    return [text] if text else []


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Returns how many items two lists or texts have in common at their start."""
    return bisect.bisect(range(min(len(a), len(b))), False, key=lambda last: a[: last + 1] != b[: last + 1])


@dataclass(frozen=True)
class PromptRef:
    """Names one row of the data in one epoch, which is all that a checkpoint must keep of a prompt in flight."""

    epoch: int
    prompt_id: int
    attempt: int = 0  # counts the times that its group went stale and was sampled again
    task: str = ""

    def seed(self, run_seed: int) -> int:
        return hashed_seed(run_seed, self.epoch, self.prompt_id, self.attempt)


@dataclass(frozen=True)
class Prompt:
    """Holds a row of the data: its content for rewards and people, its tokens for the model, and its other columns."""

    content: str | Chat
    token_ids: list[int]
    columns: dict[str, Any] = field(default_factory=dict)
    template_args: dict[str, Any] = field(default_factory=dict)  # the row's own, such as its tools
    reply_start: str = ""  # the row's beginning of the reply, which the model continues
    as_in_the_row: str | Chat = ""  # the content before it was made a chat, for an agent
    fault: str = ""  # why it can't be played, if that shows only when the row is read whole
    media: Media = ()

    @property
    def model_input(self) -> ModelInput:
        return ModelInput(self.token_ids, self.media)

    def read_as(self, model_input: ModelInput) -> Self:
        """Returns the prompt with other tokens and media, as when an environment has added to it."""
        return replace(self, token_ids=model_input.token_ids, media=model_input.media)


@dataclass(frozen=True)
class Completion:
    """Holds the tokens that the generator sampled in one call, and the context that it sampled them in."""

    prompt_ids: list[int]
    token_ids: list[int]  # with the stop token
    logprobs: list[float]  # of the distribution that was sampled
    finish_reason: FinishReason
    policy_version: int  # that of its first token; a weight sync may give later tokens a newer one
    continues: bool = False  # its context is the episode's last row and then `prompt_ids`, which saves memory
    arrays: Arrays = field(default_factory=dict)  # whatever else the learner needs to know of each sampled token
    media: Media = ()  # among `prompt_ids`
    input_arrays: InputArrays = field(default_factory=dict)  # for the tokens of `prompt_ids`, and then the sampled ones

    @property
    def context(self) -> ModelInput:
        return ModelInput(self.prompt_ids, self.media)

    @property
    def whole(self) -> ModelInput:
        """Returns its context, and then the sampled tokens."""
        return ModelInput(self.prompt_ids + self.token_ids, self.media)

    def with_context(self, context: ModelInput, continues: bool = False) -> Self:
        """Returns the completion with only the end of its context."""
        left_out = len(self.prompt_ids) - len(context)
        input_arrays = {name: entries[left_out:] for name, entries in self.input_arrays.items()}
        return replace(
            self, prompt_ids=context.token_ids, media=context.media, continues=continues, input_arrays=input_arrays
        )

    def following(self, earlier: Sequence["Completion"]) -> Self:
        """Returns the completion with the earlier ones, which it continues, as a part of its context."""
        context = ModelInput.joined([*(completion.whole for completion in earlier), self.context])
        input_arrays = _joined_input_arrays([*earlier, self])
        return replace(
            self, prompt_ids=context.token_ids, media=context.media, continues=False, input_arrays=input_arrays
        )

    def first(self, count: int) -> Self:
        """Returns the completion with only its first `count` sampled tokens."""
        arrays = {name: values[:count] for name, values in self.arrays.items()}
        input_arrays = {name: entries[: len(self.prompt_ids) + count] for name, entries in self.input_arrays.items()}
        shortened = replace(self, token_ids=self.token_ids[:count], logprobs=self.logprobs[:count])
        return replace(shortened, arrays=arrays, input_arrays=input_arrays)


def _joined_input_arrays(completions: Sequence[Completion]) -> InputArrays:
    joined: InputArrays = {name: [] for completion in completions for name in completion.input_arrays}
    for name, entries in joined.items():
        for completion in completions:  # one turn may have an array that another lacks
            entries += completion.input_arrays.get(name) or [b""] * len(completion.whole)
    return joined


@dataclass(frozen=True)
class TrainingSample:
    """Holds one row of tokens for the learner, with named arrays that have an entry for each token.

    A rollout's sample has the arrays `logprobs`, which are the generator's, and `advantages`. Any part may add
    another, and the loss then finds it in its micro-batch under the same name. No code between the two knows of it.
    An input array likewise reaches the model's call, and has entries for the prompt too.
    """

    token_ids: list[int]  # the prompt's too
    loss_mask: list[bool]  # True for the trained tokens, which are those that the policy sampled
    arrays: Arrays = field(default_factory=dict)  # an entry is 0 where the token is not trained
    policy_version: int = 0  # of the weights that sampled its first token
    episode_tokens: int = 0  # the trained tokens in all rows of its episode; 0 if this is the only row
    temperature: float | None = None  # that it was sampled at, if that is not the run's
    media: Media = ()
    input_arrays: InputArrays = field(default_factory=dict)

    @property
    def model_input(self) -> ModelInput:
        return ModelInput(self.token_ids, self.media)

    @property
    def trained_tokens(self) -> int:
        return sum(self.loss_mask)

    def trained(self, name: str) -> list[Any]:
        """Returns an array's entries for the trained tokens."""
        return list(itertools.compress(self.arrays[name], self.loss_mask))

    def with_array(self, name: str, values: Sequence[Any]) -> Self:
        """Returns the sample with one more array. `values` has an entry for each trained token."""
        assert len(values) == self.trained_tokens, f"{name} has {len(values)} entries for {self.trained_tokens} tokens"
        zero = _zero_like(values[0]) if values else 0.0
        remaining = iter(values)
        array = [next(remaining) if is_trained else zero for is_trained in self.loss_mask]
        return replace(self, arrays=self.arrays | {name: array})

    def after(self, count: int) -> Self:
        """Returns the row without its first `count` tokens."""
        arrays = {name: values[count:] for name, values in self.arrays.items()}
        input_arrays = {name: entries[count:] for name, entries in self.input_arrays.items()}
        rest = self.model_input[count:]
        shortened = replace(self, token_ids=rest.token_ids, loss_mask=self.loss_mask[count:], media=rest.media)
        return replace(shortened, arrays=arrays, input_arrays=input_arrays)


def zeros_of(all_arrays: Iterable[Arrays]) -> dict[str, Any]:
    """Returns, for each array that any of them has, the entry for a token of which that array says nothing."""
    return {name: _zero_like(values[0]) for arrays in all_arrays for name, values in arrays.items()}


def _zero_like(entry: Any) -> Any:
    return [_zero_like(number) for number in entry] if isinstance(entry, list) else type(entry)(0)


class Fate(StrEnum):
    """Says what became of an episode. Every episode gets exactly one, and it is stored in the run folder."""

    TRAINED = "trained"
    FLAT = "flat"  # its group's rewards were all equal, so it had no advantage
    TRUNCATED = "truncated"  # a limit cut it short, and rollout.truncated leaves such episodes out
    STALE = "stale"  # its weights were too old; only after this fate is the prompt sampled again
    FAILED = "failed"  # it got no reward, as something failed that it is not penalised for


class Attributes(SimpleNamespace):
    """Holds a copy of the attributes of an episode's instance of the environment, for the rewards."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Rewards get only an environment's small attributes of plain data, and `{name}` is none. "
            "Store the value in one, or give the class a `get_reward`."
        )


@dataclass
class Episode:
    """Holds one attempt at a prompt, also called a trajectory: what the model wrote, and what that earned."""

    completions: list[Completion] = field(default_factory=list)  # one for each turn of the model
    text: str = ""  # of the last completion
    turns: Chat = field(default_factory=list)  # the messages after the prompt, if it was a conversation
    cut_by: str | None = None  # the setting whose limit ended it early
    rewards: dict[str, float | None] = field(default_factory=dict)  # by name
    extra: dict[str, Any] = field(default_factory=dict)  # what the rewards logged about it, as plain JSON
    reward: float | None = None  # the weighted sum, or None if no reward gave a score
    advantage: float = 0.0
    fate: Fate | None = None  # None while it is on its way to the learner
    transcript: list[dict[str, Any]] = field(default_factory=list)  # each call of an agent
    environment: Attributes | None = None  # as a class of tools ended it
    opening: Chat = field(default_factory=list)  # the messages that the environment's `reset` added to the prompt
    error: str = ""  # how its agent, its environment or a reward failed
    is_penalized: bool = False  # for that error: no reward scores it, and it gets the lowest reward of its group

    @property
    def finish_reason(self) -> FinishReason:
        return "length" if self.cut_by else "stop"

    @property
    def rows(self) -> int:
        """Returns the number of its training samples."""
        return sum(not completion.continues for completion in self.completions)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)

    def training_samples(self) -> list[TrainingSample]:
        """Returns rows in which each sampled token has its loss once, in the very context that it was sampled in.

        A completion that continues the one before it extends that one's row. Any other begins a new row.
        """
        rows: list[list[Completion]] = []
        for completion in self.completions:
            if not completion.continues:
                rows.append([])
            rows[-1].append(completion)
        episode_tokens = self.sampled_tokens if len(rows) > 1 else 0
        return [self._sample_of(row, episode_tokens) for row in rows]

    def _sample_of(self, row: list[Completion], episode_tokens: int) -> TrainingSample:
        loss_mask: list[bool] = []
        arrays: Arrays = {}
        zeros = zeros_of(completion.arrays for completion in row) | {"logprobs": 0.0, "advantages": 0.0}
        for completion in row:
            unsampled = len(completion.prompt_ids)
            sampled = len(completion.token_ids)
            loss_mask += [False] * unsampled + [True] * sampled
            own = completion.arrays | {"logprobs": completion.logprobs, "advantages": [self.advantage] * sampled}
            for name, zero in zeros.items():
                values = own.get(name) or [zero] * sampled  # one turn may have an array that another lacks
                arrays.setdefault(name, []).extend([zero] * unsampled + values)
        whole = ModelInput.joined(completion.whole for completion in row)
        policy_version = row[0].policy_version
        sample = TrainingSample(whole.token_ids, loss_mask, arrays, policy_version, episode_tokens, media=whole.media)
        return replace(sample, input_arrays=_joined_input_arrays(row))

    def add_array(self, name: str, values: Iterable[Any]) -> None:
        """Gives its training samples one more array. `values` has an entry for each sampled token, in their order."""
        remaining = iter(values)
        for index, completion in enumerate(self.completions):
            own = list(itertools.islice(remaining, len(completion.token_ids)))
            self.completions[index] = replace(completion, arrays=completion.arrays | {name: own})


@dataclass
class Group:
    """Holds the episodes of one prompt, whose rewards are compared with each other."""

    id: int
    ref: PromptRef
    prompt: Prompt
    policy_version: int  # the oldest among its completions
    episodes: list[Episode] = field(default_factory=list)
    generation_seconds: float = 0.0
    reward_seconds: float = 0.0
    temperature: float | None = None  # that it was sampled at
    put_off_epochs: int = 0  # that the curriculum leaves its prompt out for
    # The time in which its slowest episode did not wait for the model, which is no part of `generation_seconds`:
    agent_seconds: float = 0.0
    environment_seconds: float = 0.0

    @property
    def is_flat(self) -> bool:
        """Says whether its rewards were compared, and gave no episode an advantage."""
        scored = [episode for episode in self.episodes if episode.reward is not None]
        return bool(scored) and not any(episode.advantage for episode in scored)

    @property
    def trainable(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.fate in (None, Fate.TRAINED)]

    def training_samples(self) -> list[TrainingSample]:
        samples = (sample for episode in self.trainable for sample in episode.training_samples())
        return [replace(sample, temperature=self.temperature) for sample in samples]

    def prompt_of(self, episode: Episode) -> str | Chat:
        """Returns the row's prompt with what the environment's `reset` has added to it for this episode."""
        content = self.prompt.content
        if isinstance(content, str) or not episode.opening:
            return content
        is_blank = not content[-1]["content"]  # as it is without a data file
        return (content[:-1] if is_blank else content) + episode.opening

    def completion_ids(self, episode: Episode) -> list[int]:
        """Returns the tokens of `completion_row`, without the cost of its arrays."""
        token_ids: list[int] = []
        for completion in episode.completions:
            if not completion.continues:
                token_ids = []
            token_ids += completion.prompt_ids
            token_ids += completion.token_ids
        return token_ids[len(self.prompt.token_ids) :]

    def completion_row(self, episode: Episode) -> TrainingSample:
        """Returns the episode's last row without the group's prompt, as the run folder gets it."""
        rows = episode.training_samples() or [TrainingSample([], [], {"logprobs": []})]
        return rows[-1].after(len(self.prompt.token_ids))


@dataclass(frozen=True)
class TaskPosition:
    """Says where one task stands in its data. A checkpoint stores it under these names."""

    drawn: int = 0  # rows taken from the data's order, over all epochs
    unsettled: tuple[PromptRef, ...] = ()  # taken, but neither trained on nor dropped for good
    best_reward: float | None = None  # the highest and lowest so far, which tell whether the task is mastered
    worst_reward: float | None = None
    epoch_size: int | None = None  # the rows that fit the model's context
    put_off: dict[int, tuple[int, int]] = field(default_factory=dict)  # by prompt: flat groups in a row, next epoch
    surplus: float = 0.0  # groups trained minus groups due by weight; negative when the task is behind


@dataclass(frozen=True)
class DataState:
    """Says where the data stands after a step, so that a resume neither loses a prompt nor trains on one twice."""

    step: int = 0
    next_group_id: int = 0
    tasks: dict[str, TaskPosition] = field(default_factory=dict)

    def of(self, task: str) -> TaskPosition:
        """Returns the task's position, which for a new task is the start."""
        return self.tasks.get(task, TaskPosition())


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def mean_rewards(episodes: list[Episode]) -> dict[str, float | None]:
    def score(episode: Episode, name: str) -> float | None:
        # An agent names its rewards only when it first returns, so an earlier penalised episode may lack one.
        return episode.rewards.get(name, 0.0 if episode.is_penalized else None)

    names = {name: None for episode in episodes for name in episode.rewards}
    return {name: mean(score(episode, name) for episode in episodes) for name in names}
