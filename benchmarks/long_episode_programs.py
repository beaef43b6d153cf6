"""The agents and the environment that `benchmarks.long_episodes` plays."""

import json
import random
import urllib.request

from openai import OpenAI

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "it", "ran", "far", "from", "home"]  # a token each


def words(count):
    return " ".join(random.choices(WORDS, k=count))


def converse(ask, prompt, calls, observation):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(calls):
        messages.append({"role": "assistant", "content": ask(messages)})
        messages.append({"role": "user", "content": words(observation)})
    return 1


def with_openai(base_url, api_key, model, prompt, calls, observation):
    client = OpenAI(base_url=base_url, api_key=api_key)

    def ask(messages):
        return client.chat.completions.create(model=model, messages=messages).choices[0].message.content

    return converse(ask, prompt, calls, observation)


def with_urllib(base_url, api_key, prompt, calls, observation):
    def ask(messages):
        body = json.dumps({"messages": messages}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"x-api-key": api_key})
        with urllib.request.urlopen(request) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    return converse(ask, prompt, calls, observation)


class Game:
    def reset(self, calls, observation):
        self.calls_left = calls
        self.observation = observation

    def step(self, text):
        self.calls_left -= 1
        return words(self.observation), 0.0, not self.calls_left
