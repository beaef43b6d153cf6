"""A user's folder, with a config and data, and the real command run in it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

import grpo
from tests.support.forked import Forked

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
# torchrun's store listens on every interface, so it gets a network that has only loopback.
PRIVATE_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
# Flat groups are kept, or the run would end by mastering its task.
ENDLESS = {"learner.steps": 100_000, "rollout.drop_flat_groups": False}


def leave_out(reason):
    """In CI, a missing real part is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def reward(name, **settings):
    return {"use": f"{SUPPORT / 'task.py'}:{name}", "workers": 1, **settings}


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def unless_gone(read):
    """None if the process has ended, which any may have done since it was listed."""
    try:
        return read()
    except psutil.NoSuchProcess:
        return None


def command_line(process):
    return unless_gone(process.cmdline) or []


class Project:
    def __init__(self, folder, model, rows=24):
        self.folder, self.run_dir = folder, folder / "runs" / "tiny"
        self.process = None
        lines = (json.dumps({"prompt": f"Say {'so ' * (row % 4)}{row}.", "answer": row}) for row in range(rows))
        (folder / "train.jsonl").write_text("\n".join(lines))
        self.settings = {
            "model.name": str(model),
            "model.dtype": "float32",
            "data.train": "train.jsonl",
            "rewards": [reward("low_ids")],
            "rollout.group_size": 4,
            "rollout.max_new_tokens": 6,
            "generator.backend": "transformers",
            "learner.steps": 6,
            "learner.groups_per_step": 2,
            "learner.lr": 1e-3,
            "run.dir": str(self.run_dir),
        }

    def configure(self, settings):
        if "generator.urls" in settings or "generator.command" in settings:
            self.settings["generator.backend"] = "vllm"
        self.settings |= settings
        tree = {}
        for key, value in self.settings.items():
            section, _, name = key.partition(".")
            tree[section] = tree.get(section, {}) | {name: value} if name else value
        (self.folder / "tiny.yaml").write_text(yaml.safe_dump(tree))
        return self.folder / "tiny.yaml"

    def config(self, settings=None):
        return grpo.load_config(self.configure(settings or {}))

    def train(self, settings=None):
        """In this process, which spares the seconds that importing torch takes."""
        return grpo.train(self.config(settings))

    def start(self, settings=None, sabotage=None, prefix=(), stdout=None, env=None):
        """The process is forked, unless it has a `prefix`, which is a command that runs it."""
        program = [SUPPORT / "sabotage.py", *map(str, sabotage)] if sabotage else ["-m", "grpo.main"]
        arguments = [*program, "--config", self.configure(settings or {})]
        if prefix:
            return self.launch([*prefix, sys.executable, *arguments], env)
        self.process = Forked(arguments, self.folder, self.folder / "output", env, stdout)
        return self.process

    def launch(self, command, env=None):
        """Any command that runs grpo, with the same checks afterwards."""
        with (self.folder / "output").open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(command, cwd=self.folder, env=os.environ | (env or {}), **streams)
        return self.process

    def grpo(self, *arguments):
        self.process = Forked(["-m", "grpo.main", *arguments], self.folder, self.folder / "output")
        return self.process

    def wait_for(self, condition, seconds=120):
        def met():
            alive, result = self.process.poll() is None, condition()
            assert result or alive, self.output
            return result

        return wait_until(met, seconds)

    def wait_for_step(self, step, seconds=120):
        self.wait_for(lambda: len(self.metrics) >= step, seconds)

    def expect(self, code, *phrases, seconds=120, hard_exit=False):
        """Waits for the end. Then checks the exit code and the output, and that nothing is left behind."""
        assert self.process.wait(seconds) == code, self.output
        for phrase in phrases:
            assert phrase in self.output, self.output
        if code < 0 or hard_exit:  # then the keepers clean up afterwards; otherwise the command waited for them
            wait_until(lambda: not self.survivors(), 10)
        left = [command_line(process) for process in self.survivors()]
        assert not left, left
        assert list(self.run_dir.glob("grpo-weights-*")) == []

    def survivors(self):
        """Whatever the command starts inherits its working directory, which is this project's alone."""
        return [
            process
            for process in psutil.process_iter(["cwd"])
            if process.info["cwd"] == str(self.folder) and process.pid != os.getpid()
        ]

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def status(self):
        return json.loads((self.run_dir / "status.json").read_text())

    @property
    def metrics(self):
        return read_lines(self.run_dir / "metrics.jsonl")

    @property
    def evaluations(self):
        return read_lines(self.run_dir / "eval.jsonl")

    @property
    def episodes(self):
        files = sorted((self.run_dir / "episodes").iterdir())
        return [line | {"step": int(file.stem[5:])} for file in files for line in read_lines(file)]

    @property
    def checkpoints(self):
        return sorted(path.name for path in (self.run_dir / "checkpoints").glob("*"))

    def weights(self):
        return (self.run_dir / "model" / "model.safetensors").read_bytes()

    def staleness(self):
        return [e["step"] - 1 - e["policy_version"] for e in self.episodes if e["fate"] == "trained"]
