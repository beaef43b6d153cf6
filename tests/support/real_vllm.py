"""Where the tests find a real vLLM."""

import os
import shutil
from pathlib import Path

_FOR_TESTS = Path(__file__).parents[2] / ".venv-vllm" / "bin" / "vllm"
PROGRAM = os.environ.get("GRPO_TEST_VLLM") or shutil.which(str(_FOR_TESTS)) or shutil.which("vllm")
# A small cache, and on a GPU room for the other tests.
ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1"}
