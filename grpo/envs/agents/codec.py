"""Turns an agent's calls into the model's tokens, and their forms into grammars.

Its methods block, so they are called on the tokenizer's thread.
"""

import functools
import json
from typing import Any

from grpo.data.rendering import Encoder, one_bos
from grpo.envs import step
from grpo.envs.agents import api
from grpo.envs.agents.answers import Reader, with_an_id
from grpo.envs.agents.api import ApiError, Call, Json, RawPrompt
from grpo.envs.agents.history import Turn
from grpo.envs.decoding import Decoder
from grpo.envs.forms import BadForm, Form, Grammars
from grpo.envs.template import Template
from grpo.envs.tool_calls import ToolCalls
from grpo.errors import InputError
from grpo.generator.protocol import Request
from grpo.media import ModelInput
from grpo.types import Chat

_THINKING_SWITCH = "enable_thinking"  # the template's argument


class Codec:
    """Translates between the calls of agents and the tokens of one model."""

    def __init__(self, encoder: Encoder, arguments: dict[str, Any], grammars: Grammars) -> None:
        self.encoder = encoder
        self._arguments = arguments
        self._decoder = Decoder(encoder.tokenizer, encoder.stop_ids)
        self._template = Template(encoder, arguments)
        self._template.check({}, {"role": "user"})
        self._grammars = grammars
        self._with_bos = one_bos(encoder.tokenizer)
        self._vocabulary_size = len(encoder.tokenizer)
        self._remembered_tool_calls = functools.lru_cache(maxsize=64)(self._new_tool_calls)

    def encode(self, call: Call, parent: Turn | None, messages: Chat) -> ModelInput:
        """Returns the tokens of the messages: of a whole conversation, or of those that follow the parent's answer."""
        tool_calls = self._tool_calls(call)  # a model that can't call tools ends the run
        if not self.encoder.can_read(messages):
            raise ApiError("This model takes no images. Leave them out, or train a vision-language model.", "not_text")
        self.encoder.check_media(messages)  # outside the `try`, since a processor that can't be loaded ends the run
        changes = self._changed_arguments(call)
        try:
            if not parent:
                return self._template.conversation(_with_names(messages, []), call.prefill, **changes)
            last_token = parent.completion.token_ids[-1]
            # The agent's own copy of the answer has the ids that its tools' answers refer to.
            earlier = call.messages[-len(messages) - 1 : -len(messages)]
            turn = earlier[0] if earlier else parent.messages[-1]
            if tool_calls and turn.get("tool_calls"):
                reading = tool_calls.parse(parent.completion.token_ids)
                turn, messages = _with_faults(reading.calls, turn, messages)
            named = _with_names(messages, [turn])
            return self._template.between_turns(last_token, turn, named, call.prefill, **changes)
        except InputError as error:
            cause = f"The model's chat template refuses these messages: {error.__cause__ or error}"
            raise ApiError(cause, "invalid_messages", "messages") from error

    def encode_prompt(self, prompt: RawPrompt, turns: list[Turn]) -> tuple[Turn | None, ModelInput]:
        """Returns the last turn whose prompt and answer a plain prompt begins with, if any, and the other tokens."""
        if isinstance(prompt, list) and not 0 <= min(prompt) <= max(prompt) < self._vocabulary_size:
            raise ApiError(f"The tokens of a `prompt` must be from 0 to {self._vocabulary_size - 1}.", param="prompt")
        for turn in reversed(turns):
            if turn.prompt and prompt[: len(turn.prompt)] == turn.prompt:
                unseen = self._after_the_answer(prompt[len(turn.prompt) :], turn)
                if unseen is not None:
                    return turn, ModelInput(unseen)
        return None, ModelInput(self._with_bos(self._tokens_of(prompt)) if isinstance(prompt, str) else prompt)

    def as_messages(self, prompt: RawPrompt) -> Chat:
        """Returns a plain prompt as the episode's record shows it."""
        return [api.message_of("user", prompt if isinstance(prompt, str) else self._template.decode(prompt))]

    def grammar(self, call: Call, form: Form, prompt_ids: list[int]) -> str | None:
        try:
            return self._grammars.of(form, prompt_ids, self._tool_calls(call))
        except BadForm as error:
            raise ApiError(f"{str(error).rstrip('. ')}.", "invalid_schema") from error

    def reader(self, call: Call, request: Request) -> Reader:
        """Returns what reads the call's answers. It is quick, once the call has been encoded."""
        return Reader(self._decoder, call, request, None if call.may_call == 0 else self._tool_calls(call))

    def _changed_arguments(self, call: Call) -> Json:
        changes: Json = {}
        if call.thinks is not None and _THINKING_SWITCH not in self._arguments:
            changes[_THINKING_SWITCH] = call.thinks
        return changes | call.template_args | ({"tools": call.tools} if call.tools else {})

    def _after_the_answer(self, rest: RawPrompt, turn: Turn) -> list[int] | None:
        """Returns the tokens that follow the turn's answer, if the rest of a prompt begins with all of that answer."""
        sampled = turn.completion.token_ids
        if isinstance(rest, list):
            return rest[len(sampled) :] if rest[: len(sampled)] == sampled else None
        whole = turn.whole().token_ids
        answer = self._decoder.after(whole[: -len(sampled)], sampled)
        if not rest.startswith(answer):
            return None
        added = rest.removeprefix(answer)
        unseen = self._tokens_of(added)
        # SentencePiece may put a space before a text, and then the tokens would say something else.
        return unseen if self._decoder.after(whole, unseen) == added else None

    def _tokens_of(self, text: str) -> list[int]:
        return list(self.encoder.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _tool_calls(self, call: Call) -> ToolCalls | None:
        return self._remembered_tool_calls(json.dumps(call.tools)) if call.tools else None

    def _new_tool_calls(self, tools: str) -> ToolCalls:
        schemas = json.loads(tools)
        return ToolCalls(schemas, self._template.with_arguments(tools=schemas), self.encoder.tokenizer, "agent")


def _with_faults(written: list[step.Call], turn: Json, messages: Chat) -> tuple[Json, Chat]:
    """Adds the calls that could not be read, each with an error for its answer. The agent has answered the others."""
    calls = list(turn["tool_calls"])
    answered = list(messages)
    for index, call in enumerate(written):
        if call.fault:
            made = with_an_id(call)
            calls.insert(index, made)
            answers = sum(message["role"] == "tool" for message in answered)
            error = api.message_of("tool", f"Error: {call.fault}", tool_call_id=made["id"])
            answered.insert(min(index, answers), error)
    return turn | {"tool_calls": calls}, answered


def _with_names(messages: Chat, earlier: Chat) -> Chat:
    """Gives each tool's answer the name of its tool, which OpenAI's API leaves out and some templates print."""
    calls = [call for message in (*earlier, *messages) for call in message.get("tool_calls", ())]
    names = {call["id"]: call["function"]["name"] for call in calls}
    named = []
    for message in messages:
        if message["role"] == "tool":
            message = message | {"name": names.get(message.get("tool_call_id"), message.get("name", ""))}
        named.append(message)
    return named
