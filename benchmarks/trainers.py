"""Runs our command or TRL's GRPOTrainer until it has taken enough steps, and watches its memory."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# TRL is fastest with tcmalloc. Our command runs as users get it, and tunes glibc's allocator by itself.
TCMALLOC = {"LD_PRELOAD": "libtcmalloc_minimal.so.4", "TCMALLOC_RELEASE_RATE": "0"}
MOST_SECONDS = 3600


@dataclass
class Observed:
    """Holds what a trainer has reported so far."""

    steps: list[dict]
    scores: dict[int, float]  # on held-out prompts, by step
    peak_gb: float = 0.0  # of all its processes
    groups: dict[int, list[list[dict]]] | None = None  # the episodes that we have trained on, by step and group


def ours(config, enough, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")

        def read():
            scores = {line["step"]: line["reward"] for line in _lines(run / "eval.jsonl")}
            return Observed(_lines(run / "metrics.jsonl"), scores)

        command = [sys.executable, "-m", "grpo.main", "--config", config, f"run.dir={run}", "learner.steps=1000"]
        observed = _observe([*command, *overrides], {}, Path(folder, "output"), read, enough)
        observed.groups = {line["step"]: _trained_groups(run, line["step"]) for line in observed.steps}
    return observed


def trl(python, enough, *arguments):
    """Takes the Python of an environment that has TRL, and the arguments of trl_peer.py."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")

        def read():
            steps = _lines(output, marked="STEP")
            lines = [*_lines(output, marked="START"), *steps]
            return Observed(steps, {line["step"]: line["score"] for line in lines if "score" in line})

        return _observe([python, "-u", HERE / "trl_peer.py", *arguments], TCMALLOC, output, read, enough)


def _observe(command, variables, output, read, enough):
    environment = os.environ | variables | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    deadline = time.monotonic() + MOST_SECONDS
    peak = 0
    with output.open("w") as file:
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=file, stderr=subprocess.STDOUT)
    try:
        while not enough(observed := read()):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(output.read_text()[-3000:])
            time.sleep(0.5)
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()
    observed.peak_gb = peak / 1e9
    return observed


def _lines(file, marked=""):
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line.removeprefix(marked)) for line in whole_lines if line.startswith(marked)]


def _trained_groups(run, step):
    by_group = {}
    for episode in _lines(run / "episodes" / f"step-{step:06}.jsonl"):
        if episode["fate"] == "trained":
            by_group.setdefault(episode["group_id"], []).append(episode)
    return list(by_group.values())
