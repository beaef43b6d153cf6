"""Records the commands that people send to a live run. Each is safe to repeat, and takes effect between steps."""

import contextlib
from collections.abc import Callable, Iterator

from grpo.errors import InputError
from grpo.supervisor import Condition, Stop, Supervisor

COMMANDS = ("pause", "resume", "checkpoint", "eval", "stop")


class Controls:
    """Holds the pending commands for the training loop to act on. Only the event loop may use it."""

    def __init__(self, supervisor: Supervisor, can_evaluate: bool) -> None:
        self.wants_pause = False
        self.wants_checkpoint = False
        self.wants_evaluation = False
        self.changed = Condition()
        self.can_evaluate = can_evaluate
        self._supervisor = supervisor
        self._count_groups: Callable[[], dict[str, int]] | None = None

    def pipeline(self) -> dict[str, int]:
        """Counts the groups that are generating, scoring, buffered and training, while a rollout loop runs."""
        return self._count_groups() if self._count_groups else {}

    @contextlib.contextmanager
    def showing_pipeline(self, count_groups: Callable[[], dict[str, int]]) -> Iterator[None]:
        self._count_groups = count_groups
        try:
            yield
        finally:
            self._count_groups = None

    def request(self, command: str) -> None:
        match command:
            case "pause" | "resume":
                self.wants_pause = command == "pause"
            case "checkpoint":
                self.wants_checkpoint = True
            case "eval":
                if not self.can_evaluate:
                    raise InputError("This run has nothing to evaluate on. Set data.eval or data.holdout.")
                self.wants_evaluation = True
            case "stop":
                self._supervisor.request_stop(Stop("request", 0))
        self.changed.notify()
