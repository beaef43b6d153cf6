"""Records the commands that people send to a live run. Each is safe to repeat, and takes effect between steps."""

from collections.abc import Callable

from grpo.errors import InputError
from grpo.supervisor import Condition, Stop, Supervisor

COMMANDS = ("pause", "resume", "checkpoint", "eval", "stop")


class Controls:
    """Holds the pending commands for the training loop to act on. Only the event loop may use it."""

    def __init__(self, supervisor: Supervisor, can_evaluate: bool) -> None:
        self.wants_pause = self.wants_checkpoint = self.wants_evaluation = False
        self.changed = Condition()
        # Counts the groups that are generating, scoring, buffered and training. It is empty during start-up.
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
