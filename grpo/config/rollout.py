"""Declares the settings of sampling."""

# ruff: noqa: RUF012 (pydantic copies a default)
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
    """Completions of each prompt; their rewards are compared with each other."""
    max_new_tokens: Count = 512
    """The longest completion, or with an environment or an agent the longest turn."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The temperature of sampling, and of the learner's log-probabilities."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only among the likeliest tokens that together have this probability. With vLLM, set top_k too."""
    top_k: Count | None = None
    """Sample only among this many likeliest tokens. Default: all of them."""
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
    choices: Annotated[list[Text] | None, BeforeValidator(_as_texts)] = None
    """A list of strings. Each completion is exactly one of them, after any thinking."""
    json_schema: Annotated[dict[str, Any] | None, BeforeValidator(_from_its_file), Trait.FILE] = None
    """Or else a JSON schema, or a file with one. Each completion is JSON that fits it, after any thinking."""
    curriculum: Annotated[bool, Trait.FREE] = False
    """Put off a prompt whose group was flat for 3 epochs, and for longer each time that it is flat again."""
