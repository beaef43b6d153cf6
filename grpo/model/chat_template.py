"""Reads a chat template from a file, and finds the token with which a template ends the model's turn."""

import json
import logging
from pathlib import Path

import jinja2

from grpo.errors import InputError
from grpo.types import Tokenizer

log = logging.getLogger(__name__)

_MAX_BYTES = 1 << 20
_REPLY = "grpo0reply"
_QUESTION = {"role": "user", "content": "grpo0question"}
_ANSWER = {"role": "assistant", "content": _REPLY}
_TEXT_AS_PARTS = (
    "{% set all = namespace(messages=[]) %}{% for m in messages %}{% set all.messages = all.messages + "
    "[dict(m, content=[{'type': 'text', 'text': m.content}]) if m.content is string else m] %}{% endfor %}"
    "{% set messages = all.messages %}"
)


def accept_plain_text(tokenizer: Tokenizer) -> None:
    """Mends a multimodal template that takes only lists of parts, and would silently leave out plain text."""
    template = tokenizer.chat_template
    if not isinstance(template, str):
        return
    try:
        is_shown = _QUESTION["content"] in tokenizer.apply_chat_template([_QUESTION], tokenize=False)
    except (TypeError, jinja2.TemplateError):
        is_shown = False
    if not is_shown:
        tokenizer.chat_template = _TEXT_AS_PARTS + template


def use_template_file(tokenizer: Tokenizer, path: Path) -> None:
    """Takes the template from a Jinja file, or from the `chat_template` of a JSON file such as a tokenizer's config."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is over 1 MiB")
        text = path.read_text(encoding="utf-8-sig")
        tokenizer.chat_template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
        if _QUESTION["content"] not in tokenizer.apply_chat_template([_QUESTION], tokenize=False):
            raise ValueError("it does not print the messages")
    except (OSError, ValueError, LookupError, TypeError, jinja2.TemplateError) as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InputError(
            f"model.chat_template: {path}{line}: can't be used: {type(error).__name__}: {error}. "
            "Give a Jinja template in UTF-8, such as a model's chat_template.jinja."
        ) from None


def with_end_of_turn(tokenizer: Tokenizer, stop_ids: frozenset[int]) -> frozenset[int]:
    """Adds the token that ends an assistant's turn. A base model's config often names only the end of a document."""
    if not tokenizer.chat_template:
        return stop_ids
    try:
        after_last_turn = _markers_after_reply(tokenizer, [_QUESTION, _ANSWER])
        after_earlier_turn = _markers_after_reply(tokenizer, [_QUESTION, _ANSWER, _QUESTION])
    except Exception:  # a template is a program, and may raise anything; the run's own prompts will tell if it matters
        log.debug("The chat template refuses a short conversation.", exc_info=True)
        return stop_ids
    # A token that follows only the last turn ends the document, unless it is all there is. With none, the next
    # turn's header ends the turn.
    shared = [token for token, other in zip(after_last_turn, after_earlier_turn, strict=False) if token == other]
    ending = shared or after_last_turn or after_earlier_turn[:1]
    if not stop_ids.isdisjoint(ending):
        return stop_ids
    if not ending:
        log.warning(
            "The chat template does not end a turn with one of the tokenizer's own tokens, so the model may write on "
            "past its turn. Set model.chat_template to one that ends it with {{ eos_token }}."
        )
        return stop_ids
    log.info("Generation also stops at %s, which ends a turn in the chat template.", tokenizer.decode(ending[:1]))
    return stop_ids | {ending[0]}


def end_of_reply(tokenizer: Tokenizer, stop_ids: frozenset[int], is_chat: bool) -> int:
    """Returns the stop token with which the model should end a reply."""
    markers = _markers_after_reply(tokenizer, [_QUESTION, _ANSWER]) if is_chat else []
    return next(token for token in [*markers, tokenizer.eos_token_id, *sorted(stop_ids)] if token in stop_ids)


def with_default_system_prompt(template: str, system_prompt: str) -> str:
    """Returns a template that gives this system message to a chat that has none."""
    message = json.dumps({"role": "system", "content": system_prompt}, ensure_ascii=False)
    return (
        "{%- if messages[0]['role'] not in ('system', 'developer') %}"
        f"{{%- set messages = [{message}] + messages %}}"
        "{%- endif %}{{- '' }}" + template
    )


def _markers_after_reply(tokenizer: Tokenizer, chat: list[dict[str, str]]) -> list[int]:
    """Returns the added tokens that follow the assistant's text, up to the first word."""
    markers = []
    added = tokenizer.added_tokens_decoder
    after = str(tokenizer.apply_chat_template(chat, tokenize=False)).partition(_REPLY)[2]
    for token in tokenizer.encode(after, add_special_tokens=False):
        if not str(tokenizer.decode([token])).strip():
            continue
        if token not in added:
            break
        markers.append(token)
    return markers
