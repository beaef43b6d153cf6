"""LoRA on stacked experts, against plain peft."""

import peft
import pytest
import torch

from grpo import InputError
from grpo.config import LearnerConfig, LoraConfig
from grpo.learner.export import export_checkpoint
from grpo.learner.memory import Memory
from grpo.learner.policy import LearnerSettings
from grpo.model.source import Source
from tests.learner.test_gradient import TEMPERATURE, make_groups, make_learner, weights_of
from tests.learner.test_lora import LORA, trained
from tests.learner.test_sharding import flat, on_ranks
from tests.support import families, naive

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(naive.load(base), adapter, is_trainable=True)


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("qwen3_moe", {}, {"activation_checkpointing": True}),
        ("glm4_moe", {"num_hidden_layers": 3}, {}),  # it has so many linear layers that peft shortens their names
        ("gpt_oss", {}, {}),  # its stacks are transposed, and have biases
        ("llama4_text", {}, {"offload_activations": True}),
        pytest.param("qwen3_moe", {}, {"device": "cuda"}, marks=pytest.mark.cuda),
    ],
)
def test_the_gradient_and_the_weights_are_those_of_peft_with_the_exported_adapter(tmp_path, name, changes, settings):
    base = families.save(tmp_path / "base", name, **changes)
    learner = trained(base, kl_coef=0.5, **settings)
    learner.policy.export_adapter(tmp_path)
    model = with_adapter(base, tmp_path)
    groups = make_groups(model)
    learner.backward(groups)
    start = naive.load(base).requires_grad_(False)
    naive.dapo_loss(model, groups, TEMPERATURE, start, kl_coef=0.5).backward()
    for key, weight in learner.policy.trained.items():
        expected = model.base_model.model.get_parameter(key).grad
        torch.testing.assert_close(weight.gradient.cpu(), expected, atol=1e-5, rtol=1e-3)
    weights = weights_of(learner)
    torch.testing.assert_close(weights, model.merge_and_unload().state_dict(), check_device=False)
    stacks = {key: stack for key, stack in start.state_dict().items() if stack.ndim == 3}
    assert stacks
    assert all((weights[key].cpu() - stack).abs().max() > 1e-3 for key, stack in stacks.items())


def test_no_merged_stack_is_kept_for_the_backward_pass(tmp_path):
    learner = make_learner(families.save(tmp_path, "qwen3_moe"), lora=LORA)
    experts = learner.policy.root.model.model.layers[0].mlp.experts
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        experts(torch.randn(5, 64, requires_grad=True), torch.tensor([[0, 1]] * 5), torch.rand(5, 2))
    assert max(tensor.ndim for tensor in kept) == 2


def two_steps_and_export(learner, groups, folder):
    for _ in range(2):
        learner.backward(groups)
        learner.update()
    learner.policy.export_adapter(folder)
    return weights_of(learner)


@pytest.mark.parametrize(("first_targets", "ranks"), [(ATTENTION, 1), ([], 2)])
def test_training_goes_on_from_an_adapter_and_the_new_adapter_holds_both(tmp_path, first_targets, ranks):
    base = families.save(tmp_path / "base", "glm4_moe", num_hidden_layers=3)
    groups = make_groups(naive.load(base))
    first = make_learner(base, lora={"rank": 2, "targets": first_targets}, lr=0.01)
    start = two_steps_and_export(first, groups, tmp_path / "first")
    torch.testing.assert_close(Source.open(str(tmp_path / "first")).load(torch.float32).state_dict(), start)
    settings = {"lora": LORA, "lr": 0.01}
    weights = on_ranks(ranks, tmp_path / "first", settings, two_steps_and_export, groups, tmp_path / "both")
    torch.testing.assert_close(with_adapter(base, tmp_path / "both").merge_and_unload().state_dict(), weights)
    alone = two_steps_and_export(make_learner(tmp_path / "first", **settings), groups, tmp_path / "alone")
    assert (flat(weights) - flat(alone)).norm() < 0.01 * (flat(alone) - flat(start)).norm()


def test_a_checkpoint_from_before_experts_had_adapters_is_restored_and_exported(tmp_path):
    base = families.save(tmp_path / "base", "qwen3_moe")
    before = make_learner(base, lora=LORA | {"targets": ATTENTION}, lr=0.01)  # these were all of its linear layers
    groups = make_groups(naive.load(base))
    weights = two_steps_and_export(before, groups, tmp_path)
    before.save(tmp_path / "checkpoint")
    learner = trained(base)  # as at a rollback, its experts' adapters have values by now
    learner.restore(tmp_path / "checkpoint")
    torch.testing.assert_close(weights_of(learner), weights, atol=0, rtol=0)
    learner.backward(groups)
    learner.update()
    stack = "model.layers.0.mlp.experts.down_proj"
    assert not torch.equal(weights_of(learner)[stack], weights[stack])
    export_checkpoint(tmp_path / "checkpoint", Source.open(str(base)), learner.settings, torch.float32, tmp_path / "m")
    torch.testing.assert_close(naive.load(tmp_path / "m").state_dict(), weights)


@pytest.mark.parametrize(
    ("targets", "stacks"),
    [(["q_proj"], set()), (["down_proj"], {"down_proj"}), (["gate_proj", "up_proj"], {"gate_up_proj"})],
)
def test_targets_name_stacks_too(tmp_path, targets, stacks):
    learner = make_learner(families.save(tmp_path, "qwen3_moe"), lora={"targets": targets})
    adapted = learner.weights.lora.read_adapter()
    assert {name.rpartition(".")[2] for name in adapted if ".experts." in name} == stacks


def test_the_estimate_counts_the_experts_adapters(tmp_path):
    source = Source.open(str(families.save(tmp_path, "qwen3_moe")))
    settings = LearnerSettings(LearnerConfig(), 64, 32, lora=LoraConfig(**LORA))
    memory = Memory(source, settings, 4, torch.bfloat16)
    weights = make_learner(tmp_path, lora=LORA).policy.trained.values()
    assert memory.trained_parameters == sum(weight.master.numel() for weight in weights)
    assert memory.passes(1) > 0


def test_a_mamba_model_gets_no_adapter_that_peft_would_refuse(tmp_path):
    base = families.save(tmp_path / "base", "falcon_h1")
    learner = make_learner(base, lora={})
    assert any(".in_proj." in name for name in learner.policy.trained)
    learner.policy.export_adapter(tmp_path)
    torch.testing.assert_close(with_adapter(base, tmp_path).merge_and_unload().state_dict(), weights_of(learner))
    with pytest.raises(InputError, match=r"model\.lora\.targets.*out_proj"):
        make_learner(base, lora={"targets": ["out_proj"]})
