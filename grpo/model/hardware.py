"""What the device decides, in one place."""

import torch


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def compute_dtype(setting: str, device: torch.device) -> torch.dtype:
    if setting == "auto":
        return torch.bfloat16 if _has_bfloat16_instructions(device) else torch.float32
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[setting]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _has_bfloat16_instructions(device: torch.device) -> bool:
    """Emulated, bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # oneDNN does the multiplying; its own test also honours a cap set by ONEDNN_MAX_CPU_ISA.
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
