"""Holds a session of an OpenEnv server for each open episode. This runs in a worker."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass, replace
from typing import Any

from grpo.config import EnvironmentConfig
from grpo.config.libraries import OpenEnvArgs, arguments
from grpo.envs.libraries.openenv_client import MOST_BYTES, Full, InvalidAction, Server, ServerError, Session
from grpo.envs.libraries.openenv_text import Actions, observation_text, tool_result
from grpo.envs.step import Abilities, Call, Close, Step, StepRequest, as_text, message_of
from grpo.errors import InputError, did_you_mean, shorten
from grpo.http_client import HttpClient, HttpError
from grpo.supervisor import clock
from grpo.workers.wire import ServiceLost, StateLost
from grpo.workers.worker import Service

_MOST_SESSIONS = 64  # unless the settings give a number
_START_SECONDS = 60  # that a command has to start its server, at least
_LONGEST_ERROR = 500


@dataclass(frozen=True)
class ServerAbilities(Abilities):
    """Says what a trial of the server has shown."""

    sessions: int = 1
    follows_the_seed: bool = True


class OpenEnvSessions(Service):
    """Answers the run's requests for steps with those of an OpenEnv server. The constructor tries that server."""

    is_async = True
    holds_state = True

    def __init__(self, config: EnvironmentConfig) -> None:
        self._args = arguments(OpenEnvArgs, config.args)
        self._timeout = config.timeout
        self._patience = config.timeout / 3  # the pauses double, so this ends before the call's time is up
        self._server = Server(self._args)
        self._client: HttpClient | None = None  # which belongs to the loop of the calls
        self._sessions: dict[int, Session] = {}
        self._busy: dict[int, asyncio.Task[Any]] = {}
        try:
            self._actions, self.metadata = asyncio.run(self._try_the_server())
        except BaseException:
            self._server.stop()
            raise

    async def _try_the_server(self) -> tuple[Actions, ServerAbilities]:
        async with HttpClient(most_bytes=MOST_BYTES) as client:
            patience = max(_START_SECONDS, self._timeout) if self._args.command else self._patience
            actions = Actions(await self._server.action_schema(client, patience))
            try:
                async with clock.timeout(3 * self._timeout):
                    tools = await self._list_tools(client) if actions.are_calls else []
                    follows_the_seed = await self._try_reset(client) == await self._try_reset(client)
                sessions = self._args.sessions or await self._count_sessions(client)
            except (HttpError, InvalidAction, ServerError, ServiceLost) as error:
                raise InputError(f"{str(error).rstrip('.')}. Its own log may say more.") from error
            except TimeoutError:
                raise InputError("the OpenEnv server does not answer in time. Raise environment.timeout.") from None
        return actions, ServerAbilities(tools, True, True, sessions, follows_the_seed)

    async def _list_tools(self, client: HttpClient) -> list[dict[str, Any]]:
        session = await self._server.open_patiently(client, self._patience)
        try:
            listed = (await session.ask("step", {"type": "list_tools"}))["observation"].get("tools")
        finally:
            await session.close()
        if not listed:
            raise InputError("the OpenEnv server takes calls of tools, but lists none. Mend the server.")
        return [_schema_of(tool) for tool in listed]

    async def _try_reset(self, client: HttpClient) -> str | None:
        """Returns the opening for the seed 0, or None if the server raises: it may need the columns of a row."""
        session = await self._server.open_patiently(client, self._patience)
        try:
            observation = (await session.ask("reset", {"seed": 0} | self._args.reset))["observation"]
        except ServerError:
            return None
        finally:
            await session.close()
        known = [*observation, *(observation.get("metadata") or {})]
        if self._args.show and set(self._args.show).isdisjoint(known):
            raise InputError(f"`show` names no field of its observation. {did_you_mean(self._args.show[0], known)}")
        return observation_text(observation, self._args.show, is_first=True)

    async def _count_sessions(self, client: HttpClient) -> int:
        """Opens sessions until the server refuses one, since only then does it tell its limit."""
        async with contextlib.AsyncExitStack() as sessions:
            for _ in range(_MOST_SESSIONS):
                try:
                    async with clock.timeout(self._timeout):
                        session = await self._server.open(client)
                except Full as full:
                    return min(full.limit, _MOST_SESSIONS)
                sessions.push_async_callback(self._close_in_time, session)
        return _MOST_SESSIONS

    async def _close_in_time(self, session: Session) -> None:
        async with clock.timeout(self._timeout):
            await session.close()

    async def answer(self, request: StepRequest | Close) -> Step | None:
        if isinstance(request, Close):
            await self._close(request.episode)
            return None
        task = asyncio.current_task()
        assert task
        self._busy[request.episode] = task
        began = time.monotonic()
        try:
            step = await (self._act(request) if request.steps else self._reset(request))
        except HttpError as error:  # which is not the model's doing
            raise ServiceLost(f"{error}.") from None
        finally:
            del self._busy[request.episode]
        return replace(step, seconds=time.monotonic() - began)

    async def close(self) -> None:
        if self._client:
            await self._client.close()
        self._server.stop()

    async def _reset(self, request: StepRequest) -> Step:
        if not self._client:
            self._client = await HttpClient(most_bytes=MOST_BYTES).__aenter__()
        session = await self._server.open_patiently(self._client, self._patience)
        self._sessions[request.episode] = session
        of_the_row = {name: value for name, value in request.inputs.items() if name != "prompt" and value is not None}
        answer = await session.ask("reset", of_the_row | self._args.reset)
        text = observation_text(answer["observation"], self._args.show, is_first=True)
        return Step(as_text("\n\n".join(filter(None, [text, self._actions.instruction]))))

    async def _act(self, request: StepRequest) -> Step:
        session = self._sessions.get(request.episode)
        if not session:
            raise StateLost("Its worker was replaced, and its session of the OpenEnv server ended with that.")
        action = request.actions[-1]
        if isinstance(action, list):
            return await self._call_tools(session, action)
        if self._actions.are_calls:  # a turn without a call ends the episode
            return Step([])
        try:
            read = self._actions.read(action or "")
            if read is None:
                raise InvalidAction(f"the reply has no action, or several. {self._actions.instruction}".strip())
            answer = await session.ask("step", read)
        except InvalidAction as error:
            return Step([message_of("user", _as_an_error(str(error)))])
        text = observation_text(answer["observation"], self._args.show, is_first=False)
        return Step([] if answer.get("done") else [message_of("user", text)], _reward_of(answer))

    async def _call_tools(self, session: Session, calls: list[Call]) -> Step:
        """Makes each call a step, so that it earns that step's reward. One that ends the episode is the last."""
        messages = []
        reward = 0.0
        errors = 0
        for call in calls:
            worked = False
            text = call.fault
            if not call.fault:
                action = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
                answer = await session.ask("step", action)
                reward += _reward_of(answer)
                if answer.get("done"):
                    return Step([], reward, errors)
                worked, text = tool_result(answer["observation"])
            if not worked:
                errors += 1
            messages.append(message_of("tool", text if worked else _as_an_error(text)))
        return Step(messages, reward, errors)

    async def _close(self, episode: int) -> None:
        if task := self._busy.get(episode):  # the run gave the episode up in the middle of a call
            task.cancel()
            await asyncio.wait([task])
        if session := self._sessions.pop(episode, None):
            await session.close()


def _schema_of(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"name": tool["name"], "description": tool.get("description") or "", "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _as_an_error(text: str) -> str:
    return f"Error: {shorten(text, _LONGEST_ERROR)}"


def _reward_of(answer: dict[str, Any]) -> float:
    reward = float(answer.get("reward") or 0)
    if not math.isfinite(reward):
        raise ServerError(f"The OpenEnv server gave the reward {reward}, which is no finite number.")
    return reward
