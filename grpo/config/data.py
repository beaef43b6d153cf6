"""Declares the settings of a task's data."""

# ruff: noqa: RUF012 (pydantic copies a default)
from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from grpo.config.fields import Count, Section, Text, Trait


class EvalSet(Section):
    """Names one evaluation set and its columns."""

    path: Annotated[Text, Trait.DATA]
    """Where the set's rows are: a file, a folder, a glob, a data set on the Hub, or `reasoning-gym:NAME`."""

    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """Arguments for a data set that a library generates.

    If `path` is the same as `data.train`, the set also inherits `data.args`, except for `size` and `seed`.
    """

    subset: Text | None = None
    """Which subset to read, if the data set has several.

    Default: `data.subset`, if `path` is the same as `data.train`.
    """

    split: Text | None = None
    """Which split of a folder or a Hub data set to read. Default: `test`, or `validation` if there is no `test`."""

    prompt: Text | None = None
    """The column that holds the prompts.

    Default: the column of `data.prompt` if this set has it. Otherwise the column is detected by its name.
    """

    answer: Text | None = None
    """The column that holds the gold answers.

    Default: the column of `data.answer` if this set has it. Otherwise the column is detected by its name.
    """

    limit: Count | None = None
    """Evaluate on only this many rows, from the top of the set. Default: all rows."""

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
    """Where the training rows are: a file, a folder, a glob, a data set on the Hub, or `reasoning-gym:NAME`.

    It is required, unless an environment or an agent makes its own problems.
    """

    args: Annotated[dict[str, Any], Trait.FREE, Trait.SECRET] = {}
    """Arguments for a reasoning-gym data set, such as `{max_digits: 2, size: 5000}`."""

    subset: Annotated[Text | None, Trait.FREE] = None
    """Which subset to read, if the data set has several. For GSM8K that is `main`."""

    split: Annotated[Text | None, Trait.FREE] = None
    """Which split of a folder or a Hub data set to train on. Default: `train`."""

    eval: Annotated[dict[Text, EvalSet], BeforeValidator(named_sets), Trait.FREE] = {}
    """The evaluation sets.

    Give one path, such as `test.jsonl`, for a single set named `eval`. Or give several sets by name, such as
    `{easy: easy.jsonl, hard: hard.jsonl}`. For more control, give a set the keys below, as in
    `{easy: {path: easy.jsonl, limit: 100}}`.
    """

    holdout: Count | None = None
    """Keep this many prompts of `data.train` out of training, and evaluate on them.

    That evaluation set is named `holdout`. Default: no prompts are held out.
    """

    prompt: Text | None = None
    """The column that holds the prompts. Default: it is detected by its name, such as `prompt` or `question`."""

    answer: Text | None = None
    """The column that holds the gold answers.

    Rewards receive it as the argument `answer`. Default: it is detected by its name, such as `answer` or `solution`.
    """

    json_answers: bool = False
    """Convert each gold answer that is a list or an object to JSON text.

    Set it when a whole list is the answer. Without it, `exact_match` and `stated_answer` accept any one item of the
    list.
    """

    images: Text | None = None
    """The column that holds the images. Default: it is detected by its name, such as `images` or `image`."""

    fetch_images: Annotated[bool, Trait.FREE] = False
    """Allow the run to download images that the rows give as URLs."""

    system_prompt: Text | None = None
    """A system message for every prompt that does not have its own."""

    template: Text | None = None
    """A template for the user's message, such as `"Solve this: {prompt}"`.

    `{prompt}` stands for the row's prompt, and `{NAME}` for any other column. Default: the prompt as it is.
    """

    deduplicate: bool = False
    """If several rows have the same prompt, keep only the first."""

    shuffle: bool = True
    """Shuffle the rows anew for each epoch, with `run.seed`. With `false`, the rows are taken in the file's order."""

    max_prompt_tokens: Count | None = None
    """Skip prompts that have more tokens than this.

    A prompt is never truncated. Default: skip only a prompt that leaves too little of the model's context for the
    longest completion.
    """

    use_chat_template: bool = True
    """Send a text prompt as a user's message, through the tokenizer's chat template.

    With `false`, or if the tokenizer has no template, the model continues the raw text.
    """

    chat_template_args: dict[str, Any] = {}
    """Extra arguments for the chat template, such as `{enable_thinking: false}`."""

    continue_final_message: bool | None = None
    """What to do with a chat that ends in an assistant's message.

    With `true` the model continues that message. With `false` the message is a reference answer, and the model does not
    see it. Default: the run tells which it is from the first 500 rows.
    """

    ignore_columns: Annotated[list[Text], Trait.FREE] = []
    """Columns that must not go into the prompt, such as `[context, image]`. Rewards still receive them."""
