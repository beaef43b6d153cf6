"""Whole runs on each family of models, with the embedded generator."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import grpo
from grpo.commands.export import export
from tests.support import families, naive, tiny

# Episodes outgrow the sliding windows and the chunks.
SHORT = {"learner.steps": 2, "rollout.max_staleness": 0, "rollout.max_new_tokens": 12}


def tensors(folder):
    return load_file(folder / "model.safetensors")


def assert_whole_and_trained(result, start):
    """Returns the names of the tensors that changed."""
    assert type(naive.load(result)) is type(naive.load(start))
    before, after = tensors(start), tensors(result)
    assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
    changed = {name for name in before if not torch.equal(before[name].to(after[name].dtype), after[name])}
    assert changed
    assert not [name for name in changed if "vis" in name or "projector" in name]
    return changed


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_trains_and_comes_back_whole(project, name):
    start = families.save(project.folder / "start", name)
    result = project.train(SHORT | {"model.name": str(start)}).model_dir
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
    replayed = {(line.get("replayed_share"), line.get("expert_mismatch", 0) < 0.02) for line in project.metrics}
    assert replayed == {(1 if "MoE" in families.FAMILIES[name].kind else None, True)}
    changed = assert_whole_and_trained(result, start)
    text = {key for key in tensors(start) if "vis" not in key and "projector" not in key}
    experts = {key for key in text if ".experts." in key}  # in so short a run, some get no token
    assert len(changed - experts) > 0.8 * len(text - experts)
    assert changed & experts or not experts
    if families.FAMILIES[name].text_type:
        assert (result / families.PROCESSOR_FILE).read_bytes() == (start / families.PROCESSOR_FILE).read_bytes()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", "gemma4", "llama4", "gpt_oss"])
def test_lora_in_bfloat16_resumes_and_exports_the_whole_model(project, capsys, name, device):
    start = families.save(project.folder / "start", name)
    project.train(SHORT | {"model.name": str(start), "model.lora": {}, "model.dtype": "bfloat16", "learner.lr": 0.01})
    result = project.train({"learner.steps": 3}).model_dir
    assert f"on {device}" in capsys.readouterr().out
    assert max(line["logprob_gap"] for line in project.metrics) < 0.06
    changed = assert_whole_and_trained(result, start)
    assert any(".experts." in key for key in changed) == ("MoE" in families.FAMILIES[name].kind)
    export(project.run_dir, "last", project.folder / "exported")
    rounding = 0 if device == "cpu" else 0.01  # an export merges the adapter on the CPU
    torch.testing.assert_close(tensors(project.folder / "exported"), tensors(result), atol=rounding / 10, rtol=rounding)


def test_tensors_that_transformers_leaves_out_are_carried_over_and_a_tied_head_is_trained(project):
    start = families.save(project.folder / "start", "qwen3_5")
    weights, embeddings = tensors(start), "model.language_model.embed_tokens.weight"
    weights |= {"mtp.fc.weight": torch.randn(4, 4), "lm_head.weight": weights[embeddings].clone()}
    shards = {f"model-0000{n + 1}-of-00002.safetensors": list(weights)[n::2] for n in range(2)}
    for file, names in shards.items():
        save_file({name: weights[name] for name in names}, start / file)
    index = {"metadata": {}, "weight_map": {name: file for file, names in shards.items() for name in names}}
    (start / "model.safetensors.index.json").write_text(json.dumps(index))
    (start / "model.safetensors").unlink()
    after = tensors(project.train(SHORT | {"model.name": str(start)}).model_dir)
    assert after.keys() == weights.keys()
    assert torch.equal(after["mtp.fc.weight"], weights["mtp.fc.weight"])
    assert torch.equal(after["lm_head.weight"], after[embeddings])
    assert not torch.equal(after[embeddings], weights[embeddings])


def test_tensors_under_older_names_are_not_carried_over_as_stale_twins(project):
    start = families.save(project.folder / "start", "gpt2")
    modern = tensors(start)
    save_file({name.removeprefix("transformer."): t.clone() for name, t in modern.items()}, start / "older")
    (start / "older").replace(start / "model.safetensors")
    assert len(tensors(project.train(SHORT | {"model.name": str(start)}).model_dir)) == len(modern)


def test_a_chat_template_that_only_the_processor_has_is_used(project):
    start = families.save(project.folder / "start", "mistral3")
    (start / "chat_template.jinja").unlink()
    (start / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    result = project.train(SHORT | {"model.name": str(start)}).model_dir
    assert project.episodes[0]["prompt"][0]["role"] == "user"
    assert transformers.AutoTokenizer.from_pretrained(result).chat_template == tiny.TEMPLATE


def test_longrope_trains_up_to_its_threshold_and_is_refused_by_name_beyond(project):
    start = families.save(project.folder / "start", "phi3", **families.LONGROPE)
    with pytest.raises(grpo.InputError, match=r"LongRoPE.* may reach 49 tokens.* add up to 48 at most"):
        project.train(SHORT | {"model.name": str(start), "data.max_prompt_tokens": 37})
    project.train({"data.max_prompt_tokens": 26, "rollout.max_new_tokens": 22})
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
