import peft
import pytest
import torch
from safetensors.torch import load_file

from grpo import InputError
from grpo.generator.vllm.plugin.grpo_wire import ADAPTER_FILE, merging
from grpo.model.fused import fuse_layers
from tests.generator.test_gathering import unstacked, weight_files
from tests.learner.test_gradient import TEMPERATURE, make_groups, make_learner, weights_of
from tests.support import families, naive, tiny

LORA = {"rank": 4, "alpha": 6}


def trained(folder, **settings):
    learner = make_learner(folder, lora=LORA, lr=0.01, **settings)
    for _ in range(2):  # the first step leaves half of each adapter without a gradient
        learner.backward(make_groups(naive.load(folder)))
        learner.update()
    return learner


@pytest.mark.parametrize("activation_checkpointing", [False, True])
def test_gradient_is_pefts_own_with_the_base_as_the_reference(tmp_path, activation_checkpointing):
    base = tiny.save(tmp_path / "base", "qwen2")  # it has biases
    learner = trained(base, kl_coef=0.5, micro_batch_tokens=60, activation_checkpointing=activation_checkpointing)
    learner.policy.export_adapter(tmp_path)
    model = peft.PeftModel.from_pretrained(naive.load(base), tmp_path, is_trainable=True)
    metrics = learner.backward(groups := make_groups(model))
    naive.dapo_loss(model, groups, TEMPERATURE, naive.load(base).requires_grad_(False), kl_coef=0.5).backward()
    assert metrics["kl"] > 0.01
    for name, weight in learner.policy.trained.items():
        expected = model.base_model.model.get_parameter(name).grad
        torch.testing.assert_close(weight.gradient, expected, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(weights_of(learner), model.merge_and_unload().state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_base_stays_bit_identical_and_generators_get_the_very_policy(tiny_model, dtype):
    learner, start = trained(tiny_model, dtype=dtype), naive.load(tiny_model, dtype)
    live = learner.policy.root.model
    frozen = {name.replace(".base_layer", ""): p for name, p in live.named_parameters() if not p.requires_grad}
    torch.testing.assert_close(frozen, dict(start.named_parameters()), atol=0, rtol=0)
    assert all("lora_" in name and w.master.dtype == torch.float32 for name, w in learner.policy.trained.items())
    live.set_attn_implementation("sdpa")
    tokens = torch.arange(20)[None]
    (sampled_from := naive.load(tiny_model, dtype)).load_state_dict(weights_of(learner))
    sampled_from.set_attn_implementation("sdpa")
    fuse_layers(sampled_from)  # as the embedded generator does
    assert torch.equal(live(tokens).logits, sampled_from(tokens).logits)
    assert (live(tokens).logits - start(tokens).logits).abs().mean() > 0.03


def test_targets_by_name(tiny_model):
    masters = make_learner(tiny_model, lora={"targets": ["v_proj"]}).policy.trained
    assert len(masters) == 4
    assert all(".v_proj." in name for name in masters)
    with pytest.raises(InputError, match=r"no linear layer .*vproj.*v_proj"):
        make_learner(tiny_model, lora={"targets": ["vproj"]})


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", torch.bfloat16), ("gemma3", torch.float32), ("qwen3_moe", torch.float32)]
)
async def test_after_the_first_sync_by_files_only_the_adapter_is_written_and_merges_to_the_very_policy(
    tmp_path, name, dtype
):
    learner = trained(families.save(tmp_path / "model", name), dtype=dtype)
    async with weight_files(tmp_path) as files:
        files._write(learner.policy.weights, "first")
        learner.backward(make_groups(naive.load(tmp_path / "model")))
        learner.update()
        folder, _ = files._write(learner.policy.weights, "second")
    assert [file.name for file in folder.iterdir() if not file.is_symlink()] == [ADAPTER_FILE]
    sent = [pair for file in (folder / ADAPTER_FILE, *folder.glob("*.safetensors")) for pair in load_file(file).items()]
    torch.testing.assert_close(unstacked(merging(sent, "cpu")), dict(learner.policy.weights.as_saved()), atol=0, rtol=0)
