"""Post-trains language models with asynchronous GRPO.

Only what `__all__` lists, here, in `rewards` and in `sandbox`, is public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from grpo.errors import InputError, RunError

if TYPE_CHECKING:
    from grpo.config.files import load_config
    from grpo.config.root import Config
    from grpo.orchestrator.lifecycle import Result, train, train_async

__version__ = "0.3.0"
__all__ = ["Config", "InputError", "Result", "RunError", "__version__", "load_config", "train", "train_async"]


def __getattr__(name: str) -> Any:
    """Imports a public name on its first use: worker processes import this package, and need none of them."""
    match name:
        case "Config" | "load_config":
            from grpo.config import files as module
        case "Result" | "train" | "train_async":
            from grpo.orchestrator import lifecycle as module  # type: ignore[no-redef]
        case "sandbox":
            return importlib.import_module("grpo.sandbox")
        case _:
            raise AttributeError(f"module 'grpo' has no attribute {name!r}")
    return getattr(module, name)
