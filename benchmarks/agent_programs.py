"""The agents that `benchmarks.agents` and `benchmarks.crashing_agent` run. As a script, it is a command."""

import asyncio
import json
import os
import sys
import time

from openai import AsyncOpenAI, DefaultAsyncHttpxClient, OpenAI


async def timed(base_url, api_key, model, prompt):
    """Makes two calls, and times the second. Each answer is a number of microseconds that the generator gives."""
    events = {}

    async def note(event, _):
        events[event] = time.monotonic()

    async def trace(request):
        request.extensions["trace"] = note

    http_client = DefaultAsyncHttpxClient(event_hooks={"request": [trace]})
    client = AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client)
    messages = [{"role": "user", "content": prompt}]
    first = (await client.chat.completions.create(model=model, messages=messages)).choices[0].message
    stay_until = time.monotonic() + int(first.content) / 1e6
    messages += [first, {"role": "user", "content": "Go on."}]
    began = time.monotonic()
    second = (await client.chat.completions.create(model=model, messages=messages)).choices[0].message
    whole = time.monotonic() - began
    on_the_wire = events["http11.receive_response_body.complete"] - events["http11.send_request_body.complete"]
    sampling = int(second.content) / 1e6
    await asyncio.sleep(stay_until - time.monotonic())
    return {"wire": on_the_wire - sampling, "whole": whole - sampling, "pid": os.getpid()}


async def fussy(base_url, api_key, model, prompt):
    """Raises on half of a random model's answers: all but those that begin with an ASCII character."""
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)
    reply = await client.chat.completions.create(model=model, messages=[{"role": "user", "content": prompt}])
    reply.choices[0].message.content[0].encode("ascii")
    return 1


if __name__ == "__main__":
    question = [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]
    OpenAI().chat.completions.create(model=os.environ["OPENAI_MODEL"], messages=question)
    print(1)
