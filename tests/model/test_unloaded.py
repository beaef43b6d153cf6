"""A model that is read or written a tensor at a time, against transformers' and peft's own loading and saving."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from grpo import InputError, RunError
from grpo.model.source import Source
from grpo.model.tensor_files import write_tensors
from grpo.model.unloaded import UnloadedModel
from tests.model.test_in_and_out import adapter_with_two_tokens
from tests.support import families, naive, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_read_as_loaded(folder, dtype=torch.float32):
    source = Source.open(str(folder))
    loaded = source.load(dtype)
    unloaded = UnloadedModel(source, dtype)

    def trained(model):
        return {name: parameter.requires_grad for name, parameter in model.named_parameters()}

    assert trained(unloaded.skeleton) == trained(loaded)  # so the same weights are tied, and frozen
    assert all(parameter.is_meta for parameter in unloaded.skeleton.parameters())
    torch.testing.assert_close(dict(unloaded.skeleton.named_buffers()), dict(loaded.named_buffers()), rtol=0, atol=0)
    for name, parameter in loaded.named_parameters():
        in_two_parts = torch.cat([unloaded.read(name, rows) for rows in (slice(0, 1), slice(1, None))])
        assert in_two_parts.dtype == parameter.dtype, name
        assert torch.equal(in_two_parts, parameter), name
    return unloaded


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_is_read_as_it_is_loaded(tmp_path, family):
    assert_read_as_loaded(families.save(tmp_path, family))


def test_bfloat16_from_many_files_with_more_than_ten_experts(tmp_path):
    families.model("deepseek_v3", n_routed_experts=12).save_pretrained(tmp_path, max_shard_size="30KB")
    tiny.tokenizer().save_pretrained(tmp_path)
    assert_read_as_loaded(tmp_path, torch.bfloat16)


def test_a_rank_reads_only_its_own_experts(tmp_path):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    expected = naive.load(families.save(tmp_path, "qwen3_moe")).get_parameter(name)[2:].clone()
    tensors = load_file(tmp_path / "model.safetensors")
    files = {key: "others.safetensors" if ".experts.1." in key else "own.safetensors" for key in tensors}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in tensors if files[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (tmp_path / "model.safetensors").unlink()
    unloaded = UnloadedModel(Source.open(str(tmp_path)), torch.float32)
    (tmp_path / "others.safetensors").unlink()
    assert torch.equal(unloaded.read(name, slice(2, 4)), expected)


@pytest.mark.parametrize("stored", ["equal twins", "different twins", "only the head", "no prefix", "pickled"])
def test_other_ways_to_store_a_tied_model(tmp_path, stored):
    file = tiny.save(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.unlink()
    if "twins" in stored:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1, -1] += stored == "different twins"
    if stored == "only the head":
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    if stored == "no prefix":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    if stored == "pickled":
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    else:
        save_file(tensors, file)
    skeleton = assert_read_as_loaded(tmp_path).skeleton
    assert (skeleton.lm_head.weight is skeleton.model.embed_tokens.weight) == (stored != "different twins")


@pytest.mark.parametrize(
    ("changes", "message"), [({"num_hidden_layers": 3}, "lacks 9 of its"), ({"intermediate_size": 8}, "can't load")]
)
def test_files_that_do_not_fit_the_config_are_refused(tmp_path, changes, message):
    file = tiny.save(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        UnloadedModel(Source.open(str(tmp_path)), torch.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["embed_tokens", "input_layernorm"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [tiny.VOCABULARY, tiny.VOCABULARY + 1]},
    ],
)
def test_an_adapter_is_merged_a_layer_at_a_time(tmp_path, options):
    adapter_with_two_tokens(tmp_path, **options)
    assert_read_as_loaded(tmp_path / "adapter")


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_that_changes_its_base_as_it_loads(tiny_model, tmp_path, start):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=start)
    model = peft.get_peft_model(naive.load(tiny_model), config)
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        parameter.data = parameter.data.contiguous() + 0.1
    model.save_pretrained(tmp_path)
    name = "model.layers.1.self_attn.q_proj.weight"
    torch.testing.assert_close(assert_read_as_loaded(tmp_path).read(name), model.merge_and_unload().get_parameter(name))


def test_an_adapter_of_stacked_experts_is_merged_a_layer_at_a_time(tmp_path):
    base = naive.load(families.save(tmp_path / "base", "qwen3_moe"))
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    assert_read_as_loaded(tmp_path / "adapter")


def some_tensors():
    wide = torch.randn(6, 8)
    return {"b": wide.bfloat16().T, "count": torch.tensor(7), "a": wide[::2], "none": torch.ones(0, 2), "c": wide > 0}


def test_a_streamed_file_has_the_bytes_that_safetensors_writes(tmp_path):
    tensors = some_tensors()
    write_tensors(tensors, reversed(tensors.items()), tmp_path)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "model.safetensors").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_a_large_model_gets_several_files_and_an_index(tmp_path):
    model = tiny.model(tie_word_embeddings=False)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    write_tensors(model.state_dict(), model.state_dict().items(), tmp_path, most_file_bytes=150_000)
    sizes = [file.stat().st_size for file in tmp_path.glob("*.safetensors")]
    assert len(sizes) > 2
    assert max(sizes) < 153_000
    torch.testing.assert_close(naive.load(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("given", [{}, {"a": torch.ones(3)}, {"a": torch.ones(2).double()}])
def test_a_tensor_that_is_missing_or_unlike_its_plan_leaves_no_silent_hole(tmp_path, given):
    with pytest.raises(RunError, match="tensor a"):
        write_tensors({"a": torch.ones(2)}, given.items(), tmp_path)
