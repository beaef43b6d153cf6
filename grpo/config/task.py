"""Declares the settings that each task of a mix may have: its data, rewards, environment or agent, and sampling."""

# ruff: noqa: RUF012 (pydantic copies a default)
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from grpo.config.fields import Count, Seconds, Section, Share, Text, Trait, Words, numbers_as_words

_AGENT_CONTEXT = 8192


def _server(value: Any) -> Any:
    is_url = isinstance(value, str) and value.startswith(("http://", "https://"))
    if not is_url and not (isinstance(value, list) and value):
        raise ValueError("should be a URL, or a command in brackets of its own, as in [[python, server.py]]")
    return numbers_as_words(value)


class EvalSet(Section):
    """Names one evaluation set and its columns."""

    path: Annotated[Text, Trait.DATA]
    """A file, folder, glob or Hub data set."""
    subset: Text | None = None
    """The subset of a data set that has several."""
    split: Text | None = None
    """The split of a data set that has several; when null, test, or else validation."""
    prompt: Text | None = None
    """The column of the prompts; when null, data.prompt if the set has it, else detected."""
    answer: Text | None = None
    """The column of the gold values; when null, data.answer if the set has it, else detected."""
    limit: Count | None = None
    """Take only this many of its first rows."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


def named_sets(given: Any) -> Any:
    """Gives the name `eval` to a set that has none."""
    if isinstance(given, str) or (isinstance(given, dict) and "path" in given):
        return {"eval": given}
    return {} if given is None else given


class DataConfig(Section):
    """Names the training and evaluation data, and says how rows become prompts."""

    train: Annotated[Text | None, Trait.DATA] = None
    """A file, folder, glob or Hub data set. Only a class or an agent that makes its own problems needs none."""
    subset: Annotated[Text | None, Trait.FREE] = None
    """The subset of a data set that has several."""
    split: Annotated[Text | None, Trait.FREE] = None
    """The split of a data set that has several; when null, train."""
    eval: Annotated[dict[Text, EvalSet], BeforeValidator(named_sets), Trait.FREE] = {}
    """A set to evaluate on, which is then called `eval`, or several by name."""
    holdout: Count | None = None
    """Keep this many prompts of data.train out of training, and evaluate on them as the set `holdout`."""
    prompt: Text | None = None
    """The column of the prompts; detected when null."""
    answer: Text | None = None
    """The column of the gold values, which rewards get as `answer`; detected when null."""
    json_answers: bool = False
    """Turn each gold list or object into JSON text, so that a list is one answer, and not a choice of right ones."""
    images: Text | None = None
    """The column of the images; detected when null."""
    fetch_images: Annotated[bool, Trait.FREE] = False
    """Download the images that rows give as URLs."""
    system_prompt: Text | None = None
    """The system message of each prompt that has none."""
    template: Text | None = None
    """The user's text, with {prompt} and any other {column} filled in."""
    deduplicate: bool = False
    """Keep only the first of the rows that have the same prompt."""
    shuffle: bool = True
    """Take the rows in a new, seeded order each epoch."""
    max_prompt_tokens: Count | None = None
    """Skip longer prompts; when null, only those that don't fit the model's context."""
    use_chat_template: bool = True
    """Wrap a text prompt as one user message, where the tokenizer has a chat template."""
    chat_template_args: dict[str, Any] = {}
    """Passed to the chat template, as in {enable_thinking: false}."""
    continue_final_message: bool | None = None
    """Have the model continue a chat's final assistant's message. When null, it does if the messages are unfinished."""
    ignore_columns: Annotated[list[Text], Trait.FREE] = []
    """Columns to keep from the model, such as `system`, `options`, `context` or `image`."""


class RewardConfig(Section):
    """Names one reward function, and says how it is called and weighted."""

    use: Annotated[Text, Trait.CODE]
    """A built-in reward, `file.py:function` or `package.module:function`. A reward may be just this text."""
    name: Annotated[str, Trait.FREE] = ""
    """Its name in metrics and overrides; the function's when empty."""
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """More keyword arguments for each call."""
    as_text: bool = False
    """Give it each prompt and completion as one string, not as a list of messages."""
    per: Annotated[Literal["group", "episode"], Trait.FREE] = "group"
    """Call it once a group, or once an episode, so that a failure costs one episode only."""
    timeout: Annotated[Seconds, Trait.FREE] = 30
    """The longest that one call may take."""
    on_timeout: float | None = None
    """The score of a call that overruns; when null, its episodes fail."""
    max_failure_share: Annotated[Share, Trait.FREE] = 0.1
    """End the run when it failed on more than this share of the last 100 groups."""
    workers: Annotated[Count | None, Trait.FREE] = None
    """Processes, shared by the rewards with this number. Default: a quarter of the cores, from 2 to 8."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_function(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"use": given}
        if isinstance(given, dict) and isinstance(given.get("use"), str) and not given.get("name"):
            given = {**given, "name": given["use"].rpartition(":")[2]}
        match given:
            case {"use": "reward_model", "args": {"name": _}} if not given.get("workers"):  # each would load the model
                given = {**given, "workers": 1}
        return given


class EnvironmentConfig(Section):
    """Names the class or the tools that answer the model's turns, and limits an episode with them."""

    use: Annotated[Text | None, Trait.CODE] = None
    """A class with `reset`, and with `step` or methods that are tools, as `file.py:Name` or `package.module:Name`."""
    tools: Annotated[list[Text], Trait.CODE] = []
    """Functions that the model may call, each as `file.py:function` or `package.module:function`."""
    mcp: Annotated[list[Annotated[str | list[str], BeforeValidator(_server)]], Trait.COMMAND, Trait.SECRET] = []
    """MCP servers whose tools the model may call, each as a URL or a command, as in [[python, server.py]]."""
    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """Keyword arguments of the class."""
    weight: float = 1.0
    """The factor of the environment's own reward, which is called `environment`, in the sum of rewards."""
    max_turns: Count = 8
    """The model's turns in an episode."""
    max_tokens: Count | None = None
    """An episode's tokens after the prompt, observations too; when null, max_turns times max_new_tokens."""
    max_seconds: Annotated[Seconds, Trait.FREE] = 600
    """The longest that an episode may spend in the environment."""
    timeout: Annotated[Seconds, Trait.FREE] = 30
    """The longest that one call may take."""
    max_failure_share: Annotated[Share, Trait.FREE] = 0.1
    """End the run when it failed on more than this share of the last 100 groups."""
    workers: Annotated[Count | None, Trait.FREE] = None
    """Processes, shared by the environments with this number. Default: a quarter of the cores, from 2 to 8."""

    @model_validator(mode="after")
    def _class_or_tools(self) -> Self:
        if not (self.use or self.tools or self.mcp):
            raise ValueError(
                "needs either `use`, a class, or `tools`, a list of functions, or `mcp`. Give at least one"
            )
        if not self.use and (self.args or self.weight != 1):
            raise ValueError("`args` and `weight` are for a class, and have no effect on `tools`. Remove them")
        return self


class AgentConfig(Section):
    """Names the function or program that plays an episode through OpenAI's API, and limits that episode."""

    use: Annotated[Text | None, Trait.CODE] = None
    """A function that talks to the model through OpenAI's API, as `file.py:function` or `package.module:function`."""
    command: Annotated[Words, Trait.COMMAND, Trait.SECRET] = []
    """Or else a program that does, as in [python, my_agent.py]."""
    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """More keyword arguments for the function."""
    weights: dict[str, float] = {}
    """The factors of the rewards that it returns, by name; any other has 1. A plain number is called `agent`."""
    max_calls: Count = 50
    """Answers of the model in an episode."""
    max_tokens: Count | None = None
    """Tokens that are sampled in an episode, over all its calls. Default: max_calls times rollout.max_new_tokens."""
    max_context: Count | None = None
    """Tokens of one call with its answer; when null, the model's context, up to 8192."""
    timeout: Annotated[Seconds, Trait.FREE] = 600
    """The longest that an episode may take, without the time in which it waits for the model."""
    max_failure_share: Annotated[Share, Trait.FREE] = 0.1
    """End the run when it failed on more than this share of the last 100 groups."""
    workers: Annotated[Count | None, Trait.FREE] = None
    """Episodes at once, over the agents with this number, each in a process. Default: one for 200 MB of memory."""

    @model_validator(mode="after")
    def _function_or_command(self) -> Self:
        if bool(self.use) == bool(self.command):
            raise ValueError("needs either `use`, a function, or `command`, a list of words. Give one of them")
        if self.command and self.args:
            raise ValueError("`args` is for a function. Put a command's arguments in `command`")
        return self

    def context(self, of_the_model: int | None) -> int:
        """Returns the most tokens of one call with its answer."""
        wanted = self.max_context or _AGENT_CONTEXT
        return min(wanted, of_the_model) if of_the_model else wanted


class RolloutConfig(Section):
    """Says how groups are sampled, how stale they may get, and which of them are trained on."""

    group_size: Annotated[int, Field(ge=2)] = 8
    """Completions of each prompt; their rewards are compared with each other."""
    max_new_tokens: Count = 512
    """The longest completion, or with an environment or an agent the longest turn."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The temperature of sampling, and of the learner's log-probabilities."""
    max_staleness: Annotated[int, Field(ge=0), Trait.WHOLE_RUN] = 2
    """Steps that sampling may run ahead of the learner; 0 is synchronous GRPO."""
    on_stale: Annotated[Literal["wait", "drop", "keep"], Trait.FREE, Trait.WHOLE_RUN] = "keep"
    """For a group that would miss its last step: train it late, wait for it, or drop it once and sample again."""
    max_inflight: Annotated[Count | None, Trait.FREE, Trait.WHOLE_RUN] = None
    """Episodes being sampled or scored at once; when null, as many as max_staleness allows."""
    drop_flat_groups: bool = True
    """Drop a group whose rewards are all equal, and sample another prompt in its place."""
    max_dropped_groups: Annotated[Count | None, Trait.FREE, Trait.WHOLE_RUN] = None
    """Replace at most this many dropped groups a step; when null, 8 steps' worth, and at least 64."""
    truncated: Annotated[Literal["keep", "penalize", "mask", "drop_group"], Trait.DECIDES_SCORE] = "keep"
    """What happens to a completion that max_new_tokens cut."""
    truncated_reward: Annotated[float, Trait.DECIDES_SCORE] = 0.0
    """The reward that `penalize` gives."""
    stop: list[Text] = []
    """Strings that end a completion; they stay in its text."""
    curriculum: Annotated[bool, Trait.FREE] = False
    """Put off a prompt whose group was flat for 3 epochs, and for longer each time that it is flat again."""


class TaskConfig(Section):
    """Holds what one task of a mix sets in place of the config's top level."""

    weight: Annotated[float, Field(gt=0)] = 1.0
    """Its share of the trained groups, against the other tasks' weights."""
    data: DataConfig = DataConfig()
    """Keys of `data`; the others come from the top level."""
    rewards: list[RewardConfig] = []
    """Its rewards, in place of the top level's."""
    environment: EnvironmentConfig | None = None
    """Its environment, in place of the top level's environment or agent."""
    agent: AgentConfig | None = None
    """Its agent, in place of the top level's environment or agent."""
    rollout: RolloutConfig = RolloutConfig()
    """Keys of `rollout`, but for max_staleness, on_stale, max_inflight and max_dropped_groups."""
