"""Where the tests find a real vLLM."""

import os
from pathlib import Path

_FOR_TESTS = Path(__file__).parents[2] / ".venv-vllm"
PROGRAM = os.environ.get("GRPO_TEST_VLLM") or ((_FOR_TESTS / "installed").exists() and str(_FOR_TESTS / "bin" / "vllm"))
ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1"}
