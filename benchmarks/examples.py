"""Trains each example on three seeds, prints its scores, and draws its curve.svg. It needs matplotlib.

A run that has finished in --runs is not trained again.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median

from matplotlib import pyplot

from tests.support.project import ROOT, read_lines

EXAMPLES = sorted(config.stem for config in ROOT.glob("examples/*/*.yaml"))
METRICS = {"maths": "last_number", "distillation": "last_number"}


def train(name, seed, runs):
    folder = runs / f"{name}-{seed}"
    if not (folder / "model").exists():
        settings = [f"run.dir={folder}", f"run.seed={seed}", "generator.backend=transformers"]
        subprocess.run([sys.executable, "-m", "grpo.main", "--config", name, *settings], check=True, timeout=3600)
    return read_lines(folder / "metrics.jsonl"), read_lines(folder / "eval.jsonl")


def score(name, line):
    return line["rewards"][METRICS[name]] if name in METRICS else line["reward"]


def curves(name, metrics):
    """Returns what to draw of one run, by title."""
    tasks = dict.fromkeys(task for line in metrics for task in line["tasks"])
    if len(tasks) > 1:
        return {f"reward: {task}": [line["tasks"].get(task, {}).get("reward") for line in metrics] for task in tasks}
    found = {METRICS.get(name, "reward"): [score(name, line) for line in metrics]}
    return found | ({"teacher_kl": [line["teacher_kl"] for line in metrics]} if "teacher_kl" in metrics[0] else {})


def gains(name, metrics, evaluations):
    """Returns each held-out set's score before and after, or without one the reward at either end of the run."""
    if not evaluations:
        rewards = [line["reward"] for line in metrics]
        return {"first 3 and last 5 steps": (fmean(rewards[:3]), fmean(rewards[-5:]))}
    before = {line["set"]: score(name, line) for line in evaluations if line["step"] == 0}
    return {line["set"]: (before[line["set"]], score(name, line)) for line in evaluations}


def draw(name, seeds):
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": name}
    figure, (charts,) = pyplot.subplots(1, len(seeds[0]), figsize=(4 * len(seeds[0]), 2.4), squeeze=False)
    for chart, title in zip(charts, seeds[0], strict=True):
        values = [seed[title] for seed in seeds]
        steps = range(1, len(values[0]) + 1)
        for one in values:
            chart.plot(steps, one, color="lightgray")
        chart.plot(
            steps,
            list(map(median, zip(*values, strict=True))),
            label=f"median of {len(seeds)} seeds" if len(seeds) > 1 else "seed 0",
        )
        chart.set(title=title, xlabel="step")
        chart.locator_params(axis="x", integer=True)
        chart.legend(frameon=False)
    figure.savefig(ROOT / "examples" / name / "curve.svg", bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=EXAMPLES, help=f"of {', '.join(EXAMPLES)}")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "examples")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for name in options.names:
        runs = [train(name, seed, options.runs) for seed in range(options.seeds)]
        draw(name, [curves(name, metrics) for metrics, _ in runs])
        results = [gains(name, *run) for run in runs]
        for key in results[0]:
            pairs = [result[key] for result in results]
            *each, middle = (f"{a:.2f} → {b:.2f}" for a, b in [*pairs, map(median, zip(*pairs, strict=True))])
            print(f"== {name}, {key}: {', '.join(each)}; median {middle}")
        seconds = median(sum(line["step_seconds"] for line in metrics) for metrics, _ in runs)
        print(f"== {name}: its steps take {seconds:.0f} s")
