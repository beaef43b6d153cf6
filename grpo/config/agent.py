"""Declares the settings of a task's agent."""

# ruff: noqa: RUF001, RUF012 (the descriptions use the multiplication sign; pydantic copies a default)
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from grpo.config.fields import Count, Seconds, Section, Share, Text, Trait, Words

_AGENT_CONTEXT = 8192


class AgentConfig(Section):
    """Names the function or program that plays an episode through the model's API, and limits that episode."""

    use: Annotated[Text | None, Trait.CODE] = None
    """The function that plays an episode, as `file.py:function` or `package.module:function`.

    The value `verifiers` plays an environment of that library. Set either this or `agent.command`.
    """

    command: Annotated[Words, Trait.COMMAND, Trait.SECRET] = []
    """A program that plays an episode, as a list of words such as `[python, my_agent.py]`.

    Set either this or `agent.use`.
    """

    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """Extra keyword arguments for the function in `agent.use`."""

    weights: dict[str, float] = {}
    """The weight of each reward that the agent returns, by name, such as `{brief: 0.2}`.

    A reward that is not listed has the weight 1. If the agent returns a plain number, that reward is named `agent`.
    """

    max_calls: Count = 50
    """The most times that the agent may call the model in one episode.

    A further call is refused, and the episode counts as truncated.
    """

    max_tokens: Count | None = None
    """The most tokens that the model may generate in one episode, over all calls.

    Default: `agent.max_calls` × `rollout.max_new_tokens`.
    """

    max_context: Count | None = None
    """The most tokens in one call, counting its messages and its reply.

    The run plans its memory for this length. Default: 8,192, or the model's context length if that is less.
    """

    timeout: Annotated[Seconds, Trait.FREE] = 600
    """The most seconds that one episode may take. Time spent waiting for the model does not count."""

    on_error: Annotated[Literal["penalize", "drop"], Trait.FREE] = "penalize"
    """What happens to an episode if the agent raises an exception or times out after the model has replied.

    `penalize` trains on the episode with a low reward. `drop` leaves it out of training.
    """

    max_failure_share: Annotated[Share, Trait.FREE] = 0.1
    """The run ends if failures of the agent drop more than this share of the episodes in the last 100 groups.

    Penalised episodes do not count.
    """

    workers: Annotated[Count | None, Trait.FREE] = None
    """The most episodes that run at once.

    Agents with the same value share the limit. Default: on each machine, one episode for every 200 MB of memory, or for
    every 2 MB if the agent is an `async def`.
    """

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
