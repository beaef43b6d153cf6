"""What people may ask of a live run. Each request is safe to repeat, and is met at a step's boundary."""

from collections.abc import Callable

from grpo.errors import InputError
from grpo.supervisor import Condition, Stop, Supervisor

COMMANDS = ("pause", "resume", "checkpoint", "eval", "stop")


class Controls:
    """Only the event loop touches it."""

    def __init__(self, supervisor: Supervisor, can_evaluate: bool) -> None:
        self.wants_pause = self.wants_checkpoint = self.wants_evaluation = False
        self.changed = Condition()
        # Groups by stage: generating, scoring, buffered, training. Empty until the run has started up.
        self.pipeline: Callable[[], dict[str, int]] = dict
        self._supervisor, self.can_evaluate = supervisor, can_evaluate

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
