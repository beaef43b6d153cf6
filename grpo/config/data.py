"""Declares the settings of a task's data."""

# ruff: noqa: RUF012 (pydantic copies a default)
from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from grpo.config.fields import Count, Section, Text, Trait


class EvalSet(Section):
    """Names one evaluation set and its columns."""

    path: Annotated[Text, Trait.DATA]
    """A file, folder, glob, Hub data set, or `reasoning-gym:NAME`."""
    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """The arguments of a library's data set. With the path of data.train, the others are the training set's."""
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
    """A file, folder, glob, Hub data set, or `reasoning-gym:NAME`. An environment or an agent may need none."""
    args: Annotated[dict[str, Any], Trait.FREE, Trait.SECRET] = {}
    """The arguments of a data set of reasoning-gym, such as {max_digits: 2, size: 5000}."""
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
