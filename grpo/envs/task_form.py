"""Holds each of a task's completions to `rollout.choices` or `rollout.json_schema`."""

from grpo.config import TaskSettings
from grpo.data.rendering import Encoder
from grpo.envs.forms import BadForm, Form, Grammars
from grpo.errors import InputError, shorten

_SHAPING = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def form_of(task: TaskSettings, encoder: Encoder, grammars: Grammars) -> Form:
    """Returns the form of the task's completions, or refuses one that they can't have."""
    rollout = task.rollout
    form = Form(tuple(rollout.choices or ()), rollout.json_schema)
    if form.is_free:
        return form
    key = "rollout.choices" if form.choices else "rollout.json_schema"
    if form.choices and form.schema is not None:
        raise InputError("rollout.choices: can't hold together with rollout.json_schema. Set one of them to null.")
    if task.agent:
        raise InputError(f"{key}: an agent asks for a form in each call, as with `response_format`. Set it to null.")
    if rollout.stop:
        raise InputError(f"rollout.stop: would end a completion before it fits {key}. Remove it.")
    if form.schema is not None and not form.schema.keys() & _SHAPING:
        raise InputError(f"{key}: says nothing of the JSON's shape. Is it an example? A schema has a `type`.")
    for choice in form.choices:
        tokens = len(encoder.tokenizer.encode(choice, add_special_tokens=False)) + 1  # with the stop token
        if tokens > rollout.max_new_tokens:
            shown = shorten(choice, 80)
            raise InputError(f"rollout.max_new_tokens: cuts off the choice {shown!r}. Set it to {tokens} or more.")
    try:
        grammars.of(form, [])
    except BadForm as error:
        raise InputError(f"{key}: {error}. Remove or rewrite that part of it.") from None
    return form
