"""Finds the tokens that the model's chat template puts between two of its turns.

An episode is never rendered as a whole: that would encode the model's text again, and some templates rewrite
earlier turns. A short conversation with a placeholder turn is rendered instead, and what follows that turn is taken.
"""

import copy
import functools
import os
import re
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from grpo.data.rendering import one_bos, render
from grpo.errors import InputError, RunError
from grpo.images import images_in
from grpo.images.decoding import BadImage, decoded_size
from grpo.types import Chat, Completion, Prompt, Tokenizer

if TYPE_CHECKING:
    from grpo.model.vision import Vision

PLACEHOLDER = "grpo0stand0in"
_BREAK = "\ufdd0"  # a noncharacter, where text is cut before it is encoded
_CACHED_TURNS = 8192
_SPACE_AND_TAGS = re.compile(r"(?:\s|<[^<>]*>)*")


class Template:
    def __init__(
        self, tokenizer: Tokenizer, arguments: dict[str, Any], stop_ids: frozenset[int], vision: "Vision | None" = None
    ):
        self._vision = vision
        self._tokenizer, self._arguments, self._stop_ids = tokenizer, arguments, stop_ids
        self._stops = re.compile("|".join(re.escape(self.decode([token])) for token in stop_ids))
        self._with_bos = one_bos(tokenizer)
        source = str(tokenizer.chat_template)
        markup = [
            re.escape(token.content)
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content in source and token.content.startswith(("<", "[")))
        ]
        self._markup = re.compile(f"(?={'|'.join(markup) or '(?!)'})(.)", re.DOTALL)
        # A tokenizer cuts text before such a token anyway, so each turn can be encoded alone, and remembered.
        added = [token for id_, token in tokenizer.added_tokens_decoder.items() if id_ in stop_ids]
        cuts = [re.escape(t.content) for t in added if not (t.lstrip or t.normalized or t.single_word)]
        self._turn_ends = re.compile(f"{_BREAK}|(?={'|'.join(cuts) or '(?!)'})")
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
                f"environment: the model's chat template refuses the roles {', '.join(m['role'] for m in chat)}: "
                f"{error}. Set model.name to a model whose template takes them."
            ) from error

    def conversation(self, chat: Chat, /, **changes: Any) -> list[int]:
        """Returns the tokens of a whole conversation, up to the model's next turn."""
        theirs = ("user", "tool")
        escaped = [m | {"content": self._escaped(m["content"])} if m["role"] in theirs else m for m in chat]
        if images_in(chat) and (vision := self._vision):
            escaped = [m | {"content": vision.without_its_tokens(m["content"])} for m in escaped]
            return self._with_bos(self._tokenize(self.render(escaped, **changes), chat))
        ids = array("i")
        for turn in filter(None, self._turn_ends.split(self.render(escaped, **changes))):
            ids += self._encode_turn(turn)
        return self._with_bos(ids.tolist())

    def prompt_with(self, prompt: Prompt, opening: str | Chat, joint: str) -> list[int]:
        """Returns the prompt's tokens with what `reset` returned: more messages, or text for the last one."""
        if isinstance(prompt.content, str) or not isinstance(prompt.content[-1]["content"], str):
            raise RunError(
                "The environment's `reset` returned text, but the prompt has no message of text to add it to. "
                "Give the prompts as plain text or messages, not rendered already."
            )
        *earlier, last = prompt.content
        if isinstance(opening, str):
            added = [last | {"content": joint.join(filter(None, [last["content"], self._escaped(opening)]))}]
        elif images_in(opening) and [message["role"] for message in opening] == [last["role"]]:
            text = joint.join(filter(None, [last["content"], self._escaped(opening[0]["content"])]))
            added = [last | {"content": text, "images": images_in([last, *opening])}]
        else:
            added = [last] * bool(last["content"]) + [m | {"content": self._escaped(m["content"])} for m in opening]
        text = self.render(earlier + added, prompt.reply_start, **prompt.template_args)
        return self._with_bos(self._tokenize(text, earlier + added))

    def between_turns(self, last_token: int, turn: dict[str, Any], observations: Chat, /, **changes: Any) -> list[int]:
        """Returns the tokens from the stop token that the model sampled to the start of its next turn."""
        escaped = [message | {"content": self._escaped(message["content"])} for message in observations]
        if calls := turn.get("tool_calls"):
            placeholder: dict[str, Any] = {"content": "", "tool_calls": [_with_placeholder(call) for call in calls]}
        else:
            placeholder = {"content": PLACEHOLDER}
        text = self.render([{"role": "user", "content": "a"}, {"role": "assistant"} | placeholder, *escaped], **changes)
        rest = text.rpartition(PLACEHOLDER)[2] if PLACEHOLDER in text else ""
        if lost := [m for m in escaped if m["role"] == "system" and m["content"].strip() not in rest]:
            raise InputError(
                "environment: the model's chat template has no place for the system message "
                f"{lost[0]['content'][:80]!r} after the model's turn. Give it the role user."
            )
        # What stands before the template's stop token is the end of a call, or space and tags: the model's to write.
        if (stop := self._stops.search(rest)) and (calls or _SPACE_AND_TAGS.fullmatch(rest[: stop.start()])):
            rest = rest[stop.start() :]
        ids = self._tokenize(rest, observations)
        # After another stop token than the template's, the turn is still closed as the template closes it.
        return ids[1:] if ids[:1] == [last_token] else ids

    def turn_in(self, chat: Chat, prefix: str) -> str:
        """Returns the placeholder turn of this conversation, as the model would write it after the prefix."""
        text = self.render(chat)
        stop = self._stops.search(text, text.index(PLACEHOLDER))
        # Half of a tag is left out, as <think> and <tool_call> begin alike.
        shared = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([text, prefix]))
        return text[len(shared) : stop and stop.start()]

    def check(self, turn: dict[str, Any], role: dict[str, Any]) -> None:
        """Refuses a template whose turns can't be joined in this way."""
        word = "grpo0observation"
        text = self.decode(self.between_turns(-1, turn, [role | {"content": word}]))
        if word not in text or (turn.get("tool_calls") and not self._stops.match(text)):
            raise InputError(
                f"environment: the model's chat template has no place for a {role['role']}'s message after the "
                "model's turn and its stop token. Set model.name to a model whose template has."
            )

    def can_show(self, after: Iterable[Completion]) -> bool:
        """Says whether an image may follow these turns. vLLM would put it at an image token that was sampled."""
        vision = self._vision
        return not (vision and vision.can_see) or all(vision.token_id not in turn.token_ids for turn in after)

    def as_shown(self, answer: dict[str, Any]) -> dict[str, Any]:
        """Returns a tool's answer, or an error for the model if its image is unusable: the model may have chosen it."""
        try:
            for image in images_in([answer]):
                assert self._vision  # or the image would have become a word
                self._vision.layout(decoded_size(image))
        except BadImage as error:
            return {"role": answer["role"], "content": f"Error: {error.about('the image').rpartition('. ')[0]}."}
        return answer

    def _tokenize(self, text: str, chat: Chat) -> list[int]:
        return self._vision.tokenize(text, images_in(chat), self._encode) if self._vision else self._encode(text)

    def _escaped(self, text: str) -> str:
        """Keeps a special token that an observation spells as plain text, so it can't end a turn or forge one."""
        return self._markup.sub(rf"\1{_BREAK}", text).replace(PLACEHOLDER, f"{PLACEHOLDER[0]}{_BREAK}{PLACEHOLDER[1:]}")

    def _encode(self, text: str) -> list[int]:
        pieces = self._tokenizer(text.split(_BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]


def _with_placeholder(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": {"a": PLACEHOLDER}}}
