"""An agent that makes its own question, under a long system message, and fails on some of the model's answers."""

import json
import urllib.request

RULES = "\n".join(f"Rule {number}." for number in range(20))


def run(base_url, api_key, seed):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": f"What is {seed % 10} and 1?"}]
    body = json.dumps({"messages": messages}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    with urllib.request.urlopen(request, timeout=60) as response:
        reply = json.load(response)["choices"][0]["message"]["content"]
    checksum = sum(reply.encode())
    if checksum % 5 == 1:
        raise ValueError("the reply has no number")
    return checksum % 7 / 7
