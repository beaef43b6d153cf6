"""A stand-in for `vllm serve` that misbehaves on cue. It samples from the real model, so that it can be held
to the same contract as the real server. Run as a script, it takes vLLM's command line."""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import llguidance
import torch
from aiohttp import web
from safetensors.torch import load_file

from grpo.generator.vllm.plugin.grpo_wire import ADAPTER_FILE, Checksum, Group, Interrupted, Rendezvous, merging
from tests.support.plain_llama import PlainLlama

COMPLETE, LOAD, JOIN, RECEIVE = "/v1/completions", "grpo_load", "grpo_join", "grpo_receive"
ROUTES = dict.fromkeys(["/health", "/is_paused", "/weight_info", "/get_world_size", "/metrics"], "GET")
ROUTES |= dict.fromkeys([COMPLETE, "/collective_rpc", "/pause", "/resume", "/update_weight_version"], "POST")


@dataclass
class Fault:
    """Does `action` to the calls of a route or worker method (or "*"), from the one numbered `first`, `times` times."""

    call: str
    action: str
    first: int = 1
    times: int = 10**9


class ScriptedServer:
    def __init__(self, folder, faults=(), context=512, workers=1, token=None):
        """Of its `workers`, as with tensor parallelism, each takes part in a broadcast, and the last one loads."""
        self.faults, self.calls, self.requests, self.peers = list(faults), Counter(), [], deque(maxlen=10)
        self.description = {"dtype": "float32", "logprobs_mode": "processed_logprobs", "context": context}
        self.description |= {"gpu": None, "broadcast": True, "quantization": None, "kv_cache_dtype": "auto"}
        self.description |= {"max_logprobs": -1, "has_tokenizer": True, "grammar_backend": "guidance"}
        self.description |= {"leaves_reasoning_free": False, "llguidance": version("llguidance")}
        self.routes, self.engines, self.tokens, self.token_seconds = dict(ROUTES), 1, 0, 0
        self.port, self._folder, self._workers, self._token = 0, folder, workers, token
        self.host = "127.0.0.1"
        self.forget()

    def forget(self):
        """The state of a server that has just started."""
        self.model = PlainLlama(self._folder)
        self.description["vocabulary"] = self.model.config["vocab_size"]
        self.label, self.paused, self._groups = "default", False, {}

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def running(self):
        loop = asyncio.new_event_loop()
        app = web.Application(client_max_size=1 << 24)
        app.router.add_route("*", "/{route:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, keepalive_timeout=5)
        loop.set_default_executor(pool := ThreadPoolExecutor(self._workers))  # so calls queue, as in vLLM's engine
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        asyncio.run_coroutine_threadsafe(runner.setup(), loop).result(10)
        site = web.TCPSite(runner, self.host, self.port, backlog=4096)
        asyncio.run_coroutine_threadsafe(site.start(), loop).result(10)
        self.port = runner.addresses[0][1]
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(10)
            loop.call_soon_threadsafe(loop.stop)
            thread.join(10)
            loop.close()
            for group in self._groups.values():
                group.abandoned.set()
            pool.shutdown()
            for group in self._groups.values():
                group.close()

    async def _handle(self, request):
        if (
            self._token
            and request.path != "/health"
            and request.headers.get("Authorization") != f"Bearer {self._token}"
        ):
            return web.Response(status=401)
        if request.method != self.routes.get(request.path):
            return web.Response(status=405 if request.path in self.routes else 404)
        body = await request.json() if request.can_read_body else {}
        call = body.get("method", request.path)
        self.calls[call] += 1
        self.peers.append(request.get_extra_info("peername"))
        number = self.calls[call]
        action = next((f.action for f in self.faults if f.call in (call, "*") and 0 <= number - f.first < f.times), "")
        if action.isdigit():
            return web.json_response({"error": {"message": "scripted refusal"}}, status=int(action))
        match action:
            case "hang":
                await asyncio.sleep(3600)
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "disconnect":
                request.transport.abort()
                return web.Response()
            case "html":
                return web.Response(text="<html>Gateway</html>")
        if call == "/metrics":
            return web.Response(text=f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}.0\n')
        if call == COMPLETE and body.get("stream"):
            return await self._stream(request, body, action)
        reply = await self._reply(call, body, action)
        if call == COMPLETE and action:
            _spoil(reply["choices"], action)
        return web.json_response(reply)

    async def _stream(self, request, body, action):
        """The actions "break off", "error event" and "end early" come after three tokens."""
        self.requests.append(body | {"label": self.label})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        sent = 0
        async for index, piece in self._pieces(body):
            await response.write(f"data: {json.dumps({'choices': [piece | {'index': index}]})}\n\n".encode())
            sent += 1
            if action and sent == 3:
                break
        if action == "break off":
            request.transport.close()
            return response
        if action == "error event":
            await response.write(b'data: {"error": {"message": "scripted failure", "code": 500}}\n\n')
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _reply(self, call, body, action):
        match call:
            case "/v1/completions":
                self.requests.append(body | {"label": self.label})
                return {"choices": await self.sample(body)}
            case "/pause" | "/resume":
                self.paused = call == "/pause"
            case "/weight_info":
                return {"weight_version": self.label}
            case "/get_world_size":
                return {"world_size": self._workers * self.engines}
            case "/update_weight_version":
                self.label = body["new_version"]
            case "grpo_describe":
                return {"results": [self.description] * self._workers}
            case "grpo_load":
                files = sorted(Path(body["kwargs"]["folder"]).glob("*.safetensors"))
                files[:0] = Path(body["kwargs"]["folder"]).glob(ADAPTER_FILE)
                tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
                return {"results": [self._load(tensors.items(), action, worker) for worker in range(self._workers)]}
            case "grpo_join" | "grpo_receive":
                work = partial(self._in_group, action, **body["kwargs"])
                return {"results": await asyncio.gather(*(asyncio.to_thread(work, n) for n in range(self._workers)))}
        return {}

    def _in_group(self, action, worker, rendezvous=None):
        try:
            if action == "unreachable":
                raise Interrupted("scripted: no route to the learner")
            if rendezvous:
                if worker in self._groups:
                    self._groups[worker].close()
                self._groups[worker] = Group(
                    Rendezvous(**rendezvous | {"rank": rendezvous["rank"] + worker}), torch.device("cpu")
                )
                self._groups[worker].join()
                return {}
            if worker not in self._groups:
                raise Interrupted("it is in no group")
            return self._load(self._groups[worker].receive(), action, worker)
        except Interrupted as error:
            return {"interrupted": str(error)}

    def _load(self, tensors, action, worker):
        checksum, last, weights = Checksum(), worker == self._workers - 1, self.model.weights

        def received():
            for index, (name, tensor) in enumerate(tensors):
                if last and index == 3:
                    _midway(action)
                    if action == "corrupt":
                        tensor = tensor + 1
                yield name, tensor

        for name, tensor in merging(checksum.passing(received()), "cpu"):
            if last and action != "pretend":
                weights[name].copy_(tensor)
        return {"checksum": str(checksum), "moved": ["experts"] * (action == "scramble")}

    async def sample(self, body):
        choices = [{"token_ids": [], "logprobs": {"token_logprobs": [], "top_logprobs": []}} for _ in range(body["n"])]
        async for index, piece in self._pieces(body):
            choices[index]["token_ids"] += piece["token_ids"]
            choices[index]["finish_reason"] = piece["finish_reason"]
            for name, values in piece["logprobs"].items():
                choices[index]["logprobs"][name] += values
        return choices

    async def _pieces(self, body):
        """Each sample's index with its next token, as in a stream."""
        chances = [torch.Generator().manual_seed(body["seed"] + index) for index in range(body["n"])]
        grammar = body.get("structured_outputs", {}).get("grammar")
        matchers = {index: llguidance.LLMatcher(self._tokens, grammar) for index in range(body["n"]) if grammar}
        going = list(range(body["n"]))
        tokens, cache = torch.tensor([body["prompt"]] * body["n"]), {}
        for length in range(1, body["max_tokens"] + 1):
            await asyncio.sleep(self.token_seconds)
            self.tokens += body["n"]
            while self.paused:
                await asyncio.sleep(0.002)
            logits = self.model.next_logits(tokens, cache) / body["temperature"]
            for index in matchers.keys() & going:
                logits[index, torch.tensor(list(matchers[index].compute_logit_bias())) == 0] = -torch.inf
            logprobs = _top(logits, body["top_k"], body["top_p"]).log_softmax(-1)
            tokens = torch.stack(
                [torch.multinomial(p.exp(), 1, generator=c) for p, c in zip(logprobs, chances, strict=True)]
            )
            for index in list(going):
                token, row = tokens[index].item(), logprobs[index].clamp(min=-9999)
                top = {f"token_id:{one}": row[one].item() for one in [token, *row.topk(body["logprobs"])[1].tolist()]}
                reason = (
                    "stop" if token in body["stop_token_ids"] else "length" if length == body["max_tokens"] else None
                )
                if reason:
                    going.remove(index)
                elif grammar:
                    matchers[index].consume_token(token)
                found = {"token_logprobs": [row[token].item()], "top_logprobs": [top]}
                yield index, {"token_ids": [token], "logprobs": found, "finish_reason": reason}
            if not going:
                return

    @cached_property
    def _tokens(self):
        """As in vLLM, a grammar that names no stop token ends with the tokenizer's own."""
        tokenizer = Path(self._folder, "tokenizer.json").read_text()
        return llguidance.LLTokenizer(tokenizer, n_vocab=self.description["vocabulary"])


def _top(logits, top_k, top_p):
    """As in vLLM, top-k keeps every token that ties with the kth."""
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(min(top_k, logits.shape[1]))[0][:, -1:], -torch.inf)
    if top_p < 1:
        rising, order = logits.sort()
        is_left_out = rising.softmax(1).cumsum(1) <= 1 - top_p
        is_left_out[:, -1] = False
        logits = logits.scatter(1, order, rising.masked_fill(is_left_out, -torch.inf))
    return logits


def _midway(action):
    """With a part of the new weights loaded. "hold midway" says so, and waits for the test to let go."""
    if action == "die midway":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "hold midway":
        Path("held").touch()
        while not Path("released").exists():
            time.sleep(0.02)


def _spoil(choices, action):
    tokens, logprobs = choices[0]["token_ids"], choices[0]["logprobs"]["token_logprobs"]
    match action:
        case "null logprob":
            logprobs[0] = None
        case "no ids":
            del choices[0]["token_ids"]
        case "too few":
            choices.pop()
        case "abort":
            choices[0]["finish_reason"] = "abort"
        case "huge id":
            tokens[0] = 2**70
        case "vanishing logprobs":
            for choice in choices:
                choice["logprobs"]["token_logprobs"][0] = -1e30


def command(*faults, only_once=None):
    """For generator.command. With `only_once`, a file, only the first server to start has the faults."""
    flags = ["--faults", json.dumps([vars(fault) for fault in faults])]
    return [sys.executable, __file__, *flags, *(["--only-once", str(only_once)] if only_once else [])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--faults", type=json.loads)
    parser.add_argument("--only-once", type=Path)
    parser.add_argument("model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    options, _ = parser.parse_known_args()
    if options.only_once:
        try:
            options.only_once.touch(exist_ok=False)
        except FileExistsError:
            options.faults = []
    if os.fork() == 0:  # like vLLM's engine, it outlives a killed server
        os.setsid()
        os.execvp("sleep", ["sleep", "600"])
    token = Path(os.environ["GRPO_TOKEN_FILE"]).read_text().strip()
    server = ScriptedServer(options.model, [Fault(**fault) for fault in options.faults], token=token)
    server.host = options.host
    server.port = options.port
    with server.running():
        threading.Event().wait(600)
