"""Declares the settings of sampling."""

# ruff: noqa: RUF001, RUF012 (the descriptions use the multiplication sign; pydantic copies a default)
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from grpo.config.fields import Count, Section, Text, Trait, numbers_as_words
from grpo.errors import InputError
from grpo.text_files import open_text

_MOST_SCHEMA_CHARACTERS = 1 << 19


def _as_texts(choices: Any) -> Any:
    if choices == []:
        raise ValueError("is empty, so no completion could fit. List the choices, or remove the key")
    if isinstance(choices, list) and any(isinstance(choice, bool | float | None) for choice in choices):
        raise ValueError('YAML takes yes, no, true, null and 1.0 for values. Quote each, as in ["yes", "no"]')
    return numbers_as_words(choices)


def _from_its_file(schema: Any) -> Any:
    """Reads a schema's file, so that a run's saved config and its checkpoints hold the schema itself."""
    if not isinstance(schema, str):
        return schema
    try:
        with open_text(Path(schema)) as file:
            text = file.read(_MOST_SCHEMA_CHARACTERS + 1)
    except InputError as error:
        raise ValueError(str(error)) from None
    if len(text) > _MOST_SCHEMA_CHARACTERS:
        raise ValueError(f"{schema} is over 512 kB, too large for a schema. Is it the data file?")
    try:
        found = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{schema}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{schema} is nested too deeply for a schema") from None
    if not isinstance(found, dict):
        raise ValueError(f"{schema} must hold a JSON object, which is the schema")
    return found


class RolloutConfig(Section):
    """Says how groups are sampled, how stale they may get, and which of them are trained on."""

    group_size: Annotated[int, Field(ge=2)] = 8
    """The number of completions that are sampled for each prompt.

    Together they are a group, and each one's advantage is relative to that group.
    """

    max_new_tokens: Count = 512
    """The most tokens in one completion. With an environment or an agent, this is the limit for each turn."""

    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The sampling temperature. The learner computes its log-probabilities at the same temperature."""

    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling in training: sample only from the likeliest tokens whose probabilities add up to this.

    1.0 turns it off. With vLLM, a lower value needs `rollout.top_k` too.
    """

    top_k: Count | None = None
    """Top-k sampling in training: sample only from this many of the likeliest tokens. Default: no limit."""

    max_staleness: Annotated[int, Field(ge=0), Trait.WHOLE_RUN] = 2
    """How many steps sampling may run ahead of training.

    At 2, a step trains on episodes from weights that are about 2 steps old. 0 is synchronous, on-policy GRPO.
    """

    on_stale: Annotated[Literal["wait", "drop", "keep"], Trait.FREE, Trait.WHOLE_RUN] = "keep"
    """What happens to a group that is too slow to be trained within `rollout.max_staleness`.

    `keep` trains on it when it arrives. `wait` makes the learner wait for it. `drop` discards it and samples the prompt
    again, and then waits if the second try is slow too.
    """

    max_inflight: Annotated[Count | None, Trait.FREE, Trait.WHOLE_RUN] = None
    """The most episodes that are being sampled or scored at once.

    Default: (`rollout.max_staleness` + 1) × `learner.groups_per_step` × `rollout.group_size`, which is 384 with their
    defaults. Training never starts more episodes than that product. To run more at once, raise one of those three.
    """

    drop_flat_groups: bool = True
    """Drop a flat group, and sample another prompt in its place.

    A group is flat if all of its rewards are equal, so that every advantage is 0. This is DAPO's dynamic sampling.
    With a teacher, flat groups are always kept.
    """

    max_dropped_groups: Annotated[Count | None, Trait.FREE, Trait.WHOLE_RUN] = None
    """The most dropped groups that one step replaces.

    After that, the step trains on the groups that it has. If it has none, the run ends. Default: 8 ×
    `learner.groups_per_step`, and at least 64.
    """

    truncated: Annotated[Literal["keep", "penalize", "mask", "drop_group"], Trait.DECIDES_SCORE] = "keep"
    """What happens to an episode that a limit such as `rollout.max_new_tokens` cut short.

    `keep` trains on it as usual. `penalize` replaces its reward with `rollout.truncated_reward`. `mask` counts its
    reward in the group's mean, but does not train on it. `drop_group` drops its whole group.
    """

    truncated_reward: Annotated[float, Trait.DECIDES_SCORE] = 0.0
    """The reward of a truncated episode, if `rollout.truncated` is `penalize`."""

    stop: list[Text] = []
    """Stop strings, such as `["</answer>"]`. A completion ends at the first one, which stays in its text."""

    choices: Annotated[list[Text] | None, BeforeValidator(_as_texts)] = None
    """Constrain each completion to be exactly one of these strings, such as `["yes", "no"]`.

    A reasoning model may still think first. Default: no constraint.
    """

    json_schema: Annotated[dict[str, Any] | None, BeforeValidator(_from_its_file), Trait.FILE] = None
    """Constrain each completion to be JSON that fits this schema.

    Give the schema itself, or the path of a JSON file. A reasoning model may still think first. Default: no constraint.
    """

    curriculum: Annotated[bool, Trait.FREE] = False
    """After a prompt's group was flat, skip that prompt for the next 3 epochs.

    If it is flat again, skip it for 7 epochs, then 15, and then 31.
    """
