"""What plain `grpo check`, and a run before its model loads, say of the machine that they are on."""

import logging
import sys
from types import SimpleNamespace

import pytest
import torch

from grpo import InputError
from grpo.commands.check.memory import check_server_here, show_memory
from grpo.model.placement import Devices, Placement
from grpo.model.source import Source
from grpo.orchestrator.limits import check_workers
from tests.support import published
from tests.support.project import SUPPORT, reward

AGENT = {"use": f"{SUPPORT}/agents/histories.py:run"}
ELSEWHERE = {"generator.backend": "vllm", "generator.command": [sys.executable], "generator.nodes": 1}


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        (ELSEWHERE | {"generator.tensor_parallel": 3}, ["tensor_parallel: is 3", "2 attention heads", "one of 1, 2"]),
        ({"agent": AGENT | {"max_context": 600}}, ["agent.max_context: is 600", "512 or less"]),
        ({"rewards": [reward("low_ids", workers=10**6)]}, ["rewards.low_ids.workers: is 1,000,000", "Set it to"]),
        ({"agent": AGENT | {"workers": 10**6}}, ["agent.workers: is 1,000,000", "Set it to"]),
    ],
)
def test_check_and_the_run_refuse_a_mistake_with_its_cure(project, settings, phrases):
    project.grpo("check", "--config", project.configure(settings))
    project.expect(2, *phrases)
    with pytest.raises(InputError, match=".*".join(phrases)):
        project.train()


def test_an_async_agent_may_have_far_more_workers_than_processes_would_fit(project):
    (project.folder / "agents.py").write_text("def plain(**_): ...\nasync def shared(**_): ...")
    check_workers(project.config({"agent": {"use": "agents.py:shared", "workers": 2000}}), room=2e9)
    for agent in ({"use": "agents.py:plain"}, {"command": ["true"]}):
        with pytest.raises(InputError, match=r"agent\.workers: is 2,000"):
            check_workers(project.config({"agent": agent | {"workers": 2000}}), room=2e9)


@pytest.fixture
def large(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    return Source.without_tokenizer(str(published.save(tmp_path, "Qwen/Qwen3-32B")))


def test_check_asks_whether_vllm_fits(project, large, caplog):
    config = project.config({"model.dtype": "auto"})
    with pytest.raises(InputError, match=r"vLLM needs about 7\d.*gets 72.0 GB.*generator.tensor_parallel=2"):
        check_server_here(config, large, 32768, Devices(("1",), "cuda:1", 0.9))
    check_server_here(config, large, 32768, Devices(("1", "2"), "cuda:1", 0.9))
    assert "holds about 8 episodes of 32,768 tokens" in caplog.text
    with pytest.raises(InputError, match="VLLM_CPU_KVCACHE_SPACE=8 "):
        check_server_here(project.config({"model.dtype": "bfloat16"}), large, 32768, Devices())


def test_check_goes_past_8_gpus_and_advises_only_what_is_not_on(project, large, caplog):
    settings = {"learner.activation_checkpointing": True, "learner.offload_optimizer": True, "model.dtype": "auto"}
    config = project.config(settings | {"learner.micro_batch_tokens": 64})
    assert not show_memory(config, large, 64, "attached", Placement(Devices(("0",), "cuda:0"), ()))
    assert " GB on 64; and 393.2 GB of the hosts' memory" in caplog.text
    assert "Use learner.offload_activations, model.lora, shorter episodes or more GPUs" in caplog.messages[-1]
