"""Lets vLLM's CPU build run its second model runner, which reports experts, in Triton's interpreter. That is slow.

That build turns down a Triton without a compiler for CPUs. Python loads this file at its start, from PYTHONPATH.
"""

import importlib.abc
import importlib.util
import sys


class AcceptingTriton(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "vllm.triton_utils.importing":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        run = spec.loader.exec_module

        def run_and_accept(module):
            run(module)
            module.HAS_TRITON = True

        spec.loader.exec_module = run_and_accept
        return spec


sys.meta_path.insert(0, AcceptingTriton())
