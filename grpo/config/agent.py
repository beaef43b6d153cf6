"""Declares the settings of a task's agent."""

# ruff: noqa: RUF012 (pydantic copies a default)
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from grpo.config.fields import Count, Seconds, Section, Share, Text, Trait, Words

_AGENT_CONTEXT = 8192


class AgentConfig(Section):
    """Names the function or program that plays an episode through the model's API, and limits that episode."""

    use: Annotated[Text | None, Trait.CODE] = None
    """`verifiers`, or a function that calls the model's API, as `file.py:function` or `package.module:function`."""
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
    on_error: Annotated[Literal["penalize", "drop"], Trait.FREE] = "penalize"
    """If it raises or overruns after the model has answered: train on the episode with a penalty, or drop it."""
    max_failure_share: Annotated[Share, Trait.FREE] = 0.1
    """End the run when more than this share of the last 100 groups was dropped because it failed."""
    workers: Annotated[Count | None, Trait.FREE] = None
    """Episodes at once, over the agents with this number. Default: one for 200 MB of memory, or 2 MB if `async`."""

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
