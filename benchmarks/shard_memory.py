"""Measures each gloo rank's peak memory while a random model is loaded and exported, and that of `grpo export`.

A figure is the growth of the kernel's high-water mark of the process's resident size, over its size before the model
was loaded. So a page of a mapped file counts while it is mapped, in every rank that has touched it. Pages that are
only in the kernel's file cache do not count. A tiny model goes through the same steps first, so that imports don't.
"""

import argparse
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from grpo.config import LearnerConfig, LoraConfig
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.export import export_checkpoint
from grpo.learner.policy import LearnerSettings, Policy
from grpo.model.source import Source
from grpo.storage import tensors
from grpo.supervisor.process import release_freed_memory
from tests.support import tiny
from tests.support.forked import CONTEXT, rank_environments

DENSE = {"kind": "llama", "vocab_size": 4096, "tie_word_embeddings": False, "num_key_value_heads": 4}
SMALL = DENSE | {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 24, "num_hidden_layers": 12}
LARGE = DENSE | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 24}
EXPERTS = SMALL | {"kind": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
CASES = {"small": (SMALL, None), "large": (LARGE, None), "experts": (EXPERTS, None), "lora": (LARGE, LoraConfig())}
DTYPE = torch.bfloat16


class Meter:
    """Finds how far this process's resident size has risen above what it was at the start."""

    def __init__(self):
        release_freed_memory()
        self._start = self._bytes("VmRSS")
        self.peak()

    def peak(self):
        """Returns the most since the last call."""
        most = self._bytes("VmHWM") - self._start
        Path("/proc/self/clear_refs").write_text("5")
        return most

    def _bytes(self, name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def save_random(folder, shape):
    model = tiny.model(**shape, initializer_range=0.02).to(DTYPE)
    model.save_pretrained(folder / "start")
    tiny.tokenizer().save_pretrained(folder / "start")
    return folder


def settings_with(lora):
    return LearnerSettings(LearnerConfig(), 64, 32, lora=lora)


def load_and_export(ranks, folder, lora):
    """Returns this rank's figures, and leaves an export and a checkpoint in the folder."""
    source = Source.open(str(folder / "start"))
    meter = Meter()
    policy = Policy(source, settings_with(lora), torch.device("cpu"), DTYPE, ranks)
    found = {"loading": meter.peak()}
    left = []

    def leave():
        left.append(True)

    ranks.register(leave)
    if ranks.rank == 0:
        policy.export(folder / "by the ranks")
        ranks.all(leave)
    while not left:
        ranks.run_next_command("learner")
    found["exporting"] = meter.peak()
    found["share"] = sum(parameter.to_local().nbytes for parameter in policy.root.parameters())
    found["layer"] = sum(parameter.numel() * parameter.itemsize for parameter in policy.root.layers[0].parameters())
    masters = {name: weight.master.detach() for name, weight in policy.trained.items()}
    tensors.save(folder / "checkpoint", masters, {}, ranks.groups["disk"])
    return found


def on_a_rank(environment, folders, lora):
    os.environ.update(environment)
    torch.set_num_threads(1)
    ranks, _ = Ranks.join(100)
    return [load_and_export(ranks, folder, lora) for folder in folders][-1]


def export_alone(folders, lora):
    for folder in folders:
        source = Source.open(str(folder / "start"))
        meter = Meter()
        export_checkpoint(folder / "checkpoint", source, settings_with(lora), DTYPE, folder / "alone")
    return meter.peak()


def measure(scratch, shape, lora=None, size=4):
    """Returns each rank's figures, and the peak of `grpo export`. The files are in the folder `measured`."""
    warming = shape | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 260}
    folders = [save_random(scratch / "warming", warming | {"num_attention_heads": 4})]
    folders.append(save_random(scratch / "measured", shape))
    with rank_environments(size) as environments, ProcessPoolExecutor(size, CONTEXT) as pool:
        running = [pool.submit(on_a_rank, environment, folders, lora) for environment in environments]
        by_rank = [one.result(170) for one in running]
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return by_rank, pool.submit(export_alone, folders, lora).result(170)


def show(name, file_bytes, by_rank, alone):
    def megabytes(key):
        return ", ".join(f"{found[key] / 1e6:.0f}" for found in by_rank)

    share = by_rank[0]["share"] / 1e6
    layer = by_rank[0]["layer"] / 1e6
    print(f"{name}: a file of {file_bytes / 1e6:.0f} MB; a share of {share:.0f} MB, and a layer of {layer:.0f} MB")
    print(f"  loading: {megabytes('loading')} MB; exporting: {megabytes('exporting')} MB")
    print(f"  grpo export: {alone / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    transformers.logging.disable_progress_bar()
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as scratch:
            by_rank, alone = measure(Path(scratch), *CASES[name])
            show(name, Path(scratch, "measured", "start", "model.safetensors").stat().st_size, by_rank, alone)
