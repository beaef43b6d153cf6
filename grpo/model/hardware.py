"""Finds out what the hardware can do, and sets torch up for it."""

import logging
import os
from pathlib import Path

import torch

from grpo.errors import InputError, shorten

log = logging.getLogger(__name__)

_KEPT_CPU_KERNELS = 96  # enough for the shapes of one pass, so that its layers share their kernels


def gpu_count() -> int:
    """Returns the number of visible GPUs, and refuses to pass over any that torch can't use."""
    # The count comes from the driver's management library, which answers even where CUDA can't start.
    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            raise InputError(
                f"There is a GPU, but torch {torch.__version__} can't start CUDA {torch.version.cuda}. Upgrade the "
                "NVIDIA driver, or install a torch built for an older CUDA. To train on the CPU, set "
                f"CUDA_VISIBLE_DEVICES to nothing. torch says: {shorten(str(error).partition('. ')[0], 300)}."
            ) from error
    if not torch.version.cuda and Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        log.warning("This machine has an NVIDIA driver, but torch %s is built without CUDA.", torch.__version__)
    return count


def expect_changing_shapes(device: torch.device) -> None:
    """Sets torch up, for the whole process, for batches of which hardly two have the same shape."""
    if device.type == "cpu":
        # oneDNN and torch's wrapper of it each keep the kernels of 1,024 shapes, which come to a gigabyte.
        # They read these variables at the first matrix product.
        for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(variable, str(_KEPT_CPU_KERNELS))
    if device.type != "cuda":
        return
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each new shape
    # Segments that can grow don't fragment. This is not set in the environment, which vLLM's servers would inherit.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def compute_dtype(setting: str, device: torch.device) -> torch.dtype:
    if setting == "auto":
        return torch.bfloat16 if _has_bfloat16_instructions(device) else torch.float32
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[setting]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _has_bfloat16_instructions(device: torch.device) -> bool:
    """Says whether bfloat16 is worth using. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # oneDNN does the multiplying; its own test also honours a cap set by ONEDNN_MAX_CPU_ISA.
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
