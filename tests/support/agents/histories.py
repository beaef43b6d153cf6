"""Agents that treat their history in each way. They use the standard library, which loads at once."""

import json
import urllib.request


def asker(base_url, api_key):
    def ask(messages):
        body = json.dumps({"messages": messages}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        with urllib.request.urlopen(request, timeout=60) as response:
            return [*messages, json.load(response)["choices"][0]["message"]]

    return ask


def user(text):
    return [{"role": "user", "content": text}]


def linear(ask, prompt):
    ask(ask(ask(user(prompt)) + user("Go on.")) + user("End."))


def rewritten(ask, prompt):
    messages = user(prompt)
    for _ in range(3):
        *earlier, answer = ask(messages)
        messages = [*earlier, {"role": "assistant", "content": f"I said {answer['content']!a}."}, *user("Go on.")]


def branching(ask, prompt):
    trunk = ask(user(prompt))
    left = ask(trunk + user("Left."))
    ask(trunk + user("Right."))
    ask([{"role": "system", "content": "You help."}, *user("Help.")])
    ask(left + user("End."))


def run(base_url, api_key, prompt, answer):
    [linear, rewritten, branching][answer % 3](asker(base_url, api_key), prompt)
