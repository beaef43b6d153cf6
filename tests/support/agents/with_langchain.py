from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI


@tool
def look(key: str) -> str:
    """Looks a key up."""
    return "found"


def run(base_url, api_key, model, prompt, answer):
    llm = ChatOpenAI(base_url=base_url, api_key=api_key, model=model, temperature=0, streaming=bool(answer % 2))
    messages = [HumanMessage(prompt)]
    while (reply := llm.bind_tools([look]).invoke(messages)).tool_calls:
        messages += [reply, *(look.invoke(call) for call in reply.tool_calls)]
    return float(reply.content == "yes")
