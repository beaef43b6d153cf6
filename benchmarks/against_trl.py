"""Our command and TRL's GRPOTrainer, one after the other, on the same cores and the same allocator."""

import argparse
import contextlib
import ctypes.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import psutil

HERE = Path(__file__).parent
# What our command sets for itself (supervisor/process.py), as glibc's variables, so that TRL has it too.
ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
CYCLE = 3  # on a CPU we sample three steps' groups at once, so only whole cycles are measured
MAX_LEARNING_STEPS = 40


def observe(command, steps_file, enough):
    """Runs the command until `enough` of its steps. Returns them, and the peak memory of all its processes."""
    with tempfile.TemporaryDirectory() as folder, (output := Path(folder, "output")).open("w") as file:
        command = [str(word).replace("FOLDER", folder) for word in command]
        process = psutil.Popen(command, env=os.environ | ALLOCATOR, stdout=file, stderr=subprocess.STDOUT)
        steps, peak, deadline = [], 0, time.monotonic() + 3600
        while not enough(steps):
            if process.poll() is not None or time.monotonic() > deadline:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
                sys.exit(output.read_text()[-3000:])
            time.sleep(0.2)
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            lines = path.read_text().split("\n")[:-1] if (path := Path(folder, steps_file)).exists() else []
            steps = [json.loads(line.removeprefix("STEP")) for line in lines if line.startswith(('{"', "STEP"))]
        process.kill()
        process.wait()
    return steps, peak / 1e9


def ours(config, enough, *overrides):
    command = [sys.executable, "-m", "grpo.main", "--config", config, "run.dir=FOLDER/run", "learner.steps=1000"]
    return observe([*command, "generator.backend=transformers", *overrides], "run/metrics.jsonl", enough)


def trl(options, data, variant, seed, enough):
    return observe(
        [options.trl_python, "-u", HERE / "trl_peer.py", options.work, data, variant, seed], "output", enough
    )


def speed(name, steps, peak):
    rate = sum(step["trained_tokens"] for step in steps) / sum(step["step_seconds"] for step in steps)
    seconds = fmean(step["step_seconds"] for step in steps)
    print(f"{name}: {rate:.0f} tokens/s, {seconds:.1f} s a step over {len(steps)} steps, peak {peak:.1f} GB")
    return rate


def reference(options):
    steps, peak = ours(HERE / "reference.yaml", lambda steps: len(steps) >= 3 * CYCLE, f"data.train={options.gsm8k}")
    rate, theirs = speed("grpo", steps := steps[CYCLE : 3 * CYCLE], peak), []
    print(f"  of which the learner {fmean(step['step_seconds'] - step['wait_seconds'] for step in steps):.1f} s")
    for variant in options.variants:
        steps, peak = trl(options, options.gsm8k, variant, 0, lambda steps: len(steps) >= 4)
        theirs.append(speed(f"TRL {variant}", steps[1:4], peak))
    print(f"grpo trains {rate / max(theirs):.2f} times TRL's best tokens a second")


def reached(steps):
    """The steps up to the first whose reward is 0.8 or more."""
    return next((steps[: index + 1] for index, step in enumerate(steps) if step["reward"] >= 0.8), None)


def learning_time(name, run):
    times = []
    for seed in range(3):
        steps, _ = run(seed, lambda steps: reached(steps) or len(steps) >= MAX_LEARNING_STEPS)
        taken = reached(steps) or steps
        seconds = sum(step["step_seconds"] for step in taken)
        times.append(seconds if reached(steps) else float("inf"))
        print(f"{name}, seed {seed}: reward {taken[-1]['reward']:.2f} at step {len(taken)}, after {seconds:.0f} s")
    return median(times)


def quickstart(options):
    """Both sides take the learning rate of trl_peer.py."""
    data = HERE.parent / "configs" / "addition.jsonl"
    seconds = learning_time(
        "grpo", lambda seed, enough: ours("quickstart", enough, f"run.seed={seed}", "learner.lr=1e-5")
    )
    theirs = min(
        learning_time(f"TRL {variant}", lambda seed, enough, variant=variant: trl(options, data, variant, seed, enough))
        for variant in options.variants
    )
    print(f"grpo reaches 0.8 in {seconds / theirs:.2f} of TRL's time ({seconds:.0f} s and {theirs:.0f} s, medians)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["reference", "quickstart"])
    parser.add_argument("--trl-python", required=True, help="the Python of an environment that has TRL")
    parser.add_argument("--gsm8k", type=Path, help="a JSONL file of GSM8K, for the reference work")
    parser.add_argument(
        "--variants", nargs="+", help="of TRL, as DTYPE:MICRO_BATCH; the default is its best on this CPU"
    )
    parser.add_argument("--tcmalloc", action="store_true", help="preload it for both, in place of tuned glibc")
    options = parser.parse_args()
    if options.tcmalloc:
        library = ctypes.util.find_library("tcmalloc_minimal") or parser.error("install libtcmalloc-minimal4")
        ALLOCATOR = {"LD_PRELOAD": library, "TCMALLOC_RELEASE_RATE": "0"}
    if options.work == "reference" and not options.gsm8k:
        parser.error("the reference work needs --gsm8k")
    info = dict(line.partition(":")[::2] for line in Path("/proc/cpuinfo").read_text().replace("\t", "").splitlines())
    bfloat16 = "with" if "avx512_bf16" in info["flags"] else "without"
    # Emulated, TRL's bfloat16 is several times slower than its float32.
    options.variants = options.variants or ["bfloat16:8" if bfloat16 == "with" else "float32:8"]
    print(f"{info['model name'].strip()}, {len(os.sched_getaffinity(0))} cores, {bfloat16} bfloat16 instructions")
    {"reference": reference, "quickstart": quickstart}[options.work](options)
