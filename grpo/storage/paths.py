"""Names every file and folder that a run stores. docs/reference/run-folder.md says what each one holds."""

import re
import urllib.parse
from pathlib import Path


class RunPaths:
    def __init__(self, run_dir: Path | str) -> None:
        self.root = root = Path(run_dir)
        self.lock, self.status, self.token = root / ".lock", root / "status.json", root / "token"
        self.config, self.report = root / "config.yaml", root / "report.html"
        self.metrics, self.episodes = root / "metrics.jsonl", root / "episodes"
        self.eval_scores, self.eval_episodes = root / "eval.jsonl", root / "evaluations"
        self.checkpoints, self.model, self.adapter = root / "checkpoints", root / "model", root / "adapter"
        self.warm_start_metrics, self.warm_start = root / "warm_start.jsonl", root / "warm_start"
        self.untouched_scores = root / "untouched.jsonl"  # the evaluation before a warm start
        self.inputs = root / "inputs"
        self.thumbnails = root / "images"
        self.mailbox = root / ".commands"
        self.generator_nodes = root / "generators"
        self.generator_failure = self.generator_nodes / "failure.txt"
        self.logs = logs = root / "logs"
        self.run_log, self.unfinished_step = logs / "run.log", logs / "unfinished-step.jsonl"
        self.stacks, self.stacks_at_exit = logs / "stacks.txt", logs / "stacks-at-exit.txt"
        self.reserved_space = logs / ".reserve"

    def episodes_of(self, step: int) -> Path:
        return self.episodes / f"step-{step:06d}.jsonl"

    def eval_episodes_of(self, number: int, eval_set: str, in_training: bool) -> Path:
        """Returns the file of one set. `number` is the training's step, or else counts the calls of `grpo eval`."""
        kind = "step" if in_training else "call"
        return self.eval_episodes / f"{kind}-{number:06d}-{urllib.parse.quote(eval_set, '')}.jsonl"

    def untouched_episodes_of(self, eval_set: str) -> Path:
        return self.eval_episodes / f"untouched-{urllib.parse.quote(eval_set, '')}.jsonl"

    def episodes_after(self, step: int) -> list[Path]:
        """Returns the episode files, of training and of evaluation, that later steps have written."""
        files = (*self.episodes.glob("step-*.jsonl"), *self.eval_episodes.glob("step-*.jsonl"))
        return [file for file in files if (number := re.match(r"step-(\d+)", file.name)) and int(number[1]) > step]

    @staticmethod
    def rescued_in(checkpoint: Path) -> tuple[Path, Path]:
        """Returns where a checkpoint holds its step's metrics and episodes, if their own files could not be written."""
        return checkpoint / "metrics.jsonl", checkpoint / "episodes.jsonl"

    def export(self, step: int) -> Path:
        return self.root / "exports" / f"step-{step:06d}"

    def log_of(self, process: str) -> Path:
        return self.logs / (re.sub(r"[^\w.-]", "_", process) + ".log")

    def stacks_of(self, rank: int) -> Path:
        return self.logs / f"stacks-rank-{rank}.txt"

    def trace(self, step: int) -> Path:
        return self.logs / f"trace-step-{step:06d}.json"

    def announcement(self, node: str) -> Path:
        """Returns the file in which a `grpo generator` command lists its servers."""
        return self.generator_nodes / node / "servers.json"

    def announcements(self) -> list[Path]:
        return sorted(self.generator_nodes.glob("*/servers.json"))

    def sink_progress(self, sink: str) -> Path:
        """Returns the file that holds the last step which the sink has sent. Its folder is the sink's own."""
        return self.root / sink / "sent-step"

    def sink_run_id(self, sink: str) -> Path:
        return self.root / sink / "run-id"
