"""Measures the learner's busy share in a whole run, against a server whose median latency is one learner step."""

import contextlib
import io
import itertools
import math
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median

import torch

from benchmarks.canned_server import canned_server
from grpo.learner.policy_trainer import PolicyTrainer
from tests.support import tiny
from tests.support.project import Project

STEP_SECONDS, GROUPS, SEEDS = 0.5, 16, range(3)
CASES = list(itertools.product(("keep", "wait"), (1.0, 0.5), (2, 3)))  # on_stale, sigma, max_staleness
STEPS = {"keep": 150, "wait": 60}
EDGE = 8  # steps left out at either end, where the pipeline fills and drains
backward = PolicyTrainer.backward


def as_on_a_gpu(self, groups):
    """The real step of a tiny model, stretched to a fixed time in which the CPU is free."""
    end = time.monotonic() + STEP_SECONDS
    metrics = backward(self, groups)
    time.sleep(max(end - time.monotonic(), 0))
    return metrics


def measure(on_stale, sigma, staleness, seed):
    """Returns the busy share, the mean and largest staleness, and the trained groups' latency over the server's."""
    torch.set_num_threads(1)
    PolicyTrainer.backward, quiet = as_on_a_gpu, io.StringIO()
    settings = {"learner.groups_per_step": GROUPS, "rollout.group_size": 8, "rollout.max_new_tokens": 2}
    settings |= {"rollout.on_stale": on_stale, "rollout.max_staleness": staleness}
    settings |= {"learner.lr": 1e-6, "learner.steps": STEPS[on_stale] + 2 * EDGE}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        project = Project(Path(folder), model := tiny.save(Path(folder, "model")))
        with canned_server(model, STEP_SECONDS, sigma, tokens=2, seed=seed) as url:
            project.train(settings | {"generator.urls": [url]})
        steady, episodes = project.metrics[EDGE:-EDGE], project.episodes
    trained = {episode["group_id"] for episode in episodes if episode["fate"] == "trained"}
    assert trained == set(range(GROUPS * settings["learner.steps"])), "a group was dropped"
    busy = sum(line["learner_busy"] * line["step_seconds"] for line in steady)
    return (
        busy / sum(line["step_seconds"] for line in steady),
        fmean(line["staleness_mean"] for line in steady),
        max(line["staleness_max"] for line in steady),
        fmean(line["generation_seconds"] for line in steady) / (STEP_SECONDS * math.exp(sigma**2 / 2)),
    )


if __name__ == "__main__":
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:  # they mostly sleep
        runs = {case: [pool.submit(measure, *case, seed) for seed in SEEDS] for case in CASES}
        for (on_stale, sigma, staleness), futures in runs.items():
            busy, mean, largest, latency = map(median, zip(*(future.result() for future in futures), strict=True))
            print(
                f"{on_stale}, sigma {sigma}, max_staleness {staleness}: busy {busy:.0%}; staleness {mean:.1f}, at most "
                f"{largest}; the trained groups' mean latency is {latency:.2f} of the server's"
            )
