"""Exports as transformers 4 reads them, and adapters that change their base's embeddings."""

import json

import peft
import pytest
import torch
import transformers

from grpo.config import LoraConfig
from grpo.model.other_readers import write_config
from grpo.model.saving import save_model, save_tokenizer
from grpo.model.source import Source
from grpo.model.weights import WeightStream
from tests.learner.test_supervised_and_distilled import learner_with
from tests.support import families, naive, tiny

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
TOKENS = torch.tensor([[5, 6, tiny.VOCABULARY, tiny.VOCABULARY + 1, 7]])


def exported(original, folder):
    source = Source.open(str(original))
    save_model(WeightStream.of(source.load(torch.bfloat16)), source, folder)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {"rope_theta": 5e5}, {"rope_theta": 5e5, "rope_scaling": None, "torch_dtype": "bfloat16"}),
        ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e6}}, {"rope_theta": 1e6, "rope_scaling": YARN}),
        ("qwen3_moe", {}, {"num_experts": 4}),
        ("granitemoehybrid", {}, {"layer_types": ["mamba", "attention"]}),
        (
            "gemma3",
            {"rope_theta": 2e6, "rope_local_base_freq": 2e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            {"rope_theta": 2e6, "rope_local_base_freq": 2e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("qwen3_vl", {}, {"rope_scaling": {"rope_type": "default", "mrope_section": [8, 4, 4]}}),
        ("mistral3", {}, {"tie_word_embeddings": False, "torch_dtype": "bfloat16"}),
        (
            "phi3",
            families.LONGROPE,
            {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16}},
        ),
    ],
)
def test_an_exported_config_has_the_keys_that_transformers_4_reads(tmp_path, family, changes, expected):
    original = families.save(tmp_path / "in", family, **json.loads(json.dumps(changes)))
    settings = exported(original, tmp_path / "out")
    of_the_text = settings.get("text_config", settings)
    assert {key: of_the_text[key] for key in expected} == expected


@pytest.mark.parametrize("family", families.FAMILIES)
def test_those_keys_change_nothing_for_transformers_5(tmp_path, family):
    model = families.model(family)
    model.config.save_pretrained(tmp_path)
    before = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config().to_dict()
    write_config(model, (tmp_path / "config.json").read_bytes(), tmp_path)
    after = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config().to_dict()
    changed = {key for key in before if after[key] != before[key]}
    assert changed <= {"architectures", "dtype"}


def test_a_config_of_transformers_4_stays_in_its_form(tmp_path):
    file = tiny.save(tmp_path / "in") / "config.json"
    settings = json.loads(file.read_text()) | {"rope_theta": 500000, "auto_map": {"AutoConfig": "gone.Config"}}
    del settings["rope_parameters"]
    file.write_text(json.dumps(settings))
    written = exported(tmp_path / "in", tmp_path / "out")
    assert written["rope_theta"] == 500000
    assert not written.keys() & {"rope_parameters", "auto_map"}


def test_an_exported_tokenizer_has_the_keys_that_transformers_4_reads(tmp_path):
    tokenizer = tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": tiny.TEMPLATE + " "})
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|end|>"]})
    tokenizer.save_pretrained(tiny.save(tmp_path / "in"))
    save_tokenizer(Source.open(str(tmp_path / "in")), tmp_path / "out", "Be brief.")
    settings = json.loads((tmp_path / "out" / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<|end|>"]
    assert "extra_special_tokens" not in settings
    assert (settings["add_bos_token"], settings["add_eos_token"]) == (True, False)
    assert ["Be brief." in named["template"] for named in settings["chat_template"]] == [True, True]
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert again.encode("a<|end|>") == tokenizer.encode("a<|end|>")
    assert again.all_special_tokens == tokenizer.all_special_tokens
    assert "Be brief." in again.apply_chat_template([{"role": "user", "content": "Q"}], tokenize=False)


def test_an_exported_tokenizer_names_its_image_token_as_transformers_4_wants_it(tmp_path):
    folder = tiny.save(tmp_path / "in")
    named = {"image_token": "<|assistant|>"}
    transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named).save_pretrained(folder)
    save_tokenizer(Source.open(str(folder)), tmp_path / "out", None)
    assert json.loads((tmp_path / "out" / "tokenizer_config.json").read_text())["extra_special_tokens"] == named
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").image_token == "<|assistant|>"


@torch.no_grad()
def adapter_with_two_tokens(folder, tied=True, **options):
    """Saves it as peft does, and returns its logits."""
    base = tiny.save(folder / "base", tie_word_embeddings=tied)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"])
    model = naive.load(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"target_modules": ["q_proj"], "r": 2} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    tokenizer.save_pretrained(folder / "adapter")
    return model(TOKENS).logits


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [tiny.VOCABULARY, tiny.VOCABULARY + 1]},
    ],
)
def test_an_adapter_with_added_tokens_computes_as_it_did_and_so_does_its_export(tmp_path, tied, options):
    expected = adapter_with_two_tokens(tmp_path, tied, **options)
    source = Source.open(str(tmp_path / "adapter"))
    model = source.load(torch.float32)
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=0)

    def shapes(one):
        return {name: parameter.shape for name, parameter in one.named_parameters()}

    assert shapes(source.skeleton(torch.float32)) == shapes(model)
    save_model(WeightStream.of(model), source, tmp_path / "out")
    torch.testing.assert_close(naive.load(tmp_path / "out")(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_new_adapter_keeps_the_added_tokens_of_the_one_that_it_started_from(tmp_path):
    expected = adapter_with_two_tokens(tmp_path)
    learner_with(tmp_path / "adapter", LoraConfig(rank=2)).policy.export_adapter(tmp_path / "new")
    source = Source.open(str(tmp_path / "new"))
    assert source.tokenizer.encode("<b>")[-1] == tiny.VOCABULARY + 1
    torch.testing.assert_close(source.load(torch.float32)(TOKENS).logits, expected, atol=1e-4, rtol=0)
