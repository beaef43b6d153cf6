"""Names every file and folder that a run stores. docs/reference/run-folder.md says what each one holds."""

import re
import urllib.parse
from pathlib import Path


class RunPaths:
    """Gives the paths inside one run's folder."""

    def __init__(self, run_dir: Path | str) -> None:
        root = Path(run_dir)
        self.root = root
        self.lock = root / ".lock"
        self.status = root / "status.json"
        self.token = root / "token"
        self.config = root / "config.yaml"
        self.report = root / "report.html"
        self.inputs = root / "inputs"
        self.mailbox = root / ".commands"

        self.metrics = root / "metrics.jsonl"
        self.episodes = root / "episodes"
        self.eval_scores = root / "eval.jsonl"
        self.eval_episodes = root / "evaluations"
        self.warm_start_metrics = root / "warm_start.jsonl"
        self.untouched_scores = root / "untouched.jsonl"  # the evaluation before a warm start
        self.thumbnails = root / "images"

        self.checkpoints = root / "checkpoints"
        self.model = root / "model"
        self.adapter = root / "adapter"
        self.warm_start = root / "warm_start"

        self.generator_nodes = root / "generators"
        self.generator_failure = self.generator_nodes / "failure.txt"

        self.logs = root / "logs"
        self.run_log = self.logs / "run.log"
        self.unfinished_step = self.logs / "unfinished-step.jsonl"
        self.stacks = self.logs / "stacks.txt"
        self.stacks_at_exit = self.logs / "stacks-at-exit.txt"
        self.reserved_space = self.logs / ".reserve"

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
        later = []
        for folder in (self.episodes, self.eval_episodes):
            for file in folder.glob("step-*.jsonl"):
                number = re.match(r"step-(\d+)", file.name)
                if number and int(number[1]) > step:
                    later.append(file)
        return later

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

    def sink_evaluation_progress(self, sink: str) -> Path:
        return self.root / sink / "sent-evaluation"

    def sink_run_id(self, sink: str) -> Path:
        return self.root / sink / "run-id"
