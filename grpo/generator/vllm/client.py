"""vLLM's HTTP protocol, for one server. No reply is trusted until it has been checked."""

import json
import math
from typing import Any

import aiohttp

from grpo.episode import Episode
from grpo.errors import RunError, shorten
from grpo.generator.protocol import Request

_QUICK = aiohttp.ClientTimeout(total=5)
_SET_UP = "docs/vllm.md has the command that starts a server to attach to."


class Unavailable(Exception):
    """A dropped connection, a 429 or a 5xx: trying again may help."""


def new_session() -> aiohttp.ClientSession:
    # vLLM closes a connection that has been idle for 5 s, and one that is reused just then is lost.
    # Admission bounds the number of connections, and the stall watch the time of a request.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None, sock_connect=10))


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.url = url
        self._session = session

    async def check_health(self) -> None:
        await self._call("GET", "/health", timeout=_QUICK)

    async def label(self) -> str:
        return str(self._field(await self._call("GET", "/weight_info"), "weight_version"))

    async def describe(self) -> dict[str, Any]:
        try:
            return (await self._in_workers("grpo_describe"))[0]
        except Unavailable as error:
            if "grpo_describe" in str(error):
                raise RunError(f"The server at {self.url} lacks grpo's worker extension. {_SET_UP}") from error
            raise

    async def pause(self) -> None:
        await self._call("POST", "/pause?mode=keep&clear_cache=false")

    async def resume(self) -> None:
        await self._call("POST", "/resume")

    async def load(self, folder: str, checksum: str, label: str) -> None:
        """Loads weights into a paused server, and labels them once every worker has proved it."""
        for report in await self._in_workers("grpo_load", folder=folder):
            if report.get("checksum") != checksum:
                cause = report.get("error") or f"it has the checksum {report.get('checksum')}, not {checksum}"
                raise RunError(
                    f"The weights did not reach the server at {self.url}: {cause}. "
                    "Check that it serves the architecture of model.name, and reads the same files."
                )
        await self._call("POST", "/update_weight_version", json={"new_version": label})
        if (found := await self.label()) != label:
            raise RunError(
                f"The server at {self.url} has the weights {found!r}, not {label!r}. Give each run its own servers."
            )

    async def complete(self, request: Request, cache_salt: str) -> list[Episode]:
        body = {
            "prompt": request.prompt_ids,
            "n": request.samples,
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stop_token_ids": sorted(request.stop_ids),
            "ignore_eos": True,  # so that no token but those stops a sample
            # A setting that is left out would come from the model's generation config.
            **{"top_p": 1, "top_k": 0, "min_p": 0},
            **{"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": cache_salt,
        }
        reply = await self._call("POST", "/v1/completions", json=body)
        try:
            episodes = [_episode(choice, request) for choice in reply["choices"]]
            if len(episodes) != request.samples:
                raise ValueError(f"{len(episodes)} completions, for a request of {request.samples}")
        except (KeyError, TypeError, ValueError) as error:
            raise self._malformed(f"no {error}" if isinstance(error, KeyError) else str(error), reply) from error
        return episodes

    async def _in_workers(self, method: str, **kwargs: str) -> list[dict[str, Any]]:
        reply = await self._call("POST", "/collective_rpc", json={"method": method, "kwargs": kwargs})
        results = self._field(reply, "results")
        if not isinstance(results, list) or not results or not all(isinstance(r, dict) for r in results):
            raise self._malformed("no report from its workers", reply)
        return results

    async def _call(self, method: str, route: str, **options: Any) -> Any:
        try:
            async with self._session.request(method, self.url + route, allow_redirects=False, **options) as reply:
                status, body = reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"{route}: {type(error).__name__}: {error}") from error
        if status != 200:
            problem = f"{route} answered {status}: {shorten(body.decode(errors='replace'), 400)}"
            if status == 429 or status >= 500:
                raise Unavailable(problem)
            cure = _SET_UP if status in (401, 403, 404) else "Check its flags against the run's settings."
            raise RunError(f"The server at {self.url} refused a request: {problem}. {cure}")
        try:
            return json.loads(body) if body and route != "/health" else None
        except ValueError as error:
            raise self._malformed("not JSON", body) from error

    def _field(self, reply: Any, name: str) -> Any:
        if not isinstance(reply, dict) or name not in reply:
            raise self._malformed(f"no {name!r}", reply)
        return reply[name]

    def _malformed(self, cause: str, reply: Any) -> RunError:
        return RunError(
            f"The server at {self.url} sent a malformed reply: {cause}. Check that it is vLLM 0.31 or later, "
            f"with no proxy that rewrites replies. It began: {shorten(repr(reply), 300)}"
        )


def _episode(choice: dict[str, Any], request: Request) -> Episode:
    token_ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    if choice["finish_reason"] in ("abort", "error"):
        raise Unavailable(f"the server ended a request with {choice['finish_reason']!r}")
    if not 0 < len(token_ids) == len(logprobs) <= request.max_new_tokens:
        raise ValueError(f"{len(token_ids)} tokens with {len(logprobs)} log-probabilities")
    if set(map(type, token_ids)) != {int}:
        raise ValueError("a token id that is no whole number")
    if None in logprobs or not math.isfinite(sum(logprobs)):
        raise ValueError("a null or non-finite log-probability, as when the model's logits are NaN")
    stopped = token_ids[-1] in request.stop_ids
    if not stopped and len(token_ids) < request.max_new_tokens:
        raise ValueError(f"a completion that ends after {len(token_ids)} tokens, with no stop token")
    return Episode(token_ids, logprobs, [True] * len(token_ids), "stop" if stopped else "length")
