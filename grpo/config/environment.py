"""Declares the settings of a task's environment."""

# ruff: noqa: RUF001, RUF012 (the descriptions use the multiplication sign; pydantic copies a default)
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from grpo.config.fields import Count, Seconds, Section, Share, Text, Trait, numbers_as_words


def _server(value: Any) -> Any:
    is_url = isinstance(value, str) and value.startswith(("http://", "https://"))
    if not is_url and not (isinstance(value, list) and value):
        raise ValueError("should be a URL, or a command in brackets of its own, as in [[python, server.py]]")
    return numbers_as_words(value)


class EnvironmentConfig(Section):
    """Names the class or the tools that answer the model's turns, and limits an episode with them."""

    use: Annotated[Text | None, Trait.CODE] = None
    """The environment's class, as `file.py:Name` or `package.module:Name`.

    The class has a method `reset`, and either a method `step` or methods that are tools. The value `openenv` plays an
    OpenEnv server.
    """

    tools: Annotated[list[Text], Trait.CODE] = []
    """Functions that the model may call as tools, each as `file.py:function` or `package.module:function`."""

    mcp: Annotated[list[Annotated[str | list[str], BeforeValidator(_server)]], Trait.COMMAND, Trait.SECRET] = []
    """MCP servers whose tools the model may call.

    Each is a URL, or a command that starts the server. A command is a list of its own, as in `[[python, server.py]]`.
    """

    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """Keyword arguments for the class's constructor. With `use: openenv`, these are the server's settings."""

    weight: float = 1.0
    """The weight of the reward that the class gives. That reward is named `environment`."""

    max_turns: Count = 8
    """The most turns that the model gets in one episode. An episode that needs more is truncated."""

    max_tokens: Count | None = None
    """The most tokens in one episode, counting the model's turns and the observations.

    The prompt does not count, and neither does what `reset` adds to it. Default: `environment.max_turns` ×
    `rollout.max_new_tokens`.
    """

    max_seconds: Annotated[Seconds, Trait.FREE] = 600
    """The most seconds that one episode may spend in the environment's code, over all turns.

    An episode that reaches it is truncated.
    """

    timeout: Annotated[Seconds, Trait.FREE] = 30
    """The most seconds that one call of `reset`, `step` or a tool may take."""

    on_error: Annotated[Literal["penalize", "drop"], Trait.FREE] = "penalize"
    """What happens to an episode if the environment raises an exception or times out after the model has replied.

    `penalize` trains on the episode with a low reward. `drop` leaves it out of training.
    """

    max_failure_share: Annotated[Share, Trait.FREE] = 0.1
    """The run ends if failures of the environment drop more than this share of the episodes in the last 100 groups.

    Penalised episodes do not count.
    """

    workers: Annotated[Count | None, Trait.FREE] = None
    """The number of processes that run the environment.

    Environments with the same value share those processes. Default: a quarter of the CPU cores, but at least 2 and at
    most 8.
    """

    @model_validator(mode="after")
    def _class_or_tools(self) -> Self:
        if not (self.use or self.tools or self.mcp):
            raise ValueError(
                "needs either `use`, a class, or `tools`, a list of functions, or `mcp`. Give at least one"
            )
        if not self.use and (self.args or self.weight != 1):
            raise ValueError("`args` and `weight` are for a class, and have no effect on `tools`. Remove them")
        return self
