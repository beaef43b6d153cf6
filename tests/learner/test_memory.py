"""The estimate of `grpo check`, against what torch's profiler sees a real step allocate."""

import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from grpo.config import LearnerConfig, LoraConfig
from grpo.learner import activations, logprobs, packing
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.memory import Memory, is_hybrid
from grpo.learner.policy import LearnerSettings, Root
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.model import packs
from grpo.model.source import Source
from tests.learner.test_gradient import sample
from tests.support import families, published, tiny

PROMPT, COMPLETION = 16, 112
WIDER = {"hidden_size": 128, "intermediate_size": 384}


@pytest.fixture
def cpus_chunks(monkeypatch):
    monkeypatch.setitem(logprobs._CHUNK_ELEMENTS, "meta", logprobs._CHUNK_ELEMENTS["cpu"])  # it plans for a GPU's


def most_added_by(work):
    gc.collect()  # or an earlier test's learner may be freed during the step, which would lower the peak
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measured_peak(source, settings):
    groups = [[sample([g] * PROMPT, [e] * COMPLETION, [-5.0] * COMPLETION, 1) for e in range(8)] for g in (8, 9)]
    learner = Learner(source, settings, torch.device("cpu"), torch.float32, Ranks())
    added = most_added_by(lambda: PolicyTrainer(learner).backward(groups))
    weights = list(learner.policy.root.parameters())
    return added + sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in weights)  # with two moments


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "qwen3_moe", "deepseek_v3", "qwen3_5", "falcon_h1"])
@pytest.mark.parametrize(("lora", "checkpointing"), [(None, False), (None, True), (LoraConfig(), False)])
def test_the_estimate_is_within_a_tenth_of_a_real_step(tmp_path, cpus_chunks, name, lora, checkpointing):
    source = Source.open(str(families.save(tmp_path, name, **WIDER)))
    config = LearnerConfig(groups_per_step=2, micro_batch_tokens=912, activation_checkpointing=checkpointing)
    settings = LearnerSettings(config, PROMPT + COMPLETION, COMPLETION, lora=lora)
    estimate = Memory(source, settings, 8, torch.float32).tensors(1)
    assert estimate == pytest.approx(measured_peak(source, settings), rel=0.1)


def test_the_estimate_for_a_cpu_counts_its_smaller_packs(tmp_path, cpus_chunks):
    source = Source.open(str(families.save(tmp_path, "llama", **WIDER)))
    settings = LearnerSettings(LearnerConfig(groups_per_step=4), PROMPT + COMPLETION, COMPLETION)
    estimate = Memory(source, settings, 8, torch.float32)
    assert measured_peak(source, settings) < estimate.on_a_cpu().tensors(1) < estimate.tensors(1) / 2


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_deep_model_with_an_episode_over_the_micro_batch_is_within_a_tenth(tmp_path, cpus_chunks, checkpointing):
    source = Source.open(str(families.save(tmp_path, "qwen3", num_hidden_layers=5)))
    config = LearnerConfig(groups_per_step=2, micro_batch_tokens=8, activation_checkpointing=checkpointing)
    settings = LearnerSettings(config, PROMPT + COMPLETION, COMPLETION)
    estimate = Memory(source, settings, 8, torch.float32).tensors(1)
    assert estimate == pytest.approx(measured_peak(source, settings), rel=0.1)


@pytest.fixture
def eight_ranks():
    """This process is rank 0, and its collectives return at once."""
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield init_device_mesh("cpu", (8,))
    dist.destroy_process_group()


@pytest.mark.parametrize(("name", "vocabulary"), [("qwen3", 260), ("qwen3", 16000), ("mixtral", 260)])
def test_the_estimate_bounds_what_fsdp_allocates_on_one_of_eight_ranks(
    tmp_path, cpus_chunks, eight_ranks, name, vocabulary
):
    shape = WIDER | {"num_hidden_layers": 4, "vocab_size": vocabulary, "tie_word_embeddings": False}
    source = Source.open(str(families.save(tmp_path, name, **shape)))
    root = Root(source.load(torch.float32))
    packs.set_attention(root.model, packs.IMPLEMENTATION)
    for module in (*root.layers, root):
        fully_shard(module, mesh=eight_ranks, reshard_after_forward=True)
    episode = sample([tiny.BOS] * PROMPT, [9] * PROMPT, [-5.0] * PROMPT, 1)
    batch = packing.Packed(torch.device("cpu"), torch.float32).micro_batch([episode])

    def score(model):
        hidden = logprobs.hidden_states(model, batch)
        return logprobs.chunked_logprobs(hidden, model.lm_head, batch.targets, logprobs.Scaling(1, None, 1))[0]

    root(score).sum().backward()  # so that the gradient's shards exist, as they do from a step's second pass
    added = most_added_by(lambda: root(score).sum().backward())
    settings = LearnerSettings(LearnerConfig(micro_batch_tokens=1), 2 * PROMPT, PROMPT)
    estimate = Memory(source, settings, 8, torch.float32)
    assert estimate.state(8) == 4 * sum(weight.to_local().nbytes for weight in root.parameters())
    assert added <= estimate.passes(8) <= 1.4 * added


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    return Source.without_tokenizer(str(published.save(tmp_path_factory.mktemp("published"), "Qwen/Qwen3-8B")))


LONG = LearnerSettings(LearnerConfig(activation_checkpointing=True), 32768, 30720)


def test_at_32768_tokens_the_layers_that_are_skipped_count_as_if_they_were_run(qwen3_8b, monkeypatch):
    estimate = Memory(qwen3_8b, LONG, 8, torch.bfloat16)
    by_two_layers = estimate.passes(1)
    inputs_of_the_layers = 36 * 32768 * 4096 * 2
    offloading = estimate.using(LONG.config.model_copy(update={"offload_activations": True}))
    assert offloading.offloaded_activations(1) == pytest.approx(inputs_of_the_layers, rel=0.01)
    assert by_two_layers - offloading.passes(1) == pytest.approx(inputs_of_the_layers * 34 / 36, rel=0.01)
    shared = estimate.using(offloading._config.model_copy(update={"context_parallel": 4}))
    assert shared.offloaded_activations(8) == pytest.approx(inputs_of_the_layers / 4, rel=0.01)

    monkeypatch.setattr(activations, "_RUN_OF_EACH_KIND", 36)
    assert by_two_layers == pytest.approx(Memory(qwen3_8b, LONG, 8, torch.bfloat16).passes(1), rel=0.01)


def test_a_node_gets_a_whole_copy_only_if_it_has_room(qwen3_8b):
    settings = LearnerSettings(LONG.config.model_copy(update={"sharding": "auto"}), 2048, 1024)
    assert is_hybrid(qwen3_8b, settings, torch.bfloat16, 4, 80e9)
    assert not is_hybrid(qwen3_8b, settings, torch.bfloat16, 4, 32e9)  # 16 bytes a parameter are 33 GB for each
