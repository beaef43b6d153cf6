"""The judges against real vLLM. Its model is random, so only a schema can make it give a grade."""

import json
import urllib.request

import pytest

from grpo.rewards import group_judge, llm_judge
from grpo.rewards.judge_client import JudgeError
from tests.support import real_vllm, tiny

pytestmark = real_vllm.MARKS


@pytest.fixture
def settings(real_server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", real_server.token)
    request = urllib.request.Request(f"{real_server.url}/v1/models")
    request.add_header("Authorization", f"Bearer {real_server.token}")
    with urllib.request.urlopen(request, timeout=60) as reply:
        model = json.load(reply)["data"][0]["id"]
    return {"url": real_server.url, "model": model, "api_key_env": "JUDGE_KEY"}


def within_its_context():
    """Returns fields that cut the prompt, and that make the model end each string and object as soon as it may."""
    tokenizer = tiny.tokenizer()
    biases = {'"': 100, "}": 90, ",": 80, ":": 70, "{": 60, "7": 50}
    by_id = {tokenizer.convert_tokens_to_ids(character): bias for character, bias in biases.items()}
    return {"truncate_prompt_tokens": 16, "max_completion_tokens": 130, "logit_bias": by_id}


async def test_a_schema_makes_any_model_grade_each_episode(settings):
    extra = {}
    replies = ["a", "b", "a"]
    scores = await group_judge(
        ["Q"] * 3, replies, log_extra=extra.__setitem__, request=within_its_context(), **settings
    )
    assert scores == [0.07] * 3
    assert extra["judge_compared"] == [2] * 3
    assert await llm_judge(["Q"], ["a"], request=within_its_context(), **settings) == [0.7]


async def test_vllms_refusal_of_a_long_prompt_is_recognised(settings):
    with pytest.raises(JudgeError, match=r"even one episode is too long.*maximum context length"):
        await group_judge(["Q"] * 2, ["a" * 600, "b" * 600], **settings)
