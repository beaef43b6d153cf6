"""Answers the calls of one episode, within its limits, and keeps the answers that the agent has got."""

import asyncio
import contextlib
import logging
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from grpo.config import AgentConfig
from grpo.data.rendering import is_text
from grpo.envs.agents.answers import Answer, Draft, Reader
from grpo.envs.agents.api import ApiError, Call, Reply
from grpo.envs.agents.codec import Codec
from grpo.envs.agents.history import History, Turn
from grpo.envs.environment import MAX_NEW_TOKENS, MOST_CHARACTERS
from grpo.errors import BadGrammar
from grpo.generator.protocol import Generator, Request
from grpo.media import ModelInput
from grpo.supervisor import Supervisor, Thread, clock
from grpo.types import Chat, hashed_seed

log = logging.getLogger(__name__)

_SPARE_REQUESTS = 20  # beyond twice max_calls; an agent that makes more is taken to be in a loop
_MOST_NOTES = 100
_SHORT_ANSWER = 256  # tokens, which take less time to decode than to hand to the thread
_MOST_COUNTED = 1_000_000  # characters whose tokens are counted; more would hold up the other episodes
_ITS_OWN_LIMIT = "max_tokens"  # which the agent has chosen, so it is no truncation of the episode

Sampled = list[Answer] | ApiError  # an answer for each choice, or why the generator has refused the call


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


@dataclass(frozen=True, eq=False)
class Admitted:
    """Holds a call that is within the limits, and is ready to be sampled."""

    call: Call  # with its whole conversation
    parent: Turn | None
    unseen: ModelInput  # what follows the parent's tokens
    request: Request
    limit: str  # the one that bounds its length
    place: int  # how many turns the episode had by then
    reply_ids: list[str]  # one for each choice
    reader: Reader
    drafts: list[Draft]  # one for each choice of a stream

    @property
    def has_sent_text(self) -> bool:
        return any(draft.sent_tokens for draft in self.drafts)

    def has_drafted(self, answers: list[Answer]) -> bool:
        return all(draft.is_part_of(answer) for draft, answer in zip(self.drafts, answers, strict=False))

    def turn(self, answer: Answer) -> Turn:
        call = self.call
        message = answer.message | {"content": call.prefill + answer.message["content"]}
        completion = answer.completion.with_context(self.unseen)
        text = call.prefill + answer.text
        return Turn(self.parent, completion, [*call.messages, message], text, answer.is_whole, call.prompt)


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
        self.replies: dict[str, Reply] = {}  # by id
        self.is_open = True
        self.tool_calls = 0  # in the answers that the agent has got, with those that can't be read
        self.thread = shared.thread
        self._shared = shared
        self._config = shared.config
        self._generator = generator
        self._request = request
        self._index = index
        self._by_id: dict[str, Chat] = {}  # the conversation that each reply ends
        self._sampling: dict[Admitted, asyncio.Task[Sampled]] = {}  # until its answers are kept or dropped
        self._unreadable_calls = 0
        self._has_failed: dict[str, bool] = {}  # by the id of each call of a tool that the agent has got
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
    def tool_errors(self) -> int:
        """Counts the calls that can't be read, that name no tool, or whose result the agent has marked as an error."""
        return self._unreadable_calls + sum(self._has_failed.values())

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

    def why_unanswered(self) -> str:
        """Returns the cause, or the cure, for an episode that has ended without an answer."""
        if self.last_refusal:
            return self.last_refusal
        if self._calls:
            return "It hung up while its answer was being sampled. Have it wait for the whole response."
        return "Give its client the `base_url` and the `api_key` that it gets."

    async def admit(self, call: Call) -> Admitted:
        """Tokenises the call and sets its tokens aside, or raises ApiError if it is beyond a limit."""
        if call.ignored:
            ignored = f"The agent's {', '.join(call.ignored)} will be ignored: the run's sampling settings win."
            self._shared.say_once("ignored", logging.INFO, ignored)
        call = self._with_whole_conversation(call)
        self.require_room(call.size())
        for call_id in call.failed_calls & self._has_failed.keys():
            self._has_failed[call_id] = True
        parent, unseen = await self._encode(call)
        context = parent.whole() + unseen if parent else unseen
        if len(context) >= self._shared.context:
            raise self.overflow(len(context))
        codec = self._shared.codec
        if call.prompt:
            call = replace(call, messages=await self.thread.call(codec.as_messages, call.prompt))
        grammar = await self.thread.call(codec.grammar, call, call.form, context.token_ids) if call.form else None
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
        request = replace(request, grammar=grammar, stop=(*request.stop, *call.stop))
        request = replace(request, recorded=len(context) - len(unseen))
        reader = codec.reader(call, request)
        drafts = [Draft(reader) for _ in range(call.choices) if call.stream]
        if drafts:
            request = replace(request, on_tokens=lambda choice, token_ids: drafts[choice].extend(token_ids))
        reply_ids = [secrets.token_hex(12) for _ in range(call.choices)]
        return Admitted(call, parent, unseen, request, limit, len(self.history.turns), reply_ids, reader, drafts)

    async def count_tokens(self, call: Call) -> int:
        """Returns how many tokens the model would read for the call, which may be more than its context."""
        call = self._with_whole_conversation(call)
        require_countable(call.size())
        parent, unseen = await self._encode(call)
        return len(parent.whole()) + len(unseen) if parent else len(unseen)

    def require_room(self, characters: int) -> None:
        """Refuses a call that is too long for the context by any measure, before time is spent on it."""
        if characters > MOST_CHARACTERS * self._shared.context:
            raise self.overflow("far more")

    def _with_whole_conversation(self, call: Call) -> Call:
        if call.previous and call.previous not in self._by_id:
            raise ApiError("This episode has no response with that id.", "previous_response_not_found")
        earlier = self._by_id[call.previous] if call.previous else []
        return replace(call, messages=[*call.instructions, *earlier, *call.messages])

    async def _encode(self, call: Call) -> tuple[Turn | None, ModelInput]:
        """Returns the turn that the call goes on from, if any, and the tokens that follow that turn's."""
        codec = self._shared.codec
        if call.prompt:
            return await self.thread.call(codec.encode_prompt, call.prompt, list(self.history.turns))
        parent, unseen = self.history.continued_by(call.setting(), call.messages)
        if parent and not is_text(unseen):
            earlier = [turn.completion for turn in parent.ancestry()]
            if not await self.thread.call(codec.encoder.can_show_media_after, earlier):
                parent = None
                unseen = call.messages
        return parent, await self.thread.call(codec.encode, call, parent, unseen)

    async def _wait_for_tokens(self, wanted: int) -> None:
        """Waits while other calls have set the wanted tokens aside, since those calls will give most of them back."""
        while self._tokens + wanted > (self._config.max_tokens or math.inf):
            busy = [task for task in self._sampling.values() if not task.done()]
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

    def start(self, admitted: Admitted, supervisor: Supervisor) -> asyncio.Task[Sampled]:
        """Starts to sample. The caller then keeps the answers, or gives up on them."""
        self._sampling[admitted] = supervisor.spawn("agent's call", self._sample(admitted))
        return self._sampling[admitted]

    async def _sample(self, admitted: Admitted) -> Sampled:
        request = admitted.request
        read = admitted.reader.answer
        answers = []
        try:
            for sampled in await self._generator.generate(request):
                is_short = len(sampled.token_ids) <= _SHORT_ANSWER
                answers.append(read(sampled) if is_short else await self.thread.call(read, sampled))
            return answers
        except BadGrammar as error:  # raised here, it would end the run
            return ApiError(str(error), "invalid_schema")
        finally:  # the whole room was set aside, since calls may run side by side
            used = sum(len(answer.completion.token_ids) for answer in answers)
            self._tokens -= request.samples * request.max_new_tokens - used

    def keep(self, admitted: Admitted, answers: list[Answer]) -> list[Reply]:
        """Makes the answers part of the episode. Call it only when the agent is about to get them."""
        del self._sampling[admitted]
        replies: list[Reply] = []
        for reply_id, answer in zip(admitted.reply_ids, answers, strict=True):
            turn = admitted.turn(answer)
            self.history.add(admitted.call.setting(), turn)
            self._by_id[reply_id] = turn.messages[len(admitted.call.instructions) :]
            self._count_tool_calls(admitted.call, answer)
            is_cut = answer.completion.finish_reason == "length"
            if is_cut and admitted.limit != _ITS_OWN_LIMIT:
                self._cut(admitted.limit)
            prompt_tokens = 0 if replies else len(admitted.request.prompt_ids)
            reply = Reply(reply_id, answer.message, is_cut, answer.stop, prompt_tokens, answer.completion.token_ids)
            self.replies[reply_id] = reply
            replies.append(reply)
        return replies

    def give_up(self, admitted: Admitted) -> None:
        """Ends the sampling of a call that was not kept, unless the agent has got the beginning of its stream."""
        if admitted in self._sampling and not admitted.has_sent_text:
            self._sampling.pop(admitted).cancel()

    def close(self, will_settle: bool) -> None:
        self.is_open = False
        for admitted, task in self._sampling.items():
            if not (will_settle and admitted.has_sent_text):
                task.cancel()

    async def settle(self) -> None:
        """Keeps what was sent of each stream that the agent has left early. Call it once the session is closed.

        It waits for those completions, since their log-probabilities come only with their end.
        """
        broken_off = [(admitted, task) for admitted, task in self._sampling.items() if admitted.has_sent_text]
        results = await asyncio.gather(*(task for _, task in broken_off))
        for (admitted, _), answers in reversed(list(zip(broken_off, results, strict=True))):
            if isinstance(answers, ApiError):
                continue
            for draft, answer in zip(admitted.drafts, answers, strict=True):
                if draft.sent_tokens and draft.is_part_of(answer):
                    sent = await self.thread.call(draft.broken_off, answer)
                    self.history.add(admitted.call.setting(), admitted.turn(sent), admitted.place)

    def _count_tool_calls(self, call: Call, answer: Answer) -> None:
        offered = [tool["function"]["name"] for tool in call.tools]
        made = answer.message.get("tool_calls", ())
        self.tool_calls += len(made) + answer.unreadable_calls
        self._unreadable_calls += answer.unreadable_calls
        self._has_failed |= {one["id"]: one["function"]["name"] not in offered for one in made}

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


def require_countable(characters: int) -> None:
    if characters > _MOST_COUNTED:
        raise ApiError(f"Tokens are counted for up to {_MOST_COUNTED:,} characters.", "too_long_to_count")
