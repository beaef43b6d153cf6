"""Declares the settings of a task's environment."""

# ruff: noqa: RUF012 (pydantic copies a default)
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
    """`openenv`, or a class with `reset` and with `step` or tools, as `file.py:Name` or `package.module:Name`."""
    tools: Annotated[list[Text], Trait.CODE] = []
    """Functions that the model may call, each as `file.py:function` or `package.module:function`."""
    mcp: Annotated[list[Annotated[str | list[str], BeforeValidator(_server)]], Trait.COMMAND, Trait.SECRET] = []
    """MCP servers whose tools the model may call, each as a URL or a command, as in [[python, server.py]]."""
    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """Keyword arguments of the class, or those of `openenv`."""
    weight: float = 1.0
    """The factor of the environment's own reward, which is called `environment`, in the sum of rewards."""
    max_turns: Count = 8
    """The model's turns in an episode."""
    max_tokens: Count | None = None
    """An episode's tokens after the prompt and what `reset` adds to it. Default: max_turns times max_new_tokens."""
    max_seconds: Annotated[Seconds, Trait.FREE] = 600
    """The longest that an episode may spend in the environment."""
    timeout: Annotated[Seconds, Trait.FREE] = 30
    """The longest that one call may take."""
    on_error: Annotated[Literal["penalize", "drop"], Trait.FREE] = "penalize"
    """If it raises or overruns after the model has answered: train on the episode with a penalty, or drop it."""
    max_failure_share: Annotated[Share, Trait.FREE] = 0.1
    """End the run when more than this share of the last 100 groups was dropped because it failed."""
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
