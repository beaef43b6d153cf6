"""What is decided about a GPU, as far as a CPU can check it."""

import pytest
import torch

from grpo import InputError
from grpo.model import hardware


def test_a_gpu_that_torch_cannot_start_is_an_error_and_not_a_cpu(monkeypatch):
    """A CUDA build of torch answers so under a driver that is too old."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(InputError, match=r"Upgrade the NVIDIA driver.*too old \(found version 12020\)"):
        hardware.gpu_count()


@pytest.mark.parametrize(("own", "expected"), [(None, ["expandable_segments:True"]), ("max_split_size_mb:64", [])])
def test_a_gpu_gets_no_cudnn_attention_and_growing_segments_unless_the_user_has_chosen(monkeypatch, own, expected):
    settings = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", own)
    torch.backends.cuda.enable_cudnn_sdp(True)
    hardware.expect_changing_shapes(torch.device("cuda"))
    assert settings == expected
    assert not torch.backends.cuda.cudnn_sdp_enabled()
