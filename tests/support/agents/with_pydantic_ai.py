from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider


def look(key: str) -> str:
    """Looks a key up."""
    return "found"


def run(base_url, api_key, model, prompt, answer):
    kind = OpenAIChatModel if answer % 2 else OpenAIResponsesModel
    agent = Agent(kind(model, provider=OpenAIProvider(base_url=base_url, api_key=api_key)), tools=[look])
    return float(agent.run_sync(prompt).output == "yes")
