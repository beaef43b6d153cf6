"""An agent: it has the model add three numbers in two steps. It is plain code for the `openai` client."""

import random
import re

from openai import OpenAI


def run(base_url, api_key, model, seed):
    """Gets the episode's address and key, and returns its reward. A group's episodes share the seed."""
    client, messages = OpenAI(base_url=base_url, api_key=api_key), []

    def ask(question):
        messages.append({"role": "user", "content": question})
        choice = client.chat.completions.create(model=model, messages=messages).choices[0]
        messages.append(choice.message)
        numbers = re.findall(r"\d+", choice.message.content)
        return numbers[-1] if numbers and choice.finish_reason == "stop" else None

    a, b, c = random.Random(seed).choices(range(7), k=3)
    first = ask(f"What is {a} + {b}?")
    second = ask(f"What is {first or 0} + {c}?")
    return ((first == str(a + b)) + (second == str(a + b + c))) / 2
