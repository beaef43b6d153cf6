"""The learner's busy share in a whole run, against a server whose median latency is one learner step."""

import contextlib
import io
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.canned_server import canned_server
from grpo.learner.learner import Learner
from tests.support import tiny
from tests.support.project import Project

STEP_SECONDS, STALENESS, SIGMAS = 0.5, range(9), (0.3, 0.5, 1.0)
WARM_UP = 3
backward = Learner.backward


def as_on_a_gpu(self, groups):
    """The real step of a tiny model, stretched to a fixed time in which the CPU is free."""
    end = time.monotonic() + STEP_SECONDS
    metrics = backward(self, groups)
    time.sleep(max(end - time.monotonic(), 0))
    return metrics


def busy_shares(sigma):
    torch.set_num_threads(1)
    Learner.backward, shares = as_on_a_gpu, []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        project = Project(Path(folder), model := tiny.save(Path(folder, "model")))
        settings = {"learner.groups_per_step": 16, "rollout.group_size": 8, "rollout.max_new_tokens": 2}
        with canned_server(model, STEP_SECONDS, sigma, tokens=2) as url, contextlib.redirect_stderr(io.StringIO()):
            for staleness in STALENESS:
                project.run_dir, steps = Path(folder, str(staleness)), {0: 10, 2: 60}.get(staleness, 20)
                settings |= {"generator.urls": [url], "run.dir": str(project.run_dir), "learner.lr": 1e-6}
                project.train(settings | {"rollout.max_staleness": staleness, "learner.steps": WARM_UP + steps})
                steady = project.metrics[WARM_UP:]
                busy = sum(line["learner_busy"] * line["step_seconds"] for line in steady)
                shares.append(busy / sum(line["step_seconds"] for line in steady))
    return shares


if __name__ == "__main__":
    print("max_staleness", *(f"{staleness:>4}" for staleness in STALENESS))
    with ProcessPoolExecutor(len(SIGMAS), multiprocessing.get_context("spawn")) as pool:  # they mostly sleep
        for sigma, shares in zip(SIGMAS, pool.map(busy_shares, SIGMAS), strict=True):
            print(f"sigma {sigma:<7}", *(f"{share:4.0%}" for share in shares))
