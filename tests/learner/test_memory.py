"""The estimate of `grpo check`, against what torch's profiler sees a real step allocate."""

import itertools

import pytest
import torch

from grpo.config.root import Config
from grpo.learner import logprobs
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.memory import Memory
from grpo.model.source import Source
from grpo.types import Episode, Group, Prompt, PromptRef
from tests.support import families

PROMPT, COMPLETION = 16, 112
WIDER = {"hidden_size": 128, "intermediate_size": 384}


def measured_peak(source, config):
    episodes = [Episode([7] * COMPLETION, [-5.0] * COMPLETION, [True] * COMPLETION, "length", advantage=1)] * 8
    groups = [Group(0, PromptRef(0, 0), Prompt("", [5] * PROMPT), 0, episodes)] * config.learner.groups_per_step
    learner = Learner(source, config, torch.device("cpu"), torch.float32, PROMPT + COMPLETION, Ranks())
    with torch.profiler.profile(profile_memory=True) as profile:
        learner.backward(groups)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    added = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    weights = list(learner.policy.root.parameters())
    return added + sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in weights)  # with two moments


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "qwen3_moe", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize(("lora", "checkpointing"), [(None, False), (None, True), ({}, False)])
def test_the_estimate_is_within_a_tenth_of_a_real_step(tmp_path, monkeypatch, name, lora, checkpointing):
    monkeypatch.setitem(logprobs._CHUNK_ELEMENTS, "meta", logprobs._CHUNK_ELEMENTS["cpu"])  # it plans for a GPU's
    source = Source.open(str(families.save(tmp_path, name, **WIDER)))
    config = Config(
        model={"name": source.name, "lora": lora},
        data={"train": "unused"},
        rewards=["exact_match"],
        rollout={"max_new_tokens": COMPLETION},
        learner={"groups_per_step": 2, "micro_batch_tokens": 912, "activation_checkpointing": checkpointing},
    )
    estimate = Memory(source, config, PROMPT + COMPLETION, torch.float32).tensors(1)
    assert estimate == pytest.approx(measured_peak(source, config), rel=0.1)
