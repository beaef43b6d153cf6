import json

import pytest
import torch
import transformers

from grpo import InputError
from grpo.model.source import Source
from tests.support import tiny


def test_stop_ids_come_from_the_tokenizer_and_both_configs(tmp_path):
    assert Source.open(str(tiny.save(tmp_path, eos_token_id=[7, 8]))).stop_ids == {tiny.EOS, tiny.END_OF_TURN, 7, 8}


def test_the_padding_token_of_a_config_gets_no_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    path = tiny.save(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token_id": 128002, "bos_token_id": 128000}))
    Source.open(str(tmp_path))
    assert ("bos_token_id must be" in caplog.text, "pad_token_id must be" in caplog.text) == (True, False)


def test_inconsistent_sampling_defaults_do_not_keep_a_model_from_being_saved(tmp_path):
    (tiny.save(tmp_path) / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "eos_token_id": 9}))
    Source.open(str(tmp_path)).load(torch.float32).save_pretrained(tmp_path / "out")
    assert 9 in transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", "cut", "can't load"),
        ("config.json", '{"model_type": "t5"}', "Name a causal language model"),
        ("config.json", {"num_hidden_layers": 3}, "lacks 9 of its weights"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "is quantized.*dequantized to bfloat16"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(tmp_path, file, content, message):
    path = tiny.save(tmp_path) / file
    path.write_text(content if isinstance(content, str) else json.dumps(json.loads(path.read_text()) | content))
    with pytest.raises(InputError, match=f"model.name: .*{message}"):
        Source.open(str(tmp_path)).load(torch.float32)


def test_completions_must_fit_the_context(project):
    with pytest.raises(InputError, match=r"512 tokens and a prompt don't fit the model's context of 512. Lower it"):
        project.train({"rollout.max_new_tokens": 512})
