"""Defines what every environment does, and the plainest one, in which the model answers the prompt once."""

import functools
from dataclasses import dataclass
from typing import cast

from grpo.config import DataConfig, TaskSettings
from grpo.data.rendering import Encoder
from grpo.envs.decoding import Decoder
from grpo.envs.forms import Grammars
from grpo.envs.task_form import form_of
from grpo.envs.tool_calls import ToolCalls
from grpo.errors import InputError
from grpo.generator.protocol import Generator, Request
from grpo.supervisor import Supervisor, Thread
from grpo.types import Completion, Episode, Group, Prompt, Tokenizer
from grpo.workers.executor import Executor

MAX_NEW_TOKENS = "rollout.max_new_tokens"
MOST_CHARACTERS = 16  # of a token, on average. Text that is too long even by that measure is not tokenised.


@dataclass(frozen=True)
class Shared:
    """Holds what the environments of all tasks have in common: the model's side of a chat, and the run's workers."""

    encoder: Encoder
    model_context: int | None
    tokenizer_thread: Thread  # chat templates and long texts would block the event loop
    executor: Executor
    supervisor: Supervisor

    @functools.cached_property
    def grammars(self) -> Grammars:
        """Is one for all tasks, since it reads the whole vocabulary for its first grammar."""
        return Grammars(self.encoder)

    @functools.cached_property
    def decoder(self) -> Decoder:
        """Is one for all tasks, since it keeps a table of the vocabulary."""
        return Decoder(self.encoder.tokenizer, self.encoder.stop_ids)


class Environment:
    """Turns a prompt into episodes. A subclass defines `play`, and its constructor refuses a model that can't play."""

    shows_state = False  # to the rewards, as `environments`
    gives_reward = True  # unless it is a class that has no method for that
    tool_calls: ToolCalls | None = None  # reads the model's calls, if it has tools

    def __init__(self, task: TaskSettings, shared: Shared) -> None:
        self.data_settings = task.data  # to render its prompts with
        self.tokenizer_thread = shared.tokenizer_thread
        self._decode = shared.decoder
        self._grammars = shared.grammars
        self._form = form_of(task, shared.encoder, self._grammars)  # that each completion must have

    async def play(self, group: Group, request: Request, generator: Generator) -> None:
        """Gives the group its episodes. The request has the group's prompt, size, seed and sampling settings."""
        raise NotImplementedError

    def max_requests(self, group_size: int) -> int:
        """Returns how many requests to the generator one group may have open at a time."""
        return 1

    def usual_samples(self, group_size: int) -> int:
        """Returns how many completions a request usually asks for."""
        return group_size

    def stopping(self, generator: Generator) -> Generator:
        """Returns the generator, with each completion cut right after the first of its request's stop strings."""
        return cast(Generator, _Stopping(generator, self._decode, self.tokenizer_thread))  # `play` only generates

    async def grammar_for(self, prompt: Prompt) -> str | None:
        """Returns the grammar of the completions, in each turn. A model that has tools may still call them."""
        if self._form.is_free:
            return None
        return await self.tokenizer_thread.call(self._grammars.of, self._form, prompt.token_ids, self.tool_calls)

    def pop_metrics(self) -> dict[str, int]:
        """Returns its metrics since the last call."""
        return {}

    async def close(self) -> None:
        """Lets the users' code clean up after the episodes that the run's end has cut short."""


class _Stopping:
    def __init__(self, generator: Generator, decoder: Decoder, thread: Thread) -> None:
        self._generator = generator
        self._decoder = decoder
        self._thread = thread

    async def generate(self, request: Request) -> list[Completion]:
        completions = await self._generator.generate(request)
        return await self._thread.call(lambda: [self._decoder.up_to_a_stop(c, request.stop) for c in completions])


class SingleTurn(Environment):
    """Has the model answer the prompt once."""

    async def play(self, group: Group, request: Request, generator: Generator) -> None:
        completions = await generator.generate(request)

        def decode() -> list[str]:
            return [self._decode(completion, group.prompt.reply_start) for completion in completions]

        texts = decode() if self._decode.is_quick_for(completions) else await self.tokenizer_thread.call(decode)
        group.episodes = [
            Episode([completion], text, cut_by=MAX_NEW_TOKENS if completion.finish_reason == "length" else None)
            for completion, text in zip(completions, texts, strict=True)
        ]


def require_chat_template(key: str, tokenizer: Tokenizer, data: DataConfig) -> None:
    if not tokenizer.chat_template or not data.use_chat_template:
        raise InputError(
            f"{key}: turns are told apart by a chat template. "
            "Set model.chat_template to a file that has one, and leave data.use_chat_template on."
        )
