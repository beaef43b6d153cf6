"""Plays episodes in which the model may call the users' functions. They run in tool_worker.py."""

from grpo.config import TaskSettings
from grpo.envs.environment import Shared
from grpo.envs.multi_turn import EpisodeState, MultiTurn
from grpo.envs.step import Action, Step
from grpo.envs.tool_calls import ToolCalls
from grpo.images import images_in
from grpo.types import Chat


class ToolEnvironment(MultiTurn):
    """Answers each of the model's turns with the results of its calls. A turn without a call ends the episode."""

    def __init__(self, task: TaskSettings, shared: Shared) -> None:
        super().__init__(task, shared)
        self._format: ToolCalls | None = None  # a class with `step` may have no tools
        schemas = self._runner.metadata.tools
        if schemas:
            key = "environment.tools" if self._config.tools else "environment"
            self._format = ToolCalls(schemas, self._template, shared.tokenizer, key)
            self._counts.update(tool_calls=0, tool_errors=0)

    async def _respond(self, state: EpisodeState) -> Chat:
        episode, answers, token_ids = state.episode, [], state.episode.completions[-1].token_ids
        if not self._format or not (calls := await self.tokenizer_thread.call(self._format.parse, token_ids)):
            step = await self._act(state, episode.text) if self._runner.metadata.has_step else None
            return step.messages if step else []
        if len(episode.completions) == self._config.max_turns and not state.worker:
            self._cut(episode, "environment.max_turns")  # nobody would read the results, and no state would change
        elif step := await self._act(state, calls):
            answers = step.messages
            if images_in(answers):
                answers = await self.tokenizer_thread.call(lambda: list(map(self._template.as_shown, step.messages)))
            self._counts.update(tool_calls=len(calls), tool_errors=step.tool_errors)
        episode.turns[-1], observations = self._format.messages(episode.text, calls, [m["content"] for m in answers])
        return [
            m | {"images": images} if (images := a.get("images")) else m
            for m, a in zip(observations, answers, strict=True)
        ]

    async def _act(self, state: EpisodeState, action: Action) -> Step | None:
        state.actions.append(action)
        return await self._call_worker(state, action)
