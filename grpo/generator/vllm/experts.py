"""Reads the experts that vLLM chose, and says when a server can report them.

A reply has them for each token of the prompt and of the completion but the last, which the model has not read. Tokens
from the prefix cache have those that they were first computed with. A stream has them all in its last event.
"""

import io
import os
from collections.abc import Mapping

import numpy as np

from grpo.generator.protocol import Request

FLAG = "--enable-return-routed-experts"
# With any of these, vLLM may refuse to start with that flag.
_OTHER_KERNELS_OR_RUNNERS = (
    "--no-enable-prefix-caching",
    "--quantization",
    "-q",
    "--speculative-config",
    "-sc",
    "--kv-transfer-config",
    "--enable-dbo",
)
_OTHER_PARALLELISM = (
    "--pipeline-parallel-size",
    "-pp",
    "--decode-context-parallel-size",
    "-dcp",
    "--prefill-context-parallel-size",
    "-pcp",
)


def can_report(users_flags: Mapping[str, str], has_gpus: bool) -> bool:
    """Says whether a server would start with `FLAG`. Only vLLM's second model runner has it, which needs Triton."""
    names = {flag.partition(".")[0] for flag in users_flags}  # a key of a flag's JSON may follow a dot
    is_parallel = any(users_flags.get(flag, "1") != "1" for flag in _OTHER_PARALLELISM)
    has_the_runner = has_gpus and os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0"
    return has_the_runner and not is_parallel and names.isdisjoint(_OTHER_KERNELS_OR_RUNNERS)


def not_reported(url: str) -> str:
    return (
        f"The server at {url} does not report which experts it chose, so the learner chooses its own. That takes "
        f"vLLM on a GPU, with {FLAG}, and for streams --enable-scale-out; see docs/reference/experts.md. "
        "To train like this without the warning, set learner.replay_experts=false."
    )


def first_wanted(request: Request) -> int:
    """Returns the place of the first token whose experts the episode lacks. It may be the last turn's last."""
    return 0 if request.media else max(request.recorded - 1, 0)


def entries_in(reported: bytes, request: Request) -> list[bytes]:
    """Returns an entry for each token of the prompt and the completion, from an array in numpy's format."""
    shape = request.routing
    assert shape
    try:
        chosen = np.lib.format.read_array(io.BytesIO(reported), allow_pickle=False)  # [tokens, layers, used]
    except ValueError as error:
        raise ValueError(f"routed experts that are no array ({error})") from error
    if chosen.dtype.kind not in "iu" or chosen.shape[1:] != (shape.layers, shape.used):
        raise ValueError(f"routed experts as {chosen.dtype} {chosen.shape}, for {shape.layers} layers of {shape.used}")
    if chosen.size and not 0 <= chosen.min() <= chosen.max() < shape.experts:
        raise ValueError(f"a routed expert that is not among the model's {shape.experts}")
    return [b""] * (first_wanted(request) + 1) + shape.entries(chosen)
