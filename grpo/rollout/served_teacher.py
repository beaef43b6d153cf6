"""Asks a vLLM server for a teacher's log-probabilities of the tokens that the policy has sampled."""

import asyncio
import itertools
import logging
import os
import sys
from typing import Any, Self

import msgspec

from grpo.config import SupervisorConfig, TeacherConfig
from grpo.errors import InputError, RunError
from grpo.http_client import HttpClient, HttpError, Unavailable, retrying
from grpo.model.token_sets import ALLOWED
from grpo.model.vocabulary import impossible_beyond, within
from grpo.supervisor import Supervisor, Wait
from grpo.types import Episode, Tokenizer, TrainingSample

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30
_ROUNDING = 0.01  # by which a log-probability may exceed 0
_AT_ONCE = 100  # requests
_LONGEST_REPLY = 1 << 28
_PROBES = 200  # tokens, spread over the vocabulary, that the server must decode as the policy does
_OPEN = Wait("the teacher has had {count} requests open for {seconds} s", "Look at the log of teacher.url's server.")


class ServedTeacher:
    """Adds the array `teacher_logprobs` to episodes. It is connected while it is entered."""

    def __init__(self, config: TeacherConfig, limits: SupervisorConfig, supervisor: Supervisor) -> None:
        self._url = (config.url or "").rstrip("/").removesuffix("/v1")
        self._supervisor = supervisor
        self._vocabulary = sys.maxsize  # the ids that it can read; `check` finds out if the policy has more
        self._reply_seconds = limits.stall_timeout / 4  # so a lost request is sent again before the run counts as stuck
        key = os.environ.get(config.api_key_env or "", "").strip()
        if config.api_key_env and not key:
            raise InputError("teacher.api_key_env: names no variable that is set. Export the key, and give its name.")
        self._http = HttpClient(most_bytes=_LONGEST_REPLY, key=key, at_once=_AT_ONCE, direct=True)

    async def __aenter__(self) -> Self:
        await self._http.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def check(self, tokenizer: Tokenizer, rows: int, context: int) -> None:
        """Refuses a server with other tokens, or too short a context. The policy's embeddings have `rows` rows."""
        stride = len(tokenizer) // _PROBES + 1
        probes = [*range(0, len(tokenizer), stride), *tokenizer.all_special_ids]
        try:
            models = await self._send("GET", "/v1/models")
            model = models["data"][0]
            decoded = await self._send("POST", "/detokenize", {"tokens": probes})
            text = decoded["prompt"]
            name = model["id"]
        except (HttpError, LookupError, TypeError) as error:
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
        if rows > len(tokenizer) and not await self._can_read(rows - 1):
            self._vocabulary = len(tokenizer)

    async def _can_read(self, token: int) -> bool:
        """Asks with a prompt, as a server does not say how far its embeddings are padded."""
        try:
            await self._send("POST", "/v1/completions", _request([0, token]))
        except HttpError as error:
            log.debug("The teacher is not shown the policy's padding ids: %s", error)
            return False
        return True

    async def grade(self, episodes: list[Episode]) -> None:
        async def grade_one(episode: Episode) -> None:
            by_row = [await self._logprobs(sample) for sample in episode.training_samples()]
            episode.add_array("teacher_logprobs", itertools.chain(*by_row))

        with self._supervisor.watch.waiting(_OPEN):
            await asyncio.gather(*(self._supervisor.spawn("teacher", grade_one(episode)) for episode in episodes))

    async def _logprobs(self, sample: TrainingSample) -> list[float]:
        if sample.media:
            raise RunError("An episode has an image, which a served teacher is not shown. Set teacher.name instead.")
        if ALLOWED in sample.arrays:
            raise RunError(
                "An episode has a constrained reply, such as a forced tool call, and a served teacher can't score it "
                "among the allowed tokens. Set teacher.name instead."
            )
        token_ids = within(sample, self._vocabulary).token_ids
        try:
            reply: Any = await retrying(_RETRY_SECONDS)(self._send, "POST", "/v1/completions", _request(token_ids))
            places = zip(token_ids, reply["choices"][0]["prompt_logprobs"], strict=True)
            scores = [float(at[str(token)]["logprob"]) for token, at in itertools.compress(places, sample.loss_mask)]
        except (HttpError, LookupError, TypeError, ValueError) as error:
            cause = str(error) if isinstance(error, HttpError) else f"{type(error).__name__}: {error}"
            raise RunError(
                f"The teacher at {self._url} gave no log-probabilities: {cause}. Look at its log."
            ) from error
        if max(scores) > _ROUNDING:
            raise RunError(
                f"The teacher at {self._url} gives logits, and not log-probabilities. Start it without --logprobs-mode."
            )
        return impossible_beyond(sample, self._vocabulary, scores)

    async def _send(self, method: str, route: str, body: Any = None) -> Any:
        reply = await self._http.call(method, self._url + route, name=route, seconds=self._reply_seconds, json=body)
        try:
            return msgspec.json.decode(reply)
        except msgspec.DecodeError as error:
            raise Unavailable(f"{route} sent no JSON: {error}") from error


def _request(token_ids: list[int]) -> dict[str, Any]:
    return {"prompt": token_ids, "max_tokens": 1, "prompt_logprobs": 0}
