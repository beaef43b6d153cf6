"""Measures how soon a tiny model reaches a score, under each rollout.on_stale and learner.max_rollbacks.

The model, the sampling and the updates are real. Each step is stretched to a fixed time, as on a GPU, and each group
is held back for a log-normal time whose median is one step. Each of four prompts wants tokens from its own range.
"""

import argparse
import asyncio
import contextlib
import io
import json
import math
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median

STEP_SECONDS, STEPS, TARGET, WINDOW, SEEDS = 0.4, 120, 0.8, 5, range(5)
CASES = {
    "on_stale": [
        {"learner.lr": lr, "rollout.on_stale": on_stale} for lr in (3e-3, 1e-2) for on_stale in ("wait", "keep")
    ],
    "max_rollbacks": [
        {"learner.lr": lr, "learner.max_rollbacks": count} for lr in (3e-3, 3e-2, 0.3) for count in (0, None)
    ],
}


async def in_its_range(completion_ids, answer, sigma):
    await asyncio.sleep(STEP_SECONDS * random.lognormvariate(0, sigma))
    return [fmean((token - 4) // 64 == answer[0] for token in ids) for ids in completion_ids]


def as_on_a_gpu():
    """Lets the generator sample during a step, and has each step take a fixed time in which the CPU is free."""
    from grpo.orchestrator.loop import TrainingLoop

    take_step = TrainingLoop._step

    async def stretched(loop, source, batch):
        with source.engines.generator_may_run.opened():
            await asyncio.sleep(STEP_SECONDS)
            await take_step(loop, source, batch)

    TrainingLoop._step = stretched


class Reached(Exception):
    pass


def measure(settings, seed):
    """Returns the seconds and the steps until the mean reward of a few steps reaches the target, or infinity."""
    import torch

    import grpo
    from tests.support import tiny
    from tests.support.project import Project

    torch.set_num_threads(1)
    rewards, times, quiet = [], [], io.StringIO()

    def on_step(line):
        rewards.append(line["reward"])
        times.append(time.monotonic())
        if len(rewards) >= WINDOW and fmean(rewards[-WINDOW:]) >= TARGET:
            raise Reached

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        project = Project(Path(folder), tiny.save(Path(folder, "model")))
        rows = (json.dumps({"prompt": letter * 8, "answer": index}) for index, letter in enumerate("abcd"))
        Path(folder, "train.jsonl").write_text("\n".join(rows))
        reward = {"use": f"{__file__}:in_its_range", "args": {"sigma": 1.0}, "workers": 1, "timeout": 300}
        fixed = {"rewards": [reward], "learner.groups_per_step": 16, "rollout.group_size": 8, "learner.steps": STEPS}
        try:
            grpo.train(project.config(fixed | settings | {"run.seed": seed}), on_step=on_step)
        except Reached:
            return times[-1] - times[0], len(times)
        except grpo.RunError:  # the model has collapsed
            pass
    return math.inf, math.inf


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    cases = [case for name in parser.parse_args().settings for case in CASES[name]]
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn"), as_on_a_gpu) as pool:  # they mostly sleep
        runs = [[pool.submit(measure, case, seed) for seed in SEEDS] for case in cases]
        for case, futures in zip(cases, runs, strict=True):
            seconds, steps = zip(*(future.result() for future in futures), strict=True)
            reached = sum(map(math.isfinite, seconds))
            print(f"{case}: {median(seconds):.1f} s and {median(steps)} steps; {reached} of {len(SEEDS)} reach it")
