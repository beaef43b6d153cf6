"""Compares our command, with its defaults, with TRL's GRPOTrainer at its best settings.

`reference` gives the trained tokens a second, and a step's time by part beside that of its matrix products alone.
`snips` gives the time of training until the held-out accuracy is 0.8, at each trainer's best learning rate.
"""

import argparse
import ctypes.util
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, median

import psutil
import torch
import transformers

from benchmarks import matrix_products, trainers
from benchmarks.trainers import HERE, MODEL
from grpo.model.hardware import compute_dtype
from grpo.supervisor.process import keep_freed_memory

CYCLE = 3  # on a CPU we sample three steps' groups at once, so only whole cycles are measured
ROUNDS = 3
DTYPE = compute_dtype("auto", torch.device("cpu"))
# TRL's variants, as trl_peer.py reads them. Emulated, bfloat16 is several times slower than float32.
if torch.bfloat16 == DTYPE:
    VARIANTS = {"reference": ["bfloat16:8:eager", "bfloat16:8:sdpa"], "snips": ["autocast:8:eager", "bfloat16:8:eager"]}
else:
    VARIANTS = {work: ["float32:8:sdpa", "float32:8:eager"] for work in ("reference", "snips")}

TARGET = 0.8
HELD_OUT = 100  # the first rows of validate.csv
EVERY = 2  # steps between evaluations
MOST_STEPS = 40
RATES_IN_BFLOAT16 = 5  # times as high, for weights that have no float32 copy and so round a small update away
# The untouched model never gives a label alone, so RL has no signal. A few supervised steps teach it the form.
WARM_START = ["warm_start.from_answers=true", "warm_start.steps=3", "warm_start.lr=1e-4", "warm_start.warmup_steps=2"]


def reference(options):
    rounds = [reference_round(options) for _ in range(ROUNDS)]
    print(f"Medians of {ROUNDS} rounds:")
    for name in rounds[0]:
        print(f"  {name}: {median(figures[name] for figures in rounds):.2f}")


def reference_round(options):
    train = f"data.train={options.gsm8k}"
    run = trainers.ours(HERE / "reference.yaml", lambda seen: len(seen.steps) >= 2 * CYCLE, train)
    steps = run.steps[CYCLE : 2 * CYCLE]
    figures = {"grpo, tokens/s": tokens_a_second(steps), "grpo, GB": run.peak_gb}
    figures |= accounted(steps, [group for step in steps for group in run.groups[step["step"]]])

    theirs = []
    for variant in options.variants:
        run = trainers.trl(options.trl_python, lambda seen: len(seen.steps) >= 3, "reference", options.gsm8k, variant)
        theirs.append((tokens_a_second(run.steps[1:3]), run.peak_gb))
        figures[f"times TRL's {variant}"] = figures["grpo, tokens/s"] / theirs[-1][0]
        print(f"TRL {variant}: {theirs[-1][0]:.1f} tokens/s, {run.peak_gb:.1f} GB")
    figures["TRL, tokens/s"], figures["TRL, GB"] = max(theirs)
    figures["times TRL's best"] = figures["grpo, tokens/s"] / figures["TRL, tokens/s"]
    print("; ".join(f"{name}: {value:.2f}" for name, value in figures.items()))
    return figures


def tokens_a_second(steps):
    return sum(step["trained_tokens"] for step in steps) / sum(step["step_seconds"] for step in steps)


def accounted(steps, trained_groups):
    """Returns the seconds of each part of a mean step, and those of its matrix products alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
    prompts = [render(group[0]["prompt"]) for group in trained_groups]
    repeated = sum(repeated_tokens(group, tokenizer) for group in trained_groups)
    groups = len(prompts) / len(steps)
    mean_prompt = fmean(map(len, prompts))
    work = matrix_products.Work(
        prompt_tokens=groups * mean_prompt - (groups - 1) * len(os.path.commonprefix(prompts)),
        mean_prompt=mean_prompt,
        completion_tokens=fmean(step["trained_tokens"] for step in steps),
        repeated_tokens=repeated / len(steps),
        episodes=round(8 * groups),
        steps_sampled_at_once=CYCLE,
    )
    alone = matrix_products.seconds_by_part(work, DTYPE)
    alone["step"] = sum(alone.values())
    figures = {}
    for part, seconds in alone.items():
        key = "wait_seconds" if part == "sampling" else f"{part}_seconds"
        figures[f"{part}, s"] = fmean(step[key] for step in steps)
        figures[f"{part}, its products alone"] = seconds
    return figures | {"share of what the products allow": alone["step"] / figures["step, s"]}


def repeated_tokens(group, tokenizer):
    """Counts the tokens with which a completion begins just as an earlier one of its group does."""
    completions = [tokenizer.encode(episode["completion"], add_special_tokens=False) for episode in group]
    beginnings = [tuple(ids[:length]) for ids in completions for length in range(1, len(ids) + 1)]
    return len(beginnings) - len(set(beginnings))


def snips(options):
    with tempfile.TemporaryDirectory() as folder:
        start = options.start or warm_started(options.snips, Path(folder, "start"))
        ours = {f"grpo at {rate:g}": partial(our_runs, options, start, rate) for rate in options.rates}
        theirs = {}
        for given_rate in options.rates:
            for variant in options.variants:
                rate = given_rate * RATES_IN_BFLOAT16 if variant.startswith("bfloat16") else given_rate
                theirs[f"TRL {variant} at {rate:g}"] = partial(trl_runs, options, start, variant, rate)
        our_best, our_first = fastest(ours)
        their_best, their_first = fastest(theirs)
        our_times = [our_first]
        their_times = [their_first]
        for seed in range(1, ROUNDS):  # by turns, as the machine's speed drifts
            our_times.append(time_to_the_target(our_best, ours[our_best], seed, MOST_STEPS)[0])
            their_times.append(time_to_the_target(their_best, theirs[their_best], seed, MOST_STEPS)[0])
    for name, times in [(our_best, our_times), (their_best, their_times)]:
        print(f"{name}: {median(times):.0f} s, the median of {', '.join(f'{seconds:.0f}' for seconds in times)}")
    ratio = median(our_times) / median(their_times)
    if 0 < ratio < math.inf:
        print(f"grpo reaches {TARGET} in {ratio:.2f} of TRL's time")
    else:
        print(f"There is no ratio, as a trainer did not reach {TARGET} within {MOST_STEPS} steps")


def warm_started(data, run):
    """Returns the model that both trainers start from. Its one step of RL is too small to change it."""
    command = [sys.executable, "-m", "grpo.main", "--config", HERE / "snips.yaml", f"data.train={data / 'train.csv'}"]
    subprocess.run([*command, *WARM_START, "learner.steps=1", "learner.lr=1e-12", f"run.dir={run}"], check=True)
    return run / "model"


def fastest(candidates):
    """Returns the fastest with the first seed, and its seconds. None runs for more steps than an earlier one needed."""
    most_steps = MOST_STEPS
    times = {}
    for name, runs in candidates.items():
        times[name], steps = time_to_the_target(name, runs, 0, most_steps)
        most_steps = min(steps, most_steps)
    best = min(times, key=times.get)
    return best, times[best]


def our_runs(options, start, rate, seed, most_steps):
    """One run finds the step, and another is timed. An evaluation would hide the sampling that goes on beside it."""
    config = HERE / "snips.yaml"
    settings = [f"data.train={options.snips / 'train.csv'}", f"model.name={start}"]
    settings += [f"learner.lr={rate}", f"run.seed={seed}"]
    held_out = f"data.eval={{held_out: {{path: {options.snips / 'validate.csv'}, limit: {HELD_OUT}}}}}"
    evaluation = [held_out, f"eval.every={EVERY}", "eval.temperature=0.01"]
    evaluated = trainers.ours(config, partial(has_ended, most_steps), *settings, *evaluation)
    step = first_good_step(evaluated)
    timed = trainers.ours(config, lambda seen: len(seen.steps) >= step, *settings) if step else evaluated
    return evaluated, timed


def trl_runs(options, start, variant, rate, seed, most_steps):
    """One run is both evaluated and timed."""
    arguments = ["snips", options.snips, variant, f"--model={start}", f"--lr={rate}", f"--seed={seed}"]
    arguments += [f"--held-out={HELD_OUT}", f"--every={EVERY}"]
    run = trainers.trl(options.trl_python, partial(has_ended, most_steps), *arguments)
    return run, run


def first_good_step(run):
    return next((step for step, score in run.scores.items() if score >= TARGET), None)


def has_ended(most_steps, run):
    return first_good_step(run) is not None or max(run.scores, default=0) >= most_steps


def time_to_the_target(name, runs, seed, most_steps):
    """Returns the seconds and the steps until the target, which are infinite if it was not reached."""
    evaluated, timed = runs(seed, most_steps)
    step = first_good_step(evaluated)
    if step == 0:
        sys.exit(f"The start has a score of {evaluated.scores[0]:.2f} already. Take one that has more to learn.")
    seconds = sum(line["step_seconds"] for line in timed.steps[:step]) if step else math.inf
    curve = ", ".join(f"{score:.2f} at {at}" for at, score in evaluated.scores.items())
    pace = fmean(line["step_seconds"] for line in timed.steps)
    print(f"{name}, seed {seed}: {seconds:.0f} s, at {pace:.1f} s a step; {curve}")
    return seconds, step or math.inf


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["reference", "snips"])
    parser.add_argument("--trl-python", required=True, help="the Python of an environment that has TRL")
    parser.add_argument("--gsm8k", type=Path, help="a JSONL file of GSM8K, for the reference work")
    parser.add_argument("--snips", type=Path, help="a folder with SNIPS' train.csv and validate.csv: text and intent")
    parser.add_argument("--start", type=Path, help="for snips, another model to start from")
    parser.add_argument("--rates", nargs="+", type=float, default=[2e-5, 4e-5, 1e-5], help="for snips")
    parser.add_argument("--variants", nargs="+", help="of TRL, as in trl_peer.py; the best of them counts")
    options = parser.parse_args()
    if not ctypes.util.find_library("tcmalloc_minimal"):
        parser.error("TRL's best settings need tcmalloc: install libtcmalloc-minimal4")
    data = "gsm8k" if options.work == "reference" else "snips"
    if not getattr(options, data):
        parser.error(f"{options.work} needs --{data}")
    setattr(options, data, getattr(options, data).resolve())
    options.variants = options.variants or VARIANTS[options.work]
    keep_freed_memory()
    print(f"{len(psutil.Process().cpu_affinity())} cores that compute in {DTYPE}")
    {"reference": reference, "snips": snips}[options.work](options)
