"""Asks a vLLM server for a teacher's log-probabilities of the tokens that the policy has sampled."""

import asyncio
import itertools
import os
from typing import Any, Self

import aiohttp
import msgspec
import tenacity

from grpo.config import TeacherConfig
from grpo.errors import InputError, RunError, shorten
from grpo.images import has_images
from grpo.supervisor import Supervisor, Wait
from grpo.types import Episode, Tokenizer, TrainingSample

_TRIES = 8  # over about half a minute
_PROBES = 200  # tokens, spread over the vocabulary, that the server must decode as the policy does
_OPEN = Wait("the teacher has had {count} requests open for {seconds} s", "Look at the log of teacher.url's server.")


class _Busy(Exception):
    """Says that a request has failed in a way that another try may mend."""


class ServedTeacher:
    """Adds the array `teacher_logprobs` to episodes. It is connected while it is entered."""

    def __init__(self, config: TeacherConfig, supervisor: Supervisor) -> None:
        self._url = (config.url or "").rstrip("/").removesuffix("/v1")
        self._supervisor = supervisor
        key = os.environ.get(config.api_key_env or "", "").strip()
        if config.api_key_env and not key:
            raise InputError("teacher.api_key_env: names no variable that is set. Export the key, and give its name.")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            connector=aiohttp.TCPConnector(keepalive_timeout=2),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def check(self, tokenizer: Tokenizer, context: int) -> None:
        """Refuses a server with another vocabulary, or with too short a context for an episode."""
        stride = len(tokenizer) // _PROBES + 1
        probes = [*range(0, len(tokenizer), stride), *tokenizer.all_special_ids]
        try:
            models = await self._send("GET", "/v1/models")
            model = models["data"][0]
            decoded = await self._send("POST", "/detokenize", {"tokens": probes})
            text = decoded["prompt"]
            name = model["id"]
        except (_Busy, RunError, LookupError, TypeError) as error:
            cure = "Start it with `vllm serve MODEL`, which must load the tokenizer"
            raise InputError(f"teacher.url: {self._url} does not answer as vLLM does: {error}. {cure}.") from error
        if text != tokenizer.decode(probes):
            raise InputError(
                f"teacher.url: {name} has another vocabulary than the policy. Serve a model of its family."
            )
        most = model.get("max_model_len")
        if most and most <= context:
            raise InputError(
                f"teacher.url: {name} takes {most:,} tokens, and an episode may have {context:,}. Start it with a "
                "larger --max-model-len, or set data.max_prompt_tokens and rollout.max_new_tokens to less."
            )

    async def grade(self, episodes: list[Episode]) -> None:
        async def grade_one(episode: Episode) -> None:
            by_row = [await self._logprobs(sample) for sample in episode.training_samples()]
            episode.add_array("teacher_logprobs", itertools.chain(*by_row))

        with self._supervisor.watch.waiting(_OPEN):
            await asyncio.gather(*(self._supervisor.spawn("teacher", grade_one(episode)) for episode in episodes))

    async def _logprobs(self, sample: TrainingSample) -> list[float]:
        if has_images(sample.token_ids):
            raise RunError("An episode has an image, which a served teacher is not shown. Set teacher.name instead.")
        body = {"prompt": sample.token_ids, "max_tokens": 1, "prompt_logprobs": 0}
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Busy),
            wait=tenacity.wait_exponential(0.25),
            stop=tenacity.stop_after_attempt(_TRIES),
            reraise=True,
        )
        try:
            reply: Any = await retrying(self._send, "POST", "/v1/completions", body)
            places = zip(sample.token_ids, reply["choices"][0]["prompt_logprobs"], strict=True)
            return [float(at[str(token)]["logprob"]) for token, at in itertools.compress(places, sample.loss_mask)]
        except (_Busy, LookupError, TypeError, ValueError) as error:
            cause = str(error) if isinstance(error, _Busy) else f"{type(error).__name__}: {error}"
            raise RunError(
                f"The teacher at {self._url} gave no log-probabilities: {cause}. Look at its log."
            ) from error

    async def _send(self, method: str, route: str, body: Any = None) -> Any:
        try:
            async with self._session.request(method, self._url + route, json=body, allow_redirects=False) as reply:
                status = reply.status
                data = await reply.read()
            if status == 200:
                return msgspec.json.decode(data)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise _Busy(f"{route}: {type(error).__name__}: {error}") from error
        kind = _Busy if status == 429 or status >= 500 else RunError
        raise kind(f"The teacher's {route} answered {status}: {shorten(data.decode(errors='replace'), 300)}")
