"""Answers the calls of one episode, within its limits, and keeps the answers that the agent has got."""

import asyncio
import contextlib
import json
import logging
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from grpo.config import AgentConfig
from grpo.data.rendering import is_text
from grpo.envs.agents.api import ApiError, Call, Reply
from grpo.envs.agents.codec import Codec
from grpo.envs.agents.history import History, Turn
from grpo.envs.environment import MAX_NEW_TOKENS, MOST_CHARACTERS
from grpo.generator.protocol import Generator, Request
from grpo.media import ModelInput
from grpo.supervisor import Thread, clock
from grpo.types import Chat, hashed_seed

log = logging.getLogger(__name__)

_SPARE_REQUESTS = 20  # beyond twice max_calls; an agent that makes more is taken to be in a loop
_MOST_NOTES = 100
_SHORT_ANSWER = 256  # tokens, which take less time to decode than to hand to the thread
_ITS_OWN_LIMIT = "max_tokens"  # which the agent has chosen, so it is no truncation of the episode


@dataclass
class OfAllSessions:
    """Holds what all of a run's sessions have in common."""

    config: AgentConfig
    codec: Codec
    thread: Thread
    context: int
    _said: set[str] = field(default_factory=set)

    def say_once(self, kind: str, level: int, message: str) -> None:
        if kind not in self._said and len(self._said) < _MOST_NOTES:
            self._said.add(kind)
            log.log(level, "%s", message)


@dataclass(frozen=True)
class Admitted:
    """Holds a call that is within the limits, and is ready to be sampled."""

    call: Call
    messages: Chat
    setting: str
    parent: Turn | None
    unseen: ModelInput  # what follows the parent's tokens
    request: Request
    limit: str  # the one that bounds its length


class AgentSession:
    """Answers the calls that an agent makes in one episode."""

    def __init__(self, shared: OfAllSessions, generator: Generator, request: Request, index: int) -> None:
        """Takes the group's request, for its sampling settings, and the episode's index in the group."""
        self.key = f"grpo-{secrets.token_urlsafe(24)}"
        self.history = History()
        self.cut_by: str | None = None
        self.was_refused = False  # a call was, because of the limit in `cut_by`
        self.last_refusal = ""
        self.answered: dict[bytes, list[Reply]] = {}  # by the hash of the request, for a client that retries
        self.sampling: set[asyncio.Task[list[Turn]]] = set()
        self.thread = shared.thread
        self._shared = shared
        self._config = shared.config
        self._generator = generator
        self._request = request
        self._index = index
        self._by_id: dict[str, Chat] = {}  # the conversation that each reply ends
        self._requests = 0  # with those that were refused
        self._calls = 0  # that were admitted; each of a call's choices counts
        self._tokens = 0  # that were sampled, or are set aside for a call that is being sampled
        self._open_calls = 0
        self._own_seconds = 0.0  # until the last call began
        self._since_last_call = clock.Stopwatch()

    @property
    def own_seconds(self) -> float:
        """Returns the time in which no call was open. Waiting for the generator is not the agent's doing."""
        if self._open_calls:
            return self._own_seconds
        return self._own_seconds + self._since_last_call.read()

    @property
    def is_looping(self) -> bool:
        return self._requests > 2 * self._config.max_calls + _SPARE_REQUESTS

    @contextlib.contextmanager
    def in_a_call(self) -> Iterator[None]:
        self._own_seconds = self.own_seconds
        self._requests += 1
        self._open_calls += 1
        try:
            yield
        finally:
            self._open_calls -= 1
            self._since_last_call = clock.Stopwatch()

    def note_refusal(self, error: ApiError) -> None:
        self.last_refusal = str(error)
        self._shared.say_once(error.code, logging.WARNING, f"For the first time, an agent's call was refused: {error}")

    async def admit(self, call: Call) -> Admitted:
        """Tokenises the call and sets its tokens aside, or raises ApiError if it is beyond a limit."""
        if call.ignored:
            ignored = f"The agent's {', '.join(call.ignored)} will be ignored: the run's sampling settings win."
            self._shared.say_once("ignored", logging.INFO, ignored)
        messages = self._whole_conversation(call)
        self.require_room(replace(call, messages=messages).size())
        setting = json.dumps([call.tools, call.template_args])
        parent, unseen = await self._encode(replace(call, messages=messages), setting)
        context = parent.whole() + unseen if parent else unseen
        if len(context) >= self._shared.context:
            raise self.overflow(len(context))
        await self._wait_for_tokens(self._request.max_new_tokens * call.choices)

        # Nothing below waits, so that no other call is admitted between checking the limits and counting this one.
        if self._calls + call.choices > self._config.max_calls:
            raise self._over(f"The episode has had its {self._config.max_calls} calls", "max_calls")
        limit, room = self._tightest_limit(call, len(context))
        if room < 1:
            raise self._over(f"The episode has had its {self._config.max_tokens} tokens", "max_tokens")
        seed = hashed_seed(self._request.seed, self._index, self._calls)
        self._calls += call.choices
        self._tokens += room * call.choices
        request = replace(self._request.with_prompt(context), samples=call.choices, max_new_tokens=room, seed=seed)
        return Admitted(call, messages, setting, parent, unseen, request, limit)

    def require_room(self, characters: int) -> None:
        """Refuses a call that is too long for the context by any measure, before time is spent on it."""
        if characters > MOST_CHARACTERS * self._shared.context:
            raise self.overflow("far more")

    def _whole_conversation(self, call: Call) -> Chat:
        if call.previous and call.previous not in self._by_id:
            raise ApiError("This episode has no response with that id.", "previous_response_not_found")
        earlier = self._by_id[call.previous] if call.previous else []
        return [*call.instructions, *earlier, *call.messages]

    async def _encode(self, call: Call, setting: str) -> tuple[Turn | None, ModelInput]:
        """Returns the turn that the call goes on from, if any, and the tokens of the messages that follow that turn."""
        codec = self._shared.codec
        parent, unseen = self.history.continued_by(setting, call.messages)
        if parent and not is_text(unseen):
            earlier = [turn.completion for turn in parent.ancestry()]
            if not await self.thread.call(codec.encoder.can_show_media_after, earlier):
                parent = None
                unseen = call.messages
        return parent, await self.thread.call(codec.encode, call, parent, unseen)

    async def _wait_for_tokens(self, wanted: int) -> None:
        """Waits while other calls have set the wanted tokens aside, since those calls will give most of them back."""
        while self._tokens + wanted > (self._config.max_tokens or math.inf):
            busy = [task for task in self.sampling if not task.done()]
            if not busy:
                return
            await asyncio.wait(busy, return_when=asyncio.FIRST_COMPLETED)

    def _tightest_limit(self, call: Call, context_length: int) -> tuple[str, int]:
        """Returns the limit that leaves the call the fewest tokens, and how many it leaves for each choice."""
        rooms = {
            MAX_NEW_TOKENS: self._request.max_new_tokens,
            "agent.max_context": self._shared.context - context_length,
        }
        if call.max_tokens:
            rooms[_ITS_OWN_LIMIT] = call.max_tokens
        if self._config.max_tokens:
            rooms["agent.max_tokens"] = (self._config.max_tokens - self._tokens) // call.choices
        limit = min(rooms, key=rooms.__getitem__)
        return limit, rooms[limit]

    async def sample(self, admitted: Admitted) -> list[Turn]:
        request = admitted.request
        turns = []
        try:
            for sampled in await self._generator.generate(request):
                decode = partial(self._shared.codec.decode, admitted.call, sampled)
                is_short = len(sampled.token_ids) <= _SHORT_ANSWER
                completion, text, message, is_whole = decode() if is_short else await self.thread.call(decode)
                own = completion.with_context(admitted.unseen)
                turns.append(Turn(admitted.parent, own, [*admitted.messages, message], text, is_whole))
            return turns
        finally:  # the whole room was set aside, since calls may run side by side
            used = sum(len(turn.completion.token_ids) for turn in turns)
            self._tokens -= request.samples * request.max_new_tokens - used

    def keep(self, admitted: Admitted, turns: list[Turn]) -> list[Reply]:
        """Makes the turns part of the episode. Call it only when the agent is about to get them."""
        replies = []
        prompt_tokens = len(admitted.request.prompt_ids)
        for turn in turns:
            message = turn.messages[-1]
            reply_id = secrets.token_hex(12)
            self.history.add(admitted.setting, turn)
            self._by_id[reply_id] = turn.messages[len(admitted.call.instructions) :]
            is_cut = turn.completion.finish_reason == "length"
            if is_cut and admitted.limit != _ITS_OWN_LIMIT:
                self._cut(admitted.limit)
            replies.append(Reply(reply_id, message, is_cut, prompt_tokens, len(turn.completion.token_ids)))
        return replies

    def _cut(self, limit: str) -> None:
        self.cut_by = limit
        self._shared.say_once(limit, logging.INFO, f"For the first time, an episode was cut by {limit}.")

    def _over(self, what: str, key: str, code: str | None = None) -> ApiError:
        self.cut_by = f"agent.{key}"
        self.was_refused = True
        return ApiError(f"{what} (agent.{key}).", code or f"{key}_exceeded", "messages")

    def overflow(self, tokens: int | str) -> ApiError:
        # Frameworks know this error by its code, or by these first words.
        what = f"This model's maximum context length is {self._shared.context} tokens, and the messages have {tokens}"
        return self._over(what, "max_context", "context_length_exceeded")
