"""Measures the steps that the learner loses to a checkpoint which takes five steps to write."""

import contextlib
import io
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.canned_server import canned_server
from benchmarks.learner_busy import STEP_SECONDS, as_on_a_gpu
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.storage import tensors
from tests.support import tiny
from tests.support.project import Project

EVERY, CHECKPOINTS = 10, 3
save = tensors.save


def on_a_slow_disk(*arguments):
    time.sleep(5 * STEP_SECONDS)
    save(*arguments)


if __name__ == "__main__":
    torch.set_num_threads(1)
    PolicyTrainer.backward, tensors.save = as_on_a_gpu, on_a_slow_disk
    settings = {"checkpoint.every": EVERY, "learner.steps": EVERY * (CHECKPOINTS + 1), "learner.lr": 1e-6}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        project = Project(Path(folder), model := tiny.save(Path(folder, "model")))
        with canned_server(model, 0.01, 0, tokens=2) as url:
            project.train(settings | {"generator.urls": [url], "rollout.group_size": 8, "rollout.max_new_tokens": 2})
        seconds = [line["step_seconds"] for line in project.metrics]
    usual = median(seconds[2:EVERY])
    lost = [sum(seconds[start : start + EVERY]) / usual - EVERY for start in range(EVERY, len(seconds), EVERY)]
    print(f"A step takes {usual:.2f} s. Each checkpoint cost {', '.join(f'{steps:.2f}' for steps in lost)} steps.")
