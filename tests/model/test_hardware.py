"""What is decided about the hardware, as far as a CPU can check it."""

import os
import subprocess
import sys

import pytest
import torch

from grpo import InputError
from grpo.model import hardware

# It prints the megabytes by which 600 more shapes grow the process.
MANY_SHAPES = """
import psutil, torch
from grpo.model import hardware

cpu = torch.device("cpu")
hardware.expect_changing_shapes(cpu)
tokens = torch.ones(900, 256, dtype=hardware.compute_dtype("auto", cpu))

def memory_after(lengths):
    for length in lengths:
        tokens[:length] @ tokens[:256]
    return psutil.Process().memory_info().rss / 1e6

before = memory_after(range(100, 300))
print(memory_after(range(300, 900)) - before)
"""


def test_a_cpu_does_not_keep_a_kernel_for_every_shape():
    """With bfloat16 instructions, the kernels of these shapes take over 400 MB. The limits need a new process."""
    env = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    grown = subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=env, timeout=100)
    assert float(grown) < 100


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
