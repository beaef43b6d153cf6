"""Runs that start from an adapter, or from a base model and a template."""

import json

import peft
import pytest
import torch

import grpo
from grpo.model.source import Source
from tests.support import naive, tiny
from tests.support.project import reward

SHORT = {"learner.steps": 2, "rollout.max_staleness": 0}


def save_adapter(base, folder, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options
    )
    (model := peft.get_peft_model(naive.load(base), config)).save_pretrained(folder)
    return model.merge_and_unload().state_dict()


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_an_adapter_is_loaded_with_its_base(tiny_model, tmp_path, options):
    expected = save_adapter(tiny_model, tmp_path, **options)
    loaded = Source.open(str(tmp_path)).load(torch.float32)
    torch.testing.assert_close(loaded.state_dict(), expected)
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_training_goes_on_from_an_adapter_and_the_new_adapter_holds_both(project, tiny_model):
    start = save_adapter(tiny_model, project.folder / "sft", use_rslora=True)
    project.train(SHORT | {"model.name": "sft", "model.lora": {"rank": 4, "targets": ["q_proj", "v_proj"]}})
    project.train({"learner.steps": 3})
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
    trained = naive.load(project.run_dir / "model").state_dict()
    changed = {name.split(".")[-2] for name in start if not torch.allclose(trained[name], start[name], atol=1e-6)}
    assert changed == {"q_proj", "v_proj"}
    joined = peft.PeftModel.from_pretrained(naive.load(tiny_model), project.run_dir / "adapter")
    torch.testing.assert_close(joined.merge_and_unload().state_dict(), trained)


@pytest.mark.parametrize(
    ("base", "message"),
    [("/nowhere/base", "/nowhere/base, the base of the adapter"), (None, "base_model_name_or_path")],
)
def test_an_adapter_whose_base_is_not_found(tiny_model, tmp_path, base, message):
    save_adapter(tiny_model, tmp_path)
    config = json.loads((file := tmp_path / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": base}))
    with pytest.raises(grpo.InputError, match=message):
        Source.open(str(tmp_path))


def test_an_adapter_for_another_shape_is_refused(tiny_model, tmp_path):
    save_adapter(tiny.save(tmp_path / "deep", num_hidden_layers=3), tmp_path / "adapter")
    tiny.save(tmp_path / "deep")
    with pytest.raises(grpo.InputError, match="don't match its base's layers"):
        Source.open(str(tmp_path / "adapter")).load(torch.float32)


def test_a_base_model_learns_to_chat_and_is_exported_with_its_template_and_stop(project):
    tiny.model().save_pretrained(project.folder / "base")
    tiny.tokenizer(None).save_pretrained(project.folder / "base")
    (template := project.folder / "chat.jinja").write_text(tiny.TEMPLATE)
    settings = {"model.name": "base", "model.chat_template": "chat.jinja", "rewards": [reward("low_ids")]}
    project.train(SHORT | settings | {"rollout.max_new_tokens": 200, "rollout.group_size": 8, "run.save_tokens": True})
    completions = [episode["completion_ids"] for episode in project.episodes]
    assert any(ids[-1] == tiny.END_OF_TURN for ids in completions)
    assert not any(tiny.END_OF_TURN in ids[:-1] for ids in completions)
    assert (project.run_dir / "model" / "chat_template.jinja").read_text() == tiny.TEMPLATE
    assert naive.load(project.run_dir / "model").generation_config.eos_token_id == [tiny.EOS, tiny.END_OF_TURN]
    template.write_text(tiny.TEMPLATE + " ")
    with pytest.raises(grpo.InputError, match=r"model\.chat_template"):
        project.train({"learner.steps": 3})
