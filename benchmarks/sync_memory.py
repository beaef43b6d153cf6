"""Measures each rank's peak memory while the real command trains a random model and syncs it to a scripted server."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.canned_server import canned_server
from tests.support import tiny
from tests.support.forked import rank_environments
from tests.support.project import ENDLESS, ROOT, Project

SHAPE = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 32}
SETTINGS = ENDLESS | {"rollout.group_size": 8, "learner.groups_per_step": 1, "rollout.max_staleness": 0}
CASES = {"two ranks": (2, {}), "LoRA": (1, {"model.lora": {}})}
LAST_STEP = 3


def peaks(project, code, ranks, settings):
    """Returns each rank's largest resident size in GB, from the end of step 1 to the end of the last step."""
    command = [sys.executable, "-m", "grpo.main", "--config", project.configure(SETTINGS | settings)]
    with rank_environments(ranks) as environments, contextlib.ExitStack() as stack:
        processes, output = [], stack.enter_context((project.folder / "output").open("w"))
        for environment in environments:
            variables = os.environ | environment | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
            started = subprocess.Popen(command, cwd=project.folder, env=variables, stdout=output, stderr=output)
            stack.callback(started.wait, 60)
            stack.callback(started.kill)
            processes.append(psutil.Process(started.pid))
        largest, deadline = [0] * ranks, time.monotonic() + 900
        while (steps := len(project.metrics)) < LAST_STEP:
            assert time.monotonic() < deadline
            assert processes[0].status() != psutil.STATUS_ZOMBIE, project.output
            if steps:
                largest = [max(peak, p.memory_info().rss) for peak, p in zip(largest, processes, strict=True)]
            time.sleep(0.01)
    return ", ".join(f"{peak / 1e9:.2f}" for peak in largest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--code", type=Path, default=ROOT, help="another checkout, whose package to measure")
    parser.add_argument("--sync", nargs="+", default=["broadcast", "files"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save(Path(scratch, "model"), initializer_range=0.02, **SHAPE)
        print(f"The model takes {(model / 'model.safetensors').stat().st_size / 1e9:.2f} GB.")
        for name, (ranks, settings) in CASES.items():
            for sync in options.sync:
                (folder := Path(scratch, f"{ranks}-{sync}")).mkdir()
                with canned_server(model, median=0.01, sigma=0, tokens=6) as url:
                    served = {"generator.urls": [url], "generator.weight_sync": sync}
                    found = peaks(Project(folder, model), options.code, ranks, settings | served)
                    print(f"{name}, by {sync}: {found} GB")
