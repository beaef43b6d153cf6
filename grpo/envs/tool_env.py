"""Plays episodes in which the model may call the users' functions. They run in tool_worker.py."""

from grpo.config import TaskSettings
from grpo.data.rendering import is_text
from grpo.envs.environment import Shared
from grpo.envs.multi_turn import EpisodeState, MultiTurn
from grpo.envs.step import Action, Call, Step
from grpo.envs.tool_calls import ToolCalls
from grpo.types import Chat


class ToolEnvironment(MultiTurn):
    """Answers each of the model's turns with the results of its calls. A turn without a call ends the episode."""

    def __init__(self, task: TaskSettings, shared: Shared) -> None:
        super().__init__(task, shared)
        schemas = self._runner.metadata.tools
        if schemas:  # a class with `step` may have no tools
            key = "environment.tools" if self._config.tools else "environment"
            self.tool_calls = ToolCalls(schemas, self._template, shared.encoder.tokenizer, key)
            self._counts.update(tool_calls=0, tool_errors=0)

    async def _respond(self, state: EpisodeState) -> Chat:
        episode = state.episode
        if self.tool_calls:
            reading = await self.tokenizer_thread.call(self.tool_calls.parse, episode.completions[-1].token_ids)
            if reading.calls:
                return await self._answer_calls(state, reading.calls, self.tool_calls)
        if not self._runner.metadata.has_step:
            return []
        step = await self._act(state, episode.text)
        return step.messages if step else []

    async def _answer_calls(self, state: EpisodeState, calls: list[Call], call_format: ToolCalls) -> Chat:
        """Returns the tools' messages, and puts the calls into the model's last turn."""
        episode = state.episode
        answers = await self._run_tools(state, calls)
        turn, observations = call_format.messages(episode.text, calls, [answer["content"] for answer in answers])
        episode.turns[-1] = turn
        for observation, answer in zip(observations, answers, strict=True):
            for key, value in answer.items():  # the format has written the text, and any media come along
                observation.setdefault(key, value)
        return observations

    async def _run_tools(self, state: EpisodeState, calls: list[Call]) -> Chat:
        """Returns an answer for each call, or none if the episode ends here."""
        is_last_turn = len(state.episode.completions) == self._config.max_turns
        if is_last_turn and not state.worker:  # nobody would read the results, and no state would change
            self._cut(state.episode, "environment.max_turns")
            return []
        step = await self._act(state, calls)
        if not step:
            return []
        answers = step.messages
        if not is_text(answers):
            answers = await self.tokenizer_thread.call(lambda: list(map(self._template.as_shown, step.messages)))
        self._counts.update(tool_calls=len(calls), tool_errors=step.tool_errors)
        return answers

    async def _act(self, state: EpisodeState, action: Action) -> Step | None:
        state.actions.append(action)
        return await self._call_worker(state, action)
