"""The estimate of `grpo check`, against what torch's profiler sees a real step allocate."""

import gc
import itertools

import pytest
import torch

from grpo.config import LearnerConfig, LoraConfig
from grpo.learner import logprobs
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.memory import Memory
from grpo.learner.policy import LearnerSettings
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.model.source import Source
from tests.learner.test_gradient import sample
from tests.support import families

PROMPT, COMPLETION = 16, 112
WIDER = {"hidden_size": 128, "intermediate_size": 384}


def measured_peak(source, settings):
    groups = [[sample([g] * PROMPT, [e] * COMPLETION, [-5.0] * COMPLETION, 1) for e in range(8)] for g in (8, 9)]
    learner = Learner(source, settings, torch.device("cpu"), torch.float32, Ranks())
    gc.collect()  # or an earlier test's learner may be freed during the step, which would lower the peak
    with torch.profiler.profile(profile_memory=True) as profile:
        PolicyTrainer(learner).backward(groups)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    added = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    weights = list(learner.policy.root.parameters())
    return added + sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in weights)  # with two moments


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "qwen3_moe", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize(("lora", "checkpointing"), [(None, False), (None, True), (LoraConfig(), False)])
def test_the_estimate_is_within_a_tenth_of_a_real_step(tmp_path, monkeypatch, name, lora, checkpointing):
    monkeypatch.setitem(logprobs._CHUNK_ELEMENTS, "meta", logprobs._CHUNK_ELEMENTS["cpu"])  # it plans for a GPU's
    source = Source.open(str(families.save(tmp_path, name, **WIDER)))
    config = LearnerConfig(groups_per_step=2, micro_batch_tokens=912, activation_checkpointing=checkpointing)
    settings = LearnerSettings(config, PROMPT + COMPLETION, COMPLETION, lora=lora)
    estimate = Memory(source, settings, 8, torch.float32).tensors(1)
    assert estimate == pytest.approx(measured_peak(source, settings), rel=0.1)
