"""Plays episodes in which the model may call the users' functions. They run in tool_worker.py."""

from grpo.config import DataConfig
from grpo.envs.multi_turn import EpisodeState, MultiTurn
from grpo.envs.tool_calls import ToolCalls
from grpo.errors import InputError
from grpo.types import Chat, Tokenizer


class ToolEnvironment(MultiTurn):
    def prepare_for_model(
        self, tokenizer: Tokenizer, stop_ids: frozenset[int], data: DataConfig, model_context: int | None = None
    ) -> DataConfig:
        if "tools" in data.chat_template_args:
            raise InputError("data.chat_template_args.tools: environment.tools sets this. Remove it.")
        schemas = self._pool.metadata
        data = data.model_copy(update={"chat_template_args": data.chat_template_args | {"tools": schemas}})
        super().prepare_for_model(tokenizer, stop_ids, data)
        self._format = ToolCalls(schemas, self._template, tokenizer, "environment.tools")
        self._counts.update(tool_calls=0, tool_errors=0)
        return data

    async def _respond(self, state: EpisodeState) -> Chat:
        episode, results = state.episode, []
        if not (calls := await self.tokenizer_thread.call(self._format.parse, episode.completions[-1].token_ids)):
            return []
        if len(episode.completions) < self._config.max_turns:
            state.actions.append(episode.text)
            if step := await self._call_worker(state, calls):
                results = step.observations
                self._counts.update(tool_calls=len(calls), tool_errors=step.tool_errors)
        else:  # nobody would read the results
            self._cut(episode, "environment.max_turns")
        episode.turns[-1], observations = self._format.messages(episode.text, calls, results)
        return observations
