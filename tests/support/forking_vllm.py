"""The `vllm` command, for vLLM's own Python, with its engine and its worker forked.

On a CPU, vLLM spawns those two, and a third process to inspect the model. Each then imports all of vLLM again, which
is most of the time that a start takes. The server that the tests share is started by the real command.
"""

import multiprocessing
import sys

sys.path.pop(0)  # the files beside this one must not shadow vLLM's dependencies

if __name__ == "__main__":
    from vllm.utils import system_utils

    system_utils.get_mp_context = lambda: multiprocessing.get_context("fork")  # before other modules import it

    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    main()
