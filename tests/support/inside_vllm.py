"""For vLLM's own Python: loads weights into each of several models through the plug-in, and samples from it.

It reads a list of cases from the JSON file that it is given, and writes each one's outcome beside its model. A server
for each would spend most of its time on imports, so each engine runs in a process that is forked from this one.
"""

import functools
import json
import multiprocessing
import sys
from collections import Counter
from pathlib import Path

sys.path.pop(0)  # the files beside this one must not shadow vLLM's dependencies

ENGINE = {
    "dtype": "float32",
    "max_model_len": 64,
    "max_num_seqs": 4,
    "enforce_eager": True,
    "enable_chunked_prefill": False,
    "enable_prefix_caching": False,
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "generation_config": "vllm",
    "worker_extension_cls": "grpo_vllm.Worker",
}


def count_loads_of_experts():
    """Returns a counter of the calls of vLLM's loader of experts, by the number of dimensions that it is given."""
    calls = Counter()
    loader = RoutedExperts.weight_loader

    @functools.wraps(loader)
    def counting(self, param, loaded_weight, *args, **kwargs):
        calls[loaded_weight.ndim] += 1
        return loader(self, param, loaded_weight, *args, **kwargs)

    RoutedExperts.weight_loader = counting
    return calls


def run(case):
    calls = count_loads_of_experts()
    engine = LLM(case["model"], **ENGINE | case["engine"])
    calls.clear()
    reports = [engine.collective_rpc("grpo_load", kwargs=load) for load in case["loads"]]
    sampling = SamplingParams(n=2, max_tokens=16, logprobs=0, seed=0, ignore_eos=True, detokenize=False)
    (reply,) = engine.generate({"prompt_token_ids": case["prompt"]}, sampling, use_tqdm=False)
    completions = [
        {
            "token_ids": list(one.token_ids),
            "logprobs": [top[token].logprob for token, top in zip(one.token_ids, one.logprobs, strict=True)],
        }
        for one in reply.outputs
    ]
    outcome = {"reports": reports, "completions": completions, "loads_of_experts": calls}
    Path(case["model"], "outcome.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    import vllm.v1.worker.cpu_worker  # noqa: F401 (once, and not in each fork)
    from vllm import LLM, SamplingParams
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    for case in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.get_context("fork").Process(target=run, args=(case,))
        process.start()
        process.join()
