"""Answers one request of an agent: has its calls sampled, and sends a stream's pieces as they come."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from grpo.envs.agents import api
from grpo.envs.agents.answers import Answer
from grpo.envs.agents.api import ApiError, Call, Json, Reply, TextKey
from grpo.envs.agents.session import Admitted, AgentSession, Sampled
from grpo.supervisor import Supervisor

_KEEP_ALIVE_SECONDS = 2.0


class Exchange:
    """Holds one request and its response. An answer joins the episode only when the agent is about to get it."""

    def __init__(self, kind: api.Api, given: Json, is_a_stream: bool, request: web.Request, session: AgentSession):
        self._kind = kind
        self._given = given
        self._request = request
        self._session = session
        self._stream = kind.stream(given) if is_a_stream else None
        self._response = web.StreamResponse()
        self._response.content_type = "text/event-stream" if is_a_stream else "application/json"
        self._unsent: list[bytes] = []
        self._tasks: dict[Admitted, asyncio.Task[Sampled]] = {}

    async def sample(self, calls: list[Call], supervisor: Supervisor, pause: Callable[[], float]) -> list[Reply]:
        """Returns the replies to the calls. `pause` gives the seconds between two pieces of a stream."""
        session = self._session
        try:
            for call in calls:
                admitted = await session.admit(call)
                self._tasks[admitted] = session.start(admitted, supervisor)
            if self._stream:
                reply_ids = [reply_id for admitted in self._tasks for reply_id in admitted.reply_ids]
                prompt_tokens = sum(len(admitted.request.prompt_ids) for admitted in self._tasks)
                self._unsent.append(self._stream.begin(reply_ids, prompt_tokens))
                await self._send()
            await self._wait(pause)
            answers = self._answers()
            if self._stream:
                answers = self._finish_drafts(answers)
            return [reply for admitted in self._tasks for reply in session.keep(admitted, answers[admitted])]
        finally:
            for admitted in self._tasks:
                session.give_up(admitted)

    def repeat(self, replies: list[Reply]) -> None:
        """Takes the replies of an earlier try, in place of sampling."""
        if self._stream:
            prompt_tokens = sum(reply.prompt_tokens for reply in replies)
            self._unsent.append(self._stream.begin([reply.id for reply in replies], prompt_tokens))
            for choice, reply in enumerate(replies):
                self._add(choice, [(key, reply.message[key]) for key in api.TEXT_KEYS if reply.message.get(key)])

    async def finish(self, replies: list[Reply]) -> web.StreamResponse:
        if self._stream:
            data = b"".join(self._unsent) + self._stream.end(replies)
        else:
            data = msgspec.json.encode(self._kind.answer(self._given, replies))
        if not self._response.prepared:
            return web.Response(body=data, content_type=self._response.content_type)
        await self._response.write_eof(data)
        return self._response

    async def _wait(self, pause: Callable[[], float]) -> None:
        """Waits for the sampling. A client's time-out is for silence, so it gets blanks while there is nothing else."""
        last_sent = time.monotonic()
        while self._session.is_open:
            seconds = min(pause(), _KEEP_ALIVE_SECONDS) if self._stream else _KEEP_ALIVE_SECONDS
            _, pending = await asyncio.wait(self._tasks.values(), timeout=seconds)
            if not (pending and self._session.is_open):
                return
            if self._transport().get_write_buffer_size():  # the client is not reading, and a write could wait for it
                continue
            if self._stream:
                self._add_next_pieces()
                if not self._unsent and time.monotonic() - last_sent >= _KEEP_ALIVE_SECONDS:
                    self._unsent.append(b":\n\n")
            else:
                self._unsent.append(b" ")
            if self._unsent:
                await self._send()
                last_sent = time.monotonic()

    def _answers(self) -> dict[Admitted, list[Answer]]:
        """Returns the answers, or raises if the agent can't be given them."""
        transport = self._transport()
        refusal = None
        # A task that has failed has ended the run.
        if self._session.is_open and not any(task.cancelled() or task.exception() for task in self._tasks.values()):
            results = {admitted: task.result() for admitted, task in self._tasks.items()}
            refusal = next((result for result in results.values() if isinstance(result, ApiError)), None)
            answers = {admitted: result for admitted, result in results.items() if isinstance(result, list)}
            if not refusal and all(admitted.has_drafted(answers[admitted]) for admitted in answers):
                return answers
        if not self._response.prepared:
            raise refusal or no_episode()
        if refusal:  # its status has been sent, so only the log can tell
            self._session.note_refusal(refusal)
        transport.close()
        raise ConnectionAbortedError

    def _add_next_pieces(self) -> None:
        drafts = (draft for admitted in self._tasks for draft in admitted.drafts)
        for choice, draft in enumerate(drafts):
            self._add(choice, draft.next_pieces())

    def _finish_drafts(self, answers: dict[Admitted, list[Answer]]) -> dict[Admitted, list[Answer]]:
        """Adds the rest of each answer's text to the stream, and returns the answers as the agent gets them."""
        as_sent: dict[Admitted, list[Answer]] = {admitted: [] for admitted in answers}
        choice = 0
        for admitted in answers:
            for draft, answer in zip(admitted.drafts, answers[admitted], strict=True):
                self._add(choice, draft.last_pieces(answer))
                as_sent[admitted].append(draft.as_sent(answer))
                choice += 1
        return as_sent

    def _add(self, choice: int, pieces: list[tuple[TextKey, str]]) -> None:
        assert self._stream
        self._unsent += [self._stream.add(choice, key, text) for key, text in pieces]

    async def _send(self) -> None:
        data = b"".join(self._unsent)
        self._unsent = []
        await self._response.prepare(self._request)
        await self._response.write(data)

    def _transport(self) -> asyncio.Transport:
        transport = self._request.transport
        if not transport or transport.is_closing():
            raise ConnectionResetError
        return transport


def no_episode() -> ApiError:
    return ApiError("No episode has this key. A key ends with its episode.", "invalid_api_key", status=401)
