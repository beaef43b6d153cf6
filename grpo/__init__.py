"""Asynchronous GRPO post-training for language models. What `__all__` lists here and in
`grpo.rewards` is public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpo.config import Config
    from grpo.config.files import load_config
    from grpo.errors import InputError, RunError
    from grpo.orchestrator.lifecycle import Result, train, train_async

__version__ = "0.1.0"
__all__ = ["Config", "InputError", "Result", "RunError", "__version__", "load_config", "train", "train_async"]

# Imported on first use: reward workers and vLLM's workers import this package, and need none of it.
_MODULE_OF = {
    "Config": "config",
    "load_config": "config.files",
    "InputError": "errors",
    "RunError": "errors",
    "Result": "orchestrator.lifecycle",
    "train": "orchestrator.lifecycle",
    "train_async": "orchestrator.lifecycle",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'grpo' has no attribute {name!r}")
    return getattr(import_module(f"grpo.{_MODULE_OF[name]}"), name)
