"""A hybrid model in packs, with its state forked, against the naive reference."""

import random

import peft
import pytest
import torch

from grpo.learner.packing import Packed
from grpo.model import forks, scans
from grpo.model.packs import use_packed_attention
from tests.learner.test_gradient import TEMPERATURE, assert_same_gradient, make_learner, sample
from tests.learner.test_lora import trained
from tests.support import hybrids, naive, tiny
from tests.support.hybrids import kernels  # noqa: F401


def tree_of_samples(model):
    """It forks after a system prompt, after each prompt, soon after a fork, at the start, and not at all."""
    chance = random.Random(0)

    def tokens(count):
        return chance.choices(range(4, 250), k=count)

    system = tokens(33)
    opening = tokens(2)
    turn = tokens(9)
    tree = [
        (system + tokens(67), [tokens(20), opening + tokens(15), opening + tokens(17), tokens(1)]),
        (system + tokens(34), [turn, turn + tokens(5), turn, tokens(3)]),
        (tokens(1), [tokens(2), tokens(4)]),
    ]
    with torch.no_grad():
        return [
            [
                sample(prompt, one, naive.logprobs(model, prompt, one, TEMPERATURE).tolist(), chance.gauss(0, 1))
                for one in ones
            ]
            for prompt, ones in tree
        ]


@hybrids.WITH_AND_WITHOUT_KERNELS
def test_the_gradient_over_a_prefix_tree_is_the_naive_one(tmp_path, name, kernels):  # noqa: F811
    model = naive.load(hybrids.save(tmp_path, name))
    groups = tree_of_samples(model)
    learner = make_learner(tmp_path, context=128, activation_checkpointing=name in hybrids.OF_EACH_KIND)
    metrics = learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert isinstance(learner._passes._models["policy"].packer, Packed)
    assert metrics["logprob_gap"] < 1e-4
    assert_same_gradient(learner, model, 1e-4)
    for path, expected in naive.gradients(model).items():  # a decay's gradient is too small to show in the whole
        assert (learner.policy.trained[path].gradient - expected).norm() <= 2e-3 * expected.norm() + 1e-7, path


@pytest.mark.parametrize("name", ["qwen3_5", "granitemoehybrid"])
def test_with_lora_the_gradient_is_pefts_own(tmp_path, name):
    base = hybrids.save(tmp_path / "base", name)
    learner = trained(base, context=128, activation_checkpointing=True)
    learner.policy.export_adapter(tmp_path)
    model = peft.PeftModel.from_pretrained(naive.load(base), tmp_path, is_trainable=True)
    groups = tree_of_samples(model)[1:]
    learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert any("in_proj" in path for path in learner.policy.trained)
    for path, weight in learner.policy.trained.items():
        expected = model.base_model.model.get_parameter(path).grad
        torch.testing.assert_close(weight.gradient, expected, atol=1e-5, rtol=1e-3)


def test_compiled_layers_follow_each_pack(tmp_path):
    model = naive.load(hybrids.save(tmp_path, "lfm2"))
    groups = tree_of_samples(model)
    learner = make_learner(tmp_path, context=128, micro_batch_tokens=128, compile=True, activation_checkpointing=True)
    with torch.compiler.set_stance(force_backend="eager"):
        learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model, 1e-4)


def test_a_shared_prompt_is_scanned_once(monkeypatch):
    model = hybrids.model("qwen3_5")
    assert use_packed_attention(model, 128) is None
    shapes = []
    run = scans.DeltaRule.run
    monkeypatch.setattr(scans.DeltaRule, "run", lambda *given: shapes.append(given[1][0].shape[:2]) or run(*given))
    samples = [sample([prompt] * 40, [first] * 11, [0.0] * 11, 1) for prompt in (5, 6) for first in range(8)]
    model(**Packed(torch.device("cpu"), torch.float32).micro_batch(samples).layout.inputs, use_cache=False)
    assert shapes == [(2, 40), (16, 10)]


@pytest.mark.parametrize("name", hybrids.NAMES)
def test_no_hybrid_fails_the_trial_by_rounding_in_bfloat16(name):
    assert [use_packed_attention(hybrids.model(name, seed).bfloat16(), 64) for seed in range(2)] == [None] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "scan"), [("qwen3_5", "DeltaRule"), ("falcon_h1", "Mamba2"), ("jamba", "Mamba1")])
def test_the_trial_finds_a_kernel_that_ignores_the_state_that_it_is_given(monkeypatch, name, scan, dtype):
    run = getattr(scans, scan).run
    monkeypatch.setattr(getattr(scans, scan), "run", lambda self, inputs, _, wants: run(self, inputs, None, wants))
    model = hybrids.model(name).to(dtype)
    assert "prompt's state" in use_packed_attention(model, 64)
    assert model.config._attn_implementation == "sdpa"


def test_the_trial_finds_a_convolution_that_reads_the_neighbouring_completion(monkeypatch):
    def along_the_row(_, convolution, inputs):
        return convolution(torch.nn.functional.pad(inputs, (0, 0, convolution.tail, 0)))

    monkeypatch.setattr(forks.Forks, "convolve", along_the_row)
    assert "prompt's state" in use_packed_attention(hybrids.model("lfm2"), 64)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("minimax", {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2, "block_size": 16}),
        ("mamba2", {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 16}),
    ],
)
def test_other_recurrent_models_are_padded(tmp_path, caplog, kind, changes):
    caplog.set_level("INFO")
    model = naive.load(tiny.save(tmp_path, kind, **changes))
    groups = tree_of_samples(model)[1:]
    learner = make_learner(tmp_path, context=128)
    learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model, 1e-4)
    assert "which is slower" in caplog.text
