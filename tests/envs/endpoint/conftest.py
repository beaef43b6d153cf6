"""The agents' endpoint, with the official clients and a real tokenizer. The model's turns are scripted."""

import asyncio
import contextlib
import json

import aiohttp
import anthropic
import openai
import pytest

from grpo.config import AgentConfig
from grpo.data.rendering import Encoder
from grpo.envs.agents.codec import Codec
from grpo.envs.agents.endpoint import Endpoint
from grpo.envs.agents.session import AgentSession, OfAllSessions
from grpo.envs.forms import Grammars
from grpo.generator.protocol import Request
from grpo.supervisor import Thread
from grpo.types import Completion, Episode
from tests.support import tiny
from tests.support.world import HERMES, QUESTION, STOPS

CALL = '<tool_call>{"name":"look","arguments":{"key":"k"}}</tool_call>'
MORE = [{"role": "user", "content": "More"}]


class Scripted:
    """An episode's clients, and the generator behind them."""

    def __init__(self, texts, tokenizer, url):
        self.texts = list(texts)
        self.tokenizer = tokenizer
        self.url = url
        self.requests = []
        self.may_answer = None
        self.streamed = 0  # tokens of each completion that are sampled before it waits for `may_answer`

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    async def generate(self, request):
        self.requests.append(request)
        texts = [self.texts.pop(0) for _ in range(request.samples)]
        rows = [self.encode(f"{text}<|end|>")[: request.max_new_tokens] for text in texts]
        if request.on_tokens:
            for choice, row in enumerate(rows):
                request.on_tokens(choice, row[: self.streamed])
        if self.may_answer:
            await self.may_answer.wait()
        return [Completion([], r, [-1.0] * len(r), "stop" if r[-1] in STOPS else "length", 0) for r in rows]

    def pause_after(self, text):
        self.streamed = len(self.encode(text))
        self.may_answer = asyncio.Event()

    async def chat(self, messages=QUESTION, **options):
        return (await self.client.chat.completions.create(model="any", messages=messages, **options)).choices[0]

    async def message(self, messages=QUESTION, **options):
        return await self.anthropic.messages.create(model="any", messages=messages, **{"max_tokens": 200} | options)

    async def events(self, route, **body):
        """Yields the JSON of each event of a stream."""
        headers = {"x-api-key": self.session.key}
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as http:
            response = await http.post(f"{self.url}/{route}", json=body | {"stream": True})
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def samples(self):
        """The text of each, with the tokens that have a loss in brackets."""
        marked = []
        for sample in Episode(self.session.history.completions()).training_samples():
            texts = map(self.tokenizer.decode, sample.token_ids)
            marked.append("".join(f"[{t}]" if own else t for t, own in zip(texts, sample.loss_mask, strict=True)))
        return [text.replace("][", "").replace("<|end|>", "$").replace("<|assistant|>", "> ") for text in marked]


@pytest.fixture
async def episode(supervisor):
    async with contextlib.AsyncExitStack() as stack:
        thread = await stack.enter_async_context(Thread("tokenizer"))
        endpoint = Endpoint(supervisor)
        url = await stack.enter_async_context(endpoint.serving("127.0.0.1"))
        # The clients check each response against their own types.
        options = {"base_url": url, "max_retries": 0, "_strict_response_validation": True}

        def start(*texts, template=HERMES, encoder=None, arguments=None, **settings):
            encoder = encoder or Encoder(tiny.tokenizer(template), STOPS)
            made = Scripted(texts, encoder.tokenizer, url)
            config = AgentConfig(use="a.py:run", **settings)
            shared = OfAllSessions(
                config, Codec(encoder, arguments or {}, Grammars(encoder)), thread, config.context(512)
            )
            made.session = AgentSession(shared, made, Request([], 4, 200, 0.7, STOPS, 0), 0)
            made.opened = stack.enter_context(contextlib.ExitStack())
            made.opened.enter_context(endpoint.open_to(made.session))
            made.client = openai.AsyncOpenAI(**options | {"api_key": made.session.key})
            made.anthropic = anthropic.AsyncAnthropic(**options | {"api_key": made.session.key})
            stack.push_async_callback(made.client.close)
            stack.push_async_callback(made.anthropic.close)
            return made

        start.url = url
        yield start
    assert not supervisor.failure
