"""Reads sampled tokens as the message that the agent gets: all at once, or piece by piece while they are sampled."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

import regex

from grpo.envs import step
from grpo.envs.agents import api
from grpo.envs.agents.api import Call, Json, TextKey
from grpo.envs.call_formats import Reading
from grpo.envs.decoding import Decoder, GrowingText, up_to_a_stop
from grpo.envs.tool_calls import ToolCalls
from grpo.generator.protocol import Request
from grpo.rewards.thinking import MARKERS, REPLY_WRAPPERS, split_thinking
from grpo.types import Completion

_TAGS = [*(marker for pair in MARKERS for marker in pair), *REPLY_WRAPPERS]
_LONGEST_TAG = max(map(len, _TAGS))
_HALF_A_TAG = re.compile(rf"(?:{'|'.join(re.escape(tag[:end]) for tag in _TAGS for end in range(1, len(tag)))})\Z")


@dataclass(frozen=True)
class Answer:
    """Holds one completion, and what the agent gets of it."""

    completion: Completion  # the tokens to train on
    text: str
    message: Json
    is_whole: bool  # the message has all that was sampled
    stop: str | None = None  # the agent's stop string that has ended it
    unreadable_calls: int = 0


class Reader:
    """Reads the completions of one call. What follows a prefill or a plain prompt is not searched for thinking."""

    def __init__(self, decoder: Decoder, call: Call, request: Request, tool_calls: ToolCalls | None) -> None:
        """Takes the call's request, and the format of its tools' calls if it may make any."""
        self.decoder = decoder
        self._call = call
        self._stops = request.stop  # the run's and the agent's
        self._tool_calls = tool_calls
        self._is_verbatim = bool(call.prefill or call.prompt)
        self.continued_ids = request.prompt_ids if self._is_verbatim else []  # whose text the answer goes on from
        self._opened_thinking = "" if self._is_verbatim else decoder.opened_thinking(request.prompt_ids)

    def answer(self, completion: Completion) -> Answer:
        text = self._text(completion.token_ids)
        end, stop = _first_stop(text, self._call.stop)
        if stop:
            completion = up_to_a_stop(completion, self._call.stop, self._text)
            text = text[:end]
        is_finished = not stop and completion.finish_reason == "stop"
        reading = self._calls_in(completion) if is_finished else Reading(text)
        readable = [made for made in reading.calls if not made.fault]
        reasoning, content = self._split(text)
        if readable:  # as with vLLM, a call that can't be read stays in the text
            token_ids = completion.token_ids
            spelled = self.decoder.after(self.continued_ids, token_ids)
            said = self._split(self._before_calls(text, spelled, token_ids, is_finished=True))[1]
            content = "\n".join(filter(None, [said.rstrip(), *reading.unread])).rstrip()
        tool_calls = [with_an_id(made) for made in readable[: self._call.may_call]]
        message = api.message_of("assistant", content, reasoning_content=reasoning, tool_calls=tool_calls)
        is_whole = not stop and len(tool_calls) == len(readable)
        unreadable_calls = len(reading.calls) - len(readable)
        return Answer(completion, self._opened_thinking + text, message, is_whole, stop, unreadable_calls)

    def settled(self, text: str, spelled: str, token_ids: list[int]) -> tuple[str, str]:
        """Returns what the reasoning and the content begin with, whatever is sampled next.

        It takes the text so far as the agent sees it, and as it is spelled with all special tokens.
        """
        before_calls = self._before_calls(text, spelled, token_ids, is_finished=False)
        before_stops = self.decoder.without_hidden(_before_any_stop(spelled, self._stops), token_ids)
        text = min(_before_any_stop(text, self._stops), before_calls, before_stops, key=len)
        half_a_tag = _HALF_A_TAG.search(text, max(len(text) - _LONGEST_TAG, 0))
        reasoning, content = self._split(text[: half_a_tag.start()] if half_a_tag else text)
        return reasoning, content.rstrip()

    def _text(self, token_ids: list[int]) -> str:
        return self.decoder.after(self.continued_ids, self.decoder.shown(token_ids))

    def _split(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and the content."""
        if self._is_verbatim:
            return "", text
        for opening, closing in MARKERS:
            if not self._opened_thinking and text.startswith(closing):  # as gpt-oss's does when it has not thought
                text = opening + text
        return split_thinking(self._opened_thinking + text)

    def _calls_in(self, completion: Completion) -> Reading:
        if not self._tool_calls:
            return Reading("")
        reading = self._tool_calls.parse(completion.token_ids)
        form = self._call.form
        if form and (form.schema or form.choices):  # Llama's format takes any JSON with a `name` for a call
            is_text = any(made.name not in (form.tools or ()) for made in reading.calls)
            return Reading("") if is_text else reading
        return reading

    def _before_calls(self, text: str, spelled: str, token_ids: list[int], is_finished: bool) -> str:
        """Returns the text up to where the first call after the thinking opens, or may be about to."""
        if not self._tool_calls:
            return text
        start = self._end_of_thinking(spelled)
        pattern = regex.compile(self._tool_calls.opening.pattern, regex.DOTALL)
        opening = pattern.search(spelled[start:], partial=not is_finished)
        if not opening:
            return text
        return self.decoder.without_hidden(spelled[: start + opening.start()], token_ids)

    def _end_of_thinking(self, spelled: str) -> int:
        """Returns where the thinking ends: at 0 if there is none, and at the text's end if it is still open."""
        if self._is_verbatim:
            return 0
        beginning = (self._opened_thinking + spelled).lstrip()
        for opening, closing in MARKERS:
            if beginning.startswith(opening):
                return len(spelled) - len(spelled.partition(closing)[2])
        return 0


class Draft:
    """Holds one completion while it is sampled, and what the agent has been sent of it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._token_ids: list[int] = []
        self._text = GrowingText(reader.decoder, reader.continued_ids)
        self._spelled = GrowingText(reader.decoder, reader.continued_ids)
        self._read_tokens = 0
        self._sent = dict.fromkeys(api.TEXT_KEYS, "")
        self.sent_tokens = 0  # that had been sampled when the last piece was sent

    def extend(self, token_ids: list[int]) -> None:
        self._token_ids += token_ids

    def next_pieces(self) -> list[tuple[TextKey, str]]:
        """Returns the text that has become certain since the last call."""
        new_ids = self._token_ids[self._read_tokens :]
        if not new_ids:
            return []
        self._read_tokens = len(self._token_ids)
        text = self._text.extend(self._reader.decoder.shown(new_ids))
        spelled = self._spelled.extend(new_ids)
        pieces = self._pieces_up_to(self._reader.settled(text, spelled, self._token_ids))
        if pieces:
            self.sent_tokens = self._read_tokens
        return pieces

    def last_pieces(self, answer: Answer) -> list[tuple[TextKey, str]]:
        return self._pieces_up_to([answer.message.get(key, "") for key in api.TEXT_KEYS])

    def is_part_of(self, answer: Answer) -> bool:
        """Says whether the pieces came from this answer. After losing a server, the generator may sample anew."""
        sampled = answer.completion.token_ids[: self.sent_tokens]
        return sampled == self._token_ids[: len(sampled)]

    def as_sent(self, answer: Answer) -> Answer:
        """Returns the answer with the text of the pieces. SentencePiece may read a byte anew for a bad one after it."""
        return replace(answer, message=answer.message | {key: text for key, text in self._sent.items() if text})

    def broken_off(self, answer: Answer) -> Answer:
        """Returns the part of the answer that was sent."""
        content = self._sent["content"]
        message = api.message_of("assistant", content, reasoning_content=self._sent["reasoning_content"])
        completion = replace(answer.completion.first(self.sent_tokens), finish_reason="stop")
        return replace(self._reader.answer(completion), message=message, is_whole=False, unreadable_calls=0)

    def _pieces_up_to(self, texts: Sequence[str]) -> list[tuple[TextKey, str]]:
        pieces = []
        for key, text in zip(api.TEXT_KEYS, texts, strict=True):
            piece = text[len(self._sent[key]) :]
            if piece:
                self._sent[key] += piece
                pieces.append((key, piece))
        return pieces


def with_an_id(call: step.Call) -> Json:
    call_id = secrets.token_hex(5)[:9]  # Mistral's template wants ids of 9 characters
    return api.tool_call(call_id, call.name, json.dumps(call.arguments))


def _first_stop(text: str, stops: Sequence[str]) -> tuple[int, str | None]:
    """Returns the stop string that is completed first, if any, and where it starts."""
    found = [(text.index(stop), stop) for stop in stops if stop in text]
    if not found:
        return len(text), None
    return min(found, key=lambda one: (one[0] + len(one[1]), one[0]))


def _before_any_stop(text: str, stops: Sequence[str]) -> str:
    """Returns the text up to where a stop string starts, or where the rest of the text could be the start of one."""
    end = len(text)
    for stop in stops:
        start = text.find(stop)
        if start < 0:
            start = text.find(stop[0], max(len(text) - len(stop), 0))
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
        if start >= 0:
            end = min(end, start)
    return text[:end]
