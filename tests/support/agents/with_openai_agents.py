from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)


@function_tool
def look(key: str) -> str:
    """Looks a key up."""
    return "found"


async def run(base_url, api_key, model, prompt, answer):
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)
    agent = Agent(name="finder", model=OpenAIResponsesModel(model, client), tools=[look])
    if answer % 2:
        result = await Runner.run(agent, prompt)
    else:
        result = Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
    return float(result.final_output == "yes")
