"""Scores completions with a reward model: a sequence classifier with one output, local or served by vLLM."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from grpo.errors import InputError, shorten
from grpo.rewards.final import Completions, content_of
from grpo.rewards.judge_client import all_of, api_key
from grpo.rewards.shown import as_chat
from grpo.types import Chat

_RETRY_SECONDS = 3
_LONGEST_REPLY = 1 << 20
_NO_CHAT_TEMPLATE = "must provide a chat template"  # in vLLM's error for a model that has none


def reward_model(
    prompts: Sequence[str | Chat],
    completions: Completions,
    *,
    name: str | None = None,
    url: str | None = None,
    device: str = "cpu",
    batch_size: int = 8,
    api_key_env: str | None = None,
    **_: Any,
) -> list[float]:
    """Returns the model's logit for each whole conversation, written by that model's own chat template."""
    if bool(name) == bool(url):
        raise InputError("it needs either `name`, a model, or `url`, a vLLM server. Give one of them in `args`.")
    if not isinstance(batch_size, int) or batch_size < 1:
        raise InputError("`batch_size` counts conversations. Give a whole number, such as 8.")
    cases = list(map(_whole, prompts, completions))
    if url:
        if not str(url).startswith(("http://", "https://")):
            raise InputError("`url` is no server's address. Write it like http://127.0.0.1:8000.")
        return _served_scores(url, api_key(api_key_env), cases, batch_size)
    classifier = _classifier(name, device)  # also with no completions, so that it loads at the start
    scores = []
    for start in range(0, len(cases), batch_size):
        scores += classifier(cases[start : start + batch_size])
    return scores


def _whole(prompt: str | Chat, completion: str | Chat) -> str | Chat:
    if isinstance(prompt, str) and isinstance(completion, str):
        return prompt + completion
    return [*as_chat(prompt, "user"), *as_chat(completion, "assistant")]


def _served_scores(url: str, key: str | None, cases: list[str | Chat], at_once: int) -> list[float]:
    """Asks for several cases side by side, as the server batches what arrives together."""
    # These take 0.2 s to import, and other rewards don't need them.
    from grpo.http_client import HttpClient, HttpError, retrying
    from grpo.supervisor.process import run_to_completion

    endpoint = url.rstrip("/").removesuffix("/classify").removesuffix("/v1") + "/classify"

    async def classify(http: HttpClient, **fields: Any) -> float:
        body = {"use_activation": False, **fields}
        # The reward's own time-out bounds the request.
        ask = functools.partial(http.call, "POST", endpoint, name="`url`", seconds=None, json=body)
        return _logit_in(await retrying(_RETRY_SECONDS)(ask))

    async def score(http: HttpClient, case: str | Chat) -> float:
        if isinstance(case, str):
            return await classify(http, input=case)
        try:
            return await classify(http, messages=list(map(_as_vllm_takes_it, case)))
        except HttpError as error:
            if _NO_CHAT_TEMPLATE not in str(error):
                raise
        return await classify(http, input=_without_a_template(case))

    async def score_all() -> list[float]:
        async with HttpClient(most_bytes=_LONGEST_REPLY, key=key, at_once=at_once) as http:
            return await all_of(score(http, case) for case in cases)

    return run_to_completion(score_all())


def _as_vllm_takes_it(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message in OpenAI's form, which vLLM turns back into the one that chat templates read."""
    converted = dict(message)
    if "reasoning_content" in message:
        converted["reasoning"] = message["reasoning_content"]
    if calls := message.get("tool_calls"):
        converted["tool_calls"] = [_as_openai_call(call, number) for number, call in enumerate(calls)]
    return converted


def _as_openai_call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call_id = call.get("id") or f"call{number:05d}"  # Mistral's templates require nine characters
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": text}}


def _without_a_template(chat: Chat) -> str:
    return "\n\n".join(map(content_of, chat))


def _logit_in(reply: bytes) -> float:
    try:
        logits = json.loads(reply)["data"][0]["probs"]
    except (ValueError, LookupError, TypeError):
        sent = shorten(reply.decode(errors="replace"), 300)
        raise ValueError(f"`url` sent no scores, but {sent!r}. Give the address of a vLLM server.") from None
    if len(logits) != 1:
        raise ValueError(f"`url` serves a model with {len(logits)} outputs, and a reward model has one.")
    return float(logits[0])


class _Classifier:
    """Holds a reward model in this process, and scores batches with it."""

    def __init__(self, name: str, device: str) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
            dtype = torch.float32 if device == "cpu" else "auto"
            kind: Any = transformers.AutoModelForSequenceClassification
            model, report = kind.from_pretrained(name, dtype=dtype, output_loading_info=True)
            self._model = model.to(device).eval().requires_grad_(False)
        except Exception as error:  # the Hub, the parsers and torch each have errors of their own
            raise InputError(f"can't load {name} on {device}: {shorten(str(error), 300)}") from error
        if report["missing_keys"] or model.config.num_labels != 1:
            raise InputError(f"{name} is no reward model. Name a sequence classifier that was trained with one output.")

    def __call__(self, cases: list[str | Chat]) -> list[float]:
        import torch

        rows = list(map(self._encode, cases))
        pad = self._model.config.get_text_config().pad_token_id
        if pad is None and len(rows) > 1:  # transformers then can't find the last token of a padded row
            return [score for case in cases for score in self([case])]
        width = max(map(len, rows))
        device = self._model.device
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device)
        scores: list[float] = self._model(input_ids=ids, attention_mask=mask).logits[:, 0].tolist()
        return scores

    def _encode(self, case: str | Chat) -> list[int]:
        tokenizer: Any = self._tokenizer
        if isinstance(case, str):
            return list(tokenizer.encode(case))
        if tokenizer.chat_template:
            return list(tokenizer.apply_chat_template(case)["input_ids"])
        return list(tokenizer.encode(_without_a_template(case)))


_classifier = functools.lru_cache(maxsize=32)(_Classifier)  # the reward models of all tasks share a process
