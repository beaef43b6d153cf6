"""Turns an agent's messages into the model's tokens, and sampled tokens into the message that the agent gets.

Its methods block, so all but short texts go to the tokenizer's thread.
"""

import functools
import json
import secrets
from typing import Any

from grpo.data.rendering import Encoder
from grpo.envs import step
from grpo.envs.agents import api
from grpo.envs.agents.api import ApiError, Call, Json
from grpo.envs.agents.history import Turn
from grpo.envs.decoding import Decoder
from grpo.envs.template import Template
from grpo.envs.tool_calls import ToolCalls
from grpo.errors import InputError
from grpo.media import ModelInput
from grpo.rewards.thinking import split_thinking
from grpo.types import Chat, Completion


class Codec:
    """Translates between the messages of OpenAI's API and the tokens of one model."""

    def __init__(self, encoder: Encoder, arguments: dict[str, Any]) -> None:
        self.encoder = encoder
        self._decode = Decoder(encoder.tokenizer, encoder.stop_ids)
        self._template = Template(encoder, arguments)
        self._template.check({}, {"role": "user"})
        self._tool_calls = functools.lru_cache(maxsize=64)(self._new_tool_calls)

    def encode(self, call: Call, parent: Turn | None, messages: Chat) -> ModelInput:
        """Returns the tokens of the messages: of a whole conversation, or of those that follow the parent's answer."""
        if call.tools:
            self._tool_calls(json.dumps(call.tools))  # a model that can't call tools ends the run
        if not self.encoder.can_read(messages):
            raise ApiError("This model takes no images. Leave them out, or train a vision-language model.", "not_text")
        self.encoder.check_media(messages)  # outside the `try`, since a processor that can't be loaded ends the run
        changes = call.template_args | ({"tools": call.tools} if call.tools else {})
        try:
            if not parent:
                return self._template.conversation(_with_names(messages, []), **changes)
            last_token = parent.completion.token_ids[-1]
            # The agent's own copy of the answer has the ids that its tools' answers refer to.
            earlier = call.messages[-len(messages) - 1 : -len(messages)]
            turn = earlier[0] if earlier else parent.messages[-1]
            if call.tools and turn.get("tool_calls"):
                reading = self._tool_calls(json.dumps(call.tools)).parse(parent.completion.token_ids)
                turn, messages = _with_faults(reading.calls, turn, messages)
            return self._template.between_turns(last_token, turn, _with_names(messages, [turn]), **changes)
        except InputError as error:
            cause = f"The model's chat template refuses these messages: {error.__cause__ or error}"
            raise ApiError(cause, "invalid_messages", "messages") from error

    def decode(self, call: Call, completion: Completion) -> tuple[Completion, str, Json, bool]:
        """Returns the tokens to train on, their text, the message, and whether that has all of the text."""
        text = self._decode(completion)
        is_whole = not any(stop in text for stop in call.stop)
        if not is_whole:
            completion = self._decode.up_to_a_stop(completion, call.stop)
            text = _before_a_stop(self._decode(completion), call.stop)
        reasoning, content = split_thinking(text)
        tool_calls = []
        if call.tools and call.may_call != 0 and is_whole and completion.finish_reason == "stop":
            reading = self._tool_calls(json.dumps(call.tools)).parse(completion.token_ids)
            readable = [made for made in reading.calls if not made.fault]
            tool_calls = [_with_an_id(made) for made in readable[: call.may_call]]
            is_whole = len(tool_calls) == len(readable)
            if readable:  # as with vLLM, a call that can't be read stays in the text
                said = reading.text.strip() if content else ""  # gpt-oss calls from inside its thinking
                content = "\n".join([said, *reading.unread]).strip()
        message = api.message_of("assistant", content, reasoning_content=reasoning, tool_calls=tool_calls)
        return completion, text, message, is_whole

    def _new_tool_calls(self, tools: str) -> ToolCalls:
        schemas = json.loads(tools)
        return ToolCalls(schemas, self._template.with_arguments(tools=schemas), self.encoder.tokenizer, "agent")


def _before_a_stop(text: str, stops: list[str]) -> str:
    starts = [text.index(stop) for stop in stops if stop in text]
    return text[: min(starts, default=len(text))]


def _with_an_id(call: step.Call) -> Json:
    call_id = secrets.token_hex(5)[:9]  # Mistral's template wants ids of 9 characters
    return api.tool_call(call_id, call.name, json.dumps(call.arguments))


def _with_faults(written: list[step.Call], turn: Json, messages: Chat) -> tuple[Json, Chat]:
    """Adds the calls that could not be read, each with an error for its answer. The agent has answered the others."""
    calls = list(turn["tool_calls"])
    answered = list(messages)
    for index, call in enumerate(written):
        if call.fault:
            made = _with_an_id(call)
            calls.insert(index, made)
            answers = sum(message["role"] == "tool" for message in answered)
            error = api.message_of("tool", f"Error: {call.fault}", tool_call_id=made["id"])
            answered.insert(min(index, answers), error)
    return turn | {"tool_calls": calls}, answered


def _with_names(messages: Chat, earlier: Chat) -> Chat:
    """Gives each tool's answer the name of its tool, which OpenAI's API leaves out and some templates print."""
    calls = [call for message in (*earlier, *messages) for call in message.get("tool_calls", ())]
    names = {call["id"]: call["function"]["name"] for call in calls}
    return [
        message | {"name": names.get(message.get("tool_call_id"), "")} if message["role"] == "tool" else message
        for message in messages
    ]
