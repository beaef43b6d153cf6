"""Runs `grpo init` and `grpo train` on a data file for several seeds, and prints each score beside its controls.

A run that has finished in --runs is not trained again. --curve needs matplotlib.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median

import torch
import transformers

from tests.support.project import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 50


def train(data, overrides, folder, seed):
    """Returns the run's folder. The time of both commands is kept beside it."""
    if not (folder / "seconds").exists():
        folder.mkdir(parents=True, exist_ok=True)
        began = time.monotonic()
        commands = [["init", data, f"model.name={MODEL}", *overrides]] * (not (folder / "task.yaml").exists())
        for command in [*commands, ["train", "--config", "task.yaml", f"run.seed={seed}"]]:
            subprocess.run([sys.executable, "-m", "grpo.main", *command], cwd=folder, check=True, timeout=7200)
        (folder / "seconds").write_text(f"{time.monotonic() - began:.0f}")
    return folder / "runs" / "task"


def figures(run):
    warmed, *_, last = read_lines(run / "eval.jsonl")
    first, *_ = [*read_lines(run / "untouched.jsonl"), warmed]
    found = {
        "commonest answer": last.get("commonest_score"),
        "untouched": first["rewards"]["score"],
        "untouched, read leniently": first.get("lenient_score"),
        "after the warm start": warmed["rewards"]["score"] if first is not warmed else None,
        "at the end": last["rewards"]["score"],
        "its standard error": last["rewards_stderr"]["score"],
        "minutes in all": int((run.parents[1] / "seconds").read_text()) / 60,
        "minutes of the warm start": sum(line["step_seconds"] for line in read_lines(run / "warm_start.jsonl")) / 60,
        "minutes of RL": sum(line["step_seconds"] for line in read_lines(run / "metrics.jsonl")) / 60,
    }
    return {name: value for name, value in found.items() if value is not None}


@torch.inference_mode()
def plain_accuracy(run, rows):
    """Decodes the exported model greedily in plain transformers. It is given each row's text, and no system prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model", padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    rows, right = sorted(rows, key=lambda row: len(row[0])), []
    for start in range(0, len(rows), BATCH):
        texts, golds = zip(*rows[start : start + BATCH], strict=True)
        chats = [[{"role": "user", "content": text}] for text in texts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        replies = model.generate(**inputs, do_sample=False, max_new_tokens=24)[:, inputs["input_ids"].shape[1] :]
        decoded = tokenizer.batch_decode(replies, skip_special_tokens=True)
        right += [reply == gold for reply, gold in zip(decoded, golds, strict=True)]
    return fmean(right)


def with_plain_accuracy(run, labelled):
    if not (file := run.parents[1] / "plain.json").exists():
        with labelled.open(encoding="utf-8", newline="") as rows:
            file.write_text(json.dumps(plain_accuracy(run, list(csv.reader(rows))[1:])))
    return {"exported, in plain transformers": json.loads(file.read_text())}


def draw(runs, middle, file):
    """Draws the held-out scores against the optimizer's steps, which do not depend on the machine."""
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "curve"}
    figure, chart = pyplot.subplots(figsize=(7.5, 3))
    for number, run in enumerate(runs):
        own = figures(run)
        warm_steps = len(read_lines(run / "warm_start.jsonl"))
        all_steps = warm_steps + len(read_lines(run / "metrics.jsonl"))
        held_out = [own[name] for name in ("untouched", "after the warm start", "at the end")]
        label = f"untouched, after the warm start, after RL ({len(runs)} seeds)" * (not number)
        chart.plot([0, warm_steps, all_steps], held_out, "o-", color="C0", label=label)
    chart.axvspan(warm_steps, all_steps, color="whitesmoke", zorder=0)
    for name, color in [("commonest answer", "C1"), ("untouched, read leniently", "C2")]:
        chart.axhline(middle[name], color=color, linestyle="--", label=f"control: {name} ({middle[name]:.2f})")
    chart.set(xlabel="steps: the warm start, then RL (shaded)", ylabel="held-out accuracy", ylim=(-0.04, 1.04))
    chart.legend(frameon=False, loc="best", fontsize="small")
    figure.savefig(file, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", help="for `grpo init`")
    parser.add_argument("--eval", type=Path, help="a CSV file of texts and labels, also for plain transformers")
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--curve", type=Path, help="an SVG file to write")
    options = parser.parse_intermixed_args()
    overrides = [f"data.eval={options.eval.resolve()}"] if options.eval else []
    runs, results = [], []
    for seed in range(options.seeds):
        runs.append(run := train(options.data.resolve(), overrides + options.overrides, options.runs / str(seed), seed))
        results.append(figures(run) | (with_plain_accuracy(run, options.eval) if options.eval else {}))
    middle = {name: median(result[name] for result in results) for name in results[0]}
    for name, value in middle.items():
        print(f"== {name}: {', '.join(f'{result[name]:.3f}' for result in results)}; median {value:.3f}")
    if options.curve:
        draw(runs, middle, options.curve)
