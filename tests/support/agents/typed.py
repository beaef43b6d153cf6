"""Agents that insist on a tool or a typed output. Each raises unless the answer passes its library's validation."""

import contextlib
from typing import Literal

import agents
import anthropic
import langchain_openai
import openai
import pydantic
import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

agents.set_tracing_disabled(True)


class Look(pydantic.BaseModel):
    """Looks a key up."""

    key: Literal["a", "b"]


class Verdict(pydantic.BaseModel):
    """Says how it is."""

    good: bool
    stars: int = pydantic.Field(ge=1, le=5)


def look(key: Literal["a", "b"]) -> str:
    """Looks a key up."""
    return "found"


def with_openai(base_url, api_key, model, prompt):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    options = {"model": model, "messages": messages, "tools": [openai.pydantic_function_tool(Look)]}
    forced = {"type": "function", "function": {"name": "Look"}}
    message = client.chat.completions.create(tool_choice=forced, **options).choices[0].message
    [call] = message.tool_calls
    result = look(Look.model_validate_json(call.function.arguments).key)
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = client.chat.completions.parse(response_format=Verdict, tool_choice="none", **options)
    return answer.choices[0].message.parsed.stars


async def with_openai_agents(base_url, api_key, model, prompt):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    stars = 0
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        tools = [agents.function_tool(look)]
        agent = agents.Agent(name="judge", model=kind(model, client), tools=tools, output_type=Verdict)
        stars += (await agents.Runner.run(agent, prompt)).final_output.stars
    return stars


async def with_pydantic_ai(base_url, api_key, model, prompt):
    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    stars = 0
    for kind in (OpenAIChatModel, OpenAIResponsesModel):
        for output_type in (Verdict, pydantic_ai.NativeOutput(Verdict)):
            agent = pydantic_ai.Agent(kind(model, provider=provider), output_type=output_type, retries=0)
            stars += (await agent.run(prompt)).output.stars
    return stars


def with_langchain(base_url, api_key, model, prompt):
    llm = langchain_openai.ChatOpenAI(base_url=base_url, api_key=api_key, model=model)
    methods = ("json_schema", "function_calling")
    verdicts = [llm.with_structured_output(Verdict, method=method).invoke(prompt) for method in methods]
    with contextlib.suppress(openai.LengthFinishReasonError):  # JSON mode has no schema that would end a text
        assert isinstance(llm.with_structured_output(method="json_mode").invoke(prompt, max_tokens=12), dict)
    return sum(verdict.stars for verdict in verdicts)


def with_anthropic(base_url, api_key, model, prompt):
    client = anthropic.Anthropic(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    tools = [{"name": "look", "input_schema": Look.model_json_schema()}]
    options = {"model": model, "messages": messages, "tools": tools}
    forced = {"type": "any", "disable_parallel_tool_use": True}
    with client.messages.stream(max_tokens=100, tool_choice=forced, **options) as stream:
        [call] = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": look(Look(**call.input).key)}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    with client.messages.stream(max_tokens=12, **options) as stream:
        return len("".join(stream.text_stream).encode())
