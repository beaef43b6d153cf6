"""The tests' scripted server, with ample capacity: it answers with canned tokens, after a drawn latency."""

import asyncio
import contextlib
import json
import multiprocessing
import random

import transformers
from aiohttp import web

from tests.support.scripted_server import COMPLETE, ScriptedServer

transformers.logging.disable_progress_bar()


class CannedServer(ScriptedServer):
    def __init__(self, folder, median, sigma, tokens, seed):
        super().__init__(folder)
        self._chance, self._median, self._sigma = random.Random(seed), median, sigma
        self._replies = [json.dumps({"choices": [self._choice(tokens) for _ in range(8)]}) for _ in range(16)]

    def _choice(self, length):
        """With all the fields that vLLM sends, since the client pays for parsing them."""
        ids = self._chance.choices(range(4, self.description["vocabulary"]), k=length)
        logprobs, names = [-5 - self._chance.random() for _ in ids], [f"token_id:{token}" for token in ids]
        details = {"token_logprobs": logprobs, "tokens": names, "text_offset": list(range(length))}
        details["top_logprobs"] = [{name: logprob} for name, logprob in zip(names, logprobs, strict=True)]
        return {"token_ids": ids, "logprobs": details, "finish_reason": "length", "text": "word " * length}

    async def _handle(self, request):
        if request.path != COMPLETE:
            return await super()._handle(request)
        await asyncio.sleep(self._median * self._chance.lognormvariate(0, self._sigma))
        return web.json_response(text=self._chance.choice(self._replies))


def _serve(pipe, *arguments):
    with CannedServer(*arguments).running() as server:
        pipe.send(server.url)
        pipe.recv()


@contextlib.contextmanager
def canned_server(folder, median, sigma, tokens, seed=0):
    """Its URL. It runs in a process of its own, so that its work is not counted as the run's."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve, args=(theirs, folder, median, sigma, tokens, seed)
    )
    process.start()
    try:
        assert ours.poll(120)
        yield ours.recv()
    finally:
        process.kill()
        process.join()
