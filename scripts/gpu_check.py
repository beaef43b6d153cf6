"""Proves a GPU machine: the CUDA tests, three real runs and two benchmarks, in one report.

It imports only the standard library, and runs each part as a process, with the wheels of `make gpu-kit` on its path.
"""

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).parents[1]
KIT = ROOT / ".gpu-kit"
SECONDS = 440  # for all parts, which leaves time to end the last one within 8 minutes
MOST_GAP = 0.05  # what bfloat16's rounding explains
NEVER_COVERED = "vLLM, several GPUs (FSDP2 and NCCL), `learner.compile`, Parquet files and pretrained models"

DESCRIBE = """
import json, platform, torch, transformers
from grpo import InputError
from grpo.model.hardware import gpu_count
try:
    gpus = [torch.cuda.get_device_properties(index) for index in range(gpu_count())]
except InputError as error:
    raise SystemExit(str(error))
versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}"
print(json.dumps({"gpus": [f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus], "versions": versions}))
"""
BUILD_MODEL = """
import sys, torch, transformers
from benchmarks.shapes import random_model
torch.manual_seed(0)
random_model("tiny", torch.float32).save_pretrained(sys.argv[1])
transformers.AutoTokenizer.from_pretrained(sys.argv[2]).save_pretrained(sys.argv[1])
"""
REWARD = '''
def capitals(completions, **_):
    """Returns the share of each completion's words that begin with a capital."""
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    return [sum(word[0].isupper() for word in text.split()) / max(len(text.split()), 1) for text in texts]
'''
CONFIG = {
    "model": {"name": "model"},
    "data": {"train": str(ROOT / "configs" / "addition.jsonl")},
    "rewards": [{"use": "reward.py:capitals", "workers": 1}],
    "rollout": {"max_new_tokens": 4, "max_staleness": 0, "drop_flat_groups": False},
    "generator": {"backend": "transformers"},
    "learner": {"groups_per_step": 4, "lr": 0.02, "max_rollbacks": 0},
}


class Failed(Exception):
    """A part did not do what it should."""


def require(condition, problem):
    if not condition:
        raise Failed(problem)


def read_lines(path):
    """Returns the whole lines of a JSONL file that may still be growing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Check:
    """Each public method is a part. It returns what it found, or raises Failed."""

    def __init__(self, work, environment):
        self.has_gpu = False
        self.log, self.deadline = Path(), 0.0  # of the part that is running
        self._work, self._environment = work, environment

    def machine(self):
        found = json.loads(self._run("-c", DESCRIBE).splitlines()[-1])
        self.has_gpu = bool(found["gpus"])
        require(
            self.has_gpu or not Path("/dev/nvidiactl").exists(),
            "there is an NVIDIA driver, but torch sees no GPU: check CUDA_VISIBLE_DEVICES and torch's build",
        )
        return f"{', '.join(found['gpus']) or 'no GPU'}; {found['versions']}"

    def cuda_tests(self):
        """Without a GPU they are still collected, which shows that nothing is missing for them."""
        files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in file.read_text()]
        flags = ["-m", "cuda", "-q", "-p", "no:cacheprovider", f"--basetemp={self._work / 'tests'}"]
        return self._run("-m", "pytest", *flags, *files).splitlines()[-1]

    def learning(self):
        (self._work / "reward.py").write_text(REWARD)
        (self._work / "task.yaml").write_text(json.dumps(CONFIG))
        self._run("-c", BUILD_MODEL, self._work / "model", KIT / "tokenizer")
        self._run(*self._train("learning", "learner.steps=40"))
        metrics, gap = self._metrics("learning")
        first, last = (fmean(line["reward"] for line in lines) for lines in (metrics[:3], metrics[-5:]))
        require(first < 0.4 and last > 0.7, f"the reward went from {first:.2f} to {last:.2f}, and should pass 0.7")
        return f"reward {first:.2f} to {last:.2f} in {len(metrics)} steps; {gap}"

    def lora(self):
        self._run(*self._train("lora", "learner.steps=5", "model.lora={}", "learner.kl_coef=0.01"))
        metrics, gap = self._metrics("lora")
        require(metrics[0]["kl"] == 0 < metrics[-1]["kl"], "the policy did not start at its base and then leave it")
        require((self._work / "lora" / "adapter" / "adapter_model.safetensors").exists(), "it wrote no adapter")
        return f"KL from the base 0 to {metrics[-1]['kl']:.2g} in {len(metrics)} steps; {gap}"

    def resume(self):
        folder, train = self._work / "resume", self._train("resume", "rollout.max_staleness=2", "learner.lr=0.0001")
        with self._started(*train, "learner.steps=100000") as process:
            while process.poll() is None and len(read_lines(folder / "metrics.jsonl")) < 3:
                require(time.monotonic() < self.deadline, "it did not reach step 3 in time")
                time.sleep(0.05)
            process.terminate()
            self._wait(process, 128 + signal.SIGTERM)
        saved = json.loads((folder / "status.json").read_text())["checkpoint_step"]
        require("Resuming from" in self._run(*train, f"learner.steps={saved + 3}"), "it started anew")
        metrics, gap = self._metrics("resume")
        require([line["step"] for line in metrics] == list(range(1, saved + 4)), "a step is missing or doubled")
        episodes = [line for file in (folder / "episodes").iterdir() for line in read_lines(file)]
        uses = Counter((episode["epoch"], episode["prompt_id"]) for episode in episodes)
        require(set(uses.values()) == {8}, "a prompt was trained on twice")
        return f"SIGTERM saved step {saved}, and the run went on to step {saved + 3}; {gap}"

    def learner_benchmark(self):
        return self._benchmark("learner")

    def generator_benchmark(self):
        return self._benchmark("generator")

    def _benchmark(self, name):
        small = [] if self.has_gpu else ["--shape=tiny", "--groups=2", "--prompt=32", "--completion=16"]
        lines = self._run("-m", f"benchmarks.{name}", *small).splitlines()
        figures = [line for line in lines if "tokens/s" in line or line.startswith(("peak memory", "Attention:"))]
        return f"{'Qwen3-0.6B' if self.has_gpu else 'a tiny'} shape: {'; '.join(figures)}"

    def _train(self, name, *overrides):
        return [
            "-m",
            "grpo.main",
            "train",
            "--config",
            self._work / "task.yaml",
            f"run.dir={self._work / name}",
            *overrides,
        ]

    def _metrics(self, name):
        """Returns a run's metrics and a note on its log-probability gap, having checked that and the run's device."""
        device = "cuda" if self.has_gpu else "cpu"
        require(f"Generator: transformers on {device}" in self.log.read_text(), f"it did not sample on {device}")
        metrics = read_lines(self._work / name / "metrics.jsonl")
        gap = max(line["logprob_gap"] for line in metrics if not line["staleness_max"])
        require(gap < MOST_GAP, f"the generator's and the learner's log-probabilities differ by {gap:.3f}")
        return metrics, f"log-probability gap up to {gap:.4f}"

    def _run(self, *arguments):
        with self._started(*arguments) as process:
            self._wait(process, 0)
        return self.log.read_text().strip()

    def _wait(self, process, expected):
        try:
            code = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise Failed("it ran out of time") from None
        require(code == expected, f"it exited with {code}")

    @contextlib.contextmanager
    def _started(self, *arguments):
        with self.log.open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, cwd=ROOT, env=self._environment, start_new_session=True, **streams)
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(10)


# Each with the most seconds that it may take, so that one that hangs leaves time for the others.
PARTS = [
    ("the machine", Check.machine, 120),
    ("the CUDA tests", Check.cuda_tests, 300),
    ("a run that learns", Check.learning, 150),
    ("a run with LoRA", Check.lora, 90),
    ("a run that is stopped and resumed", Check.resume, 120),
    ("the learner's benchmark", Check.learner_benchmark, 120),
    ("the embedded generator's benchmark", Check.generator_benchmark, 90),
]


def unpack_kit(site):
    """Returns the environment of the parts. The wheels are only unzipped, since the node may have no pip."""
    if not (KIT / "target").exists():
        sys.exit(f"{KIT} is missing or incomplete. Run `make gpu-kit` where there is a network, and copy it here.")
    version, machine = "{}.{}".format(*sys.version_info), platform.machine()
    if Path(sys.prefix) != ROOT / ".venv":  # which has all of it already
        if (target := (KIT / "target").read_text()) != f"Python {version} on {machine}":
            sys.exit(f'{KIT} is for {target}. Run `make gpu-kit ARGS="--python {version} --machine {machine}"`.')
        for wheel in (KIT / "wheels").glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    path = os.pathsep.join(filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}


def run_parts(check, logs):
    """Yields each part's name, result, seconds and findings. Whatever one does, the next still runs."""
    end = time.monotonic() + SECONDS
    for name, part, most_seconds in PARTS:
        began = time.monotonic()
        check.log, check.deadline = logs / f"{part.__name__}.log", min(began + most_seconds, end)
        if end - began < 10:
            yield name, "left out", 0, "no time was left"
            continue
        try:
            result, found = "passed", part(check)
        except Exception as error:  # noqa: BLE001 (it goes into the report)
            ending = check.log.read_text().splitlines()[-30:] if check.log.exists() else []
            problem = str(error) if isinstance(error, Failed) else repr(error)
            result, found = "FAILED", "\n".join([f"{problem}. The end of {check.log.name}:", *ending])
        if part is Check.cuda_tests and result == "passed" and not check.has_gpu:
            result, found = "left out", f"there is no GPU ({found})"
        yield name, result, time.monotonic() - began, found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "gpu-check.txt", help="the report's file")
    report, began, lines, results = parser.parse_args().output, time.monotonic(), [], {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the part that is running is ended too
    with tempfile.TemporaryDirectory(prefix="grpo-gpu-check-") as folder:
        check = Check(work := Path(folder), unpack_kit(work / "site"))
        (logs := work / "logs").mkdir()
        report.parent.mkdir(parents=True, exist_ok=True)
        for name, results[name], seconds, found in run_parts(check, logs):
            lines.append(f"{results[name]:8}  {name} ({seconds:.0f} s): {found}".replace("\n", "\n          | "))
            print(lines[-1], flush=True)
            report.write_text("\n".join(lines))
        left_out = [name for name, result in results.items() if result == "left out"]
        passed = "FAILED" not in results.values() and not (left_out and check.has_gpu)
        verdict = "The GPU passed" if check.has_gpu else "The rehearsal passed on the CPU, which proves no GPU,"
        summary = [
            f"\n{verdict if passed else 'The check FAILED'} in {time.monotonic() - began:.0f} s.",
            f"Left out: {', '.join(left_out) or 'nothing'}. Never part of this check: {NEVER_COVERED}.",
        ]
        outputs = [f"\n==== {log.name}\n{log.read_text()}" for log in sorted(logs.iterdir(), key=os.path.getmtime)]
        report.write_text("\n".join([*lines, *summary, *outputs]))
    print(*summary, f"The report, with each part's whole output, is in {report}", sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
