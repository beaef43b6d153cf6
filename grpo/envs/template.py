"""Finds the tokens that the model's chat template puts between two of its turns.

An episode is never rendered as a whole: that would encode the model's text again, and some templates rewrite
earlier turns. A short conversation with a placeholder turn is rendered instead, and what follows that turn is taken.
"""

import copy
import functools
import logging
import os
import re
from array import array
from dataclasses import replace
from typing import Any, Self

from grpo.data.rendering import Encoder, is_text, one_bos, render
from grpo.envs.step import Step
from grpo.errors import InputError, RunError
from grpo.images import as_words, images_in
from grpo.images.decoding import BadImage
from grpo.media import ModelInput
from grpo.types import Chat, Prompt, Tokenizer

log = logging.getLogger(__name__)

MEDIA_LIMIT = "an image that followed a sampled image token"  # see `Encoder.can_show_media_after`
PLACEHOLDER = "grpo0stand0in"
_BREAK = "\ufdd0"  # a noncharacter, where text is cut before it is encoded
_BROKEN_PLACEHOLDER = PLACEHOLDER[0] + _BREAK + PLACEHOLDER[1:]
_CACHED_TURNS = 8192
_SPACE_AND_TAGS = re.compile(r"(?:\s|<[^<>]*>)*")


class Template:
    """Renders and tokenises the parts of a conversation that the model does not write."""

    def __init__(self, encoder: Encoder, arguments: dict[str, Any]) -> None:
        tokenizer = encoder.tokenizer
        stop_ids = encoder.stop_ids
        self._encoder = encoder
        self._tokenizer = tokenizer
        self._arguments = arguments
        self._stop_ids = stop_ids
        self._warn_once = functools.cache(log.warning)
        self._stops = re.compile("|".join(re.escape(self.decode([token])) for token in stop_ids))
        self._with_bos = one_bos(tokenizer)
        self._markup = _markup_pattern(tokenizer)
        self._turn_ends = _turn_ends_pattern(tokenizer, stop_ids)
        self._encode_turn = functools.lru_cache(_CACHED_TURNS)(lambda text: array("i", self._encode(text)))

    def with_arguments(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        changed._arguments = self._arguments | changes
        return changed

    def decode(self, token_ids: list[int]) -> str:
        """Returns the text with its special tokens."""
        decoder = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        return str(decoder.decode(token_ids, skip_special_tokens=False))

    def turn_text(self, token_ids: list[int]) -> str:
        """Returns the text of a sampled turn, without its stop token. A stop string leaves it none."""
        return self.decode(token_ids[:-1] if token_ids[-1] in self._stop_ids else token_ids)

    def render(self, chat: Chat, reply_start: str = "", /, **changes: Any) -> str:
        try:
            return render(self._tokenizer, chat, self._arguments | changes, reply_start)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"model.name: its chat template refuses the roles {', '.join(m['role'] for m in chat)}: {error}. "
                "Choose a model whose template takes them, or set model.chat_template."
            ) from error

    def conversation(self, chat: Chat, reply_start: str = "", /, **changes: Any) -> ModelInput:
        """Returns the tokens of a whole conversation, up to the model's next turn and its `reply_start`."""
        escaped = [self._escaped_message(m) if m["role"] in ("user", "tool") else m for m in chat]
        if not is_text(chat):
            text = self.render(self._encoder.without_media_tokens(escaped), reply_start, **changes)
            return self._encoder.encode(text, chat, self._encode_start)
        ids = array("i")
        for turn in filter(None, self._turn_ends.split(self.render(escaped, reply_start, **changes))):
            ids += self._encode_turn(turn)
        return ModelInput(self._with_bos(ids.tolist()))

    def prompt_with(self, prompt: Prompt, opening: str | Chat, joint: str) -> ModelInput:
        """Returns the prompt's tokens with what `reset` returned: more messages, or text for the last one."""
        if isinstance(prompt.content, str) or not isinstance(prompt.content[-1]["content"], str):
            raise RunError(
                "The environment's `reset` returned text, but the prompt has no message of text to add it to. "
                "Give the prompts as plain text or messages, not rendered already."
            )
        *earlier, last = prompt.content
        if isinstance(opening, str):
            added = [last | {"content": self._joined(last["content"], opening, joint)}]
        elif images_in(opening) and [message["role"] for message in opening] == [last["role"]]:
            content = self._joined(last["content"], opening[0]["content"], joint)
            added = [last | {"content": content, "images": images_in([last, *opening])}]
        else:
            added = [last] if last["content"] else []
            added += [self._escaped_message(message) for message in opening]
        text = self.render(earlier + added, prompt.reply_start, **prompt.template_args)
        return self._encoder.encode(text, earlier + added, self._encode_start)

    def between_turns(
        self, last_token: int, turn: dict[str, Any], observations: Chat, reply_start: str = "", /, **changes: Any
    ) -> ModelInput:
        """Returns the tokens from the stop token that the model sampled to the start of its next turn."""
        escaped = [self._escaped_message(message) for message in observations]
        calls = turn.get("tool_calls")
        chat = [{"role": "user", "content": "a"}, _placeholder_turn(calls), *escaped]
        text = self.render(chat, reply_start, **changes)
        rest = text.rpartition(PLACEHOLDER)[2] if PLACEHOLDER in text else ""
        for message in escaped:
            if message["role"] == "system" and message["content"].strip() not in rest:
                raise InputError(
                    "environment: the model's chat template has no place for the system message "
                    f"{message['content'][:80]!r} after the model's turn. Give it the role user."
                )
        # What stands before the template's stop token is the end of a call, or space and tags: the model's to write.
        stop = self._stops.search(rest)
        if stop and (calls or _SPACE_AND_TAGS.fullmatch(rest[: stop.start()])):
            rest = rest[stop.start() :]
        between = self._encoder.encode(rest, observations, self._encode)
        # After another stop token than the template's, the turn is still closed as the template closes it.
        return between[1:] if between.token_ids[:1] == [last_token] else between

    def turn_in(self, chat: Chat, prefix: str) -> str:
        """Returns the placeholder turn of this conversation, as the model would write it after the prefix."""
        text = self.render(chat)
        stop = self._stops.search(text, text.index(PLACEHOLDER))
        # Half of a tag is left out, as <think> and <tool_call> begin alike.
        shared = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([text, prefix]))
        end = stop.start() if stop else len(text)
        return text[len(shared) : end]

    def check(self, turn: dict[str, Any], role: dict[str, Any]) -> None:
        """Refuses a template whose turns can't be joined in this way."""
        word = "grpo0observation"
        text = self.decode(self.between_turns(-1, turn, [role | {"content": word}]).token_ids)
        if word not in text or (turn.get("tool_calls") and not self._stops.match(text)):
            raise InputError(
                f"model.name: its chat template has no place for a {role['role']}'s message after the model's turn "
                "and its stop token. Choose a model whose template has, or set model.chat_template."
            )

    def readable(self, step: Step) -> Step:
        """Returns the step, with a word in place of each image if the model takes none."""
        if self._encoder.can_read(step.messages):
            return step
        self._warn_once("The environment has returned an image, but the model takes none. It reads [image] there.")
        return replace(step, observations=as_words(step.messages))

    def as_shown(self, answer: dict[str, Any]) -> dict[str, Any]:
        """Returns a tool's answer, or an error for the model if its image is unusable: the model may have chosen it."""
        try:
            self._encoder.check_media([answer])
        except BadImage as error:
            return {"role": answer["role"], "content": f"Error: {error.about('the image').rpartition('. ')[0]}."}
        return answer

    def _encode_start(self, text: str) -> list[int]:
        """Returns the tokens of text that begins a conversation."""
        return self._with_bos(self._encode(text))

    def _joined(self, prompt: str, observation: str, joint: str) -> str:
        return joint.join(text for text in (prompt, self._escaped(observation)) if text)

    def _escaped_message(self, message: dict[str, Any]) -> dict[str, Any]:
        texts = {key: message[key] for key in ("content", "name") if isinstance(message.get(key), str)}
        return message | {key: self._escaped(text) for key, text in texts.items()}

    def _escaped(self, text: str) -> str:
        """Keeps a special token that an observation spells as plain text, so it can't end a turn or forge one."""
        return self._markup.sub(rf"\1{_BREAK}", text).replace(PLACEHOLDER, _BROKEN_PLACEHOLDER)

    def _encode(self, text: str) -> list[int]:
        pieces = self._tokenizer(text.split(_BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]


def _markup_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Matches the first character of each special token, and of each added token that the template uses as a tag."""
    source = str(tokenizer.chat_template)
    markup = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special or (token.content in source and token.content.startswith(("<", "[")))
    ]
    return re.compile(f"(?={_any_of(markup)})(.)", re.DOTALL)


def _turn_ends_pattern(tokenizer: Tokenizer, stop_ids: frozenset[int]) -> re.Pattern[str]:
    """Matches each break, and the place before each stop token.

    A tokenizer cuts text before such a token anyway, so each turn can be encoded alone, and remembered.
    """
    stops = [token for token_id, token in tokenizer.added_tokens_decoder.items() if token_id in stop_ids]
    cuts = [token.content for token in stops if not (token.lstrip or token.normalized or token.single_word)]
    return re.compile(f"{_BREAK}|(?={_any_of(cuts)})")


def _any_of(texts: list[str]) -> str:
    """Returns a pattern for any of the texts. If there are none, it never matches."""
    return "|".join(map(re.escape, texts)) or "(?!)"


def _placeholder_turn(calls: list[dict[str, Any]] | None) -> dict[str, Any]:
    if calls:
        return {"role": "assistant", "content": "", "tool_calls": [_with_placeholder(call) for call in calls]}
    return {"role": "assistant", "content": PLACEHOLDER}


def _with_placeholder(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": {"a": PLACEHOLDER}}}
