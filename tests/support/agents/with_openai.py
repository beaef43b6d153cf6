"""An agent with the plain client. As a script, it is a command."""

import json
import os
import sys

from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks a key up.", "parameters": PARAMETERS}}]


def solve(client, model, prompt):
    messages = [{"role": "user", "content": prompt}]
    while True:
        message = client.chat.completions.create(model=model, messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return float(message.content == "yes")
        messages.append(message)
        messages += [{"role": "tool", "tool_call_id": call.id, "content": "found"} for call in message.tool_calls]


def run(base_url, api_key, model, prompt):
    return solve(OpenAI(base_url=base_url, api_key=api_key), model, prompt)


if __name__ == "__main__":
    print("Thinking about it.")
    print(json.dumps({"agent": solve(OpenAI(), os.environ["OPENAI_MODEL"], json.load(sys.stdin)["prompt"])}))
