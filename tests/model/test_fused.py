import pytest
import torch

from grpo.model.fused import fuse_norms
from tests.support import tiny


@pytest.mark.parametrize(("kind", "fused"), [("llama", 5), ("qwen3", 9), ("gemma2", 0)])
def test_plain_norms_become_torchs_own_and_the_logits_stay(kind, fused):
    model = tiny.model(kind)
    ids = torch.arange(20)[None]
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.normal_()
    expected = model(ids).logits
    fuse_norms(model)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(model(ids).logits, expected)
    assert [event.name for event in profile.events()].count("aten::rms_norm") == fused
