"""Applies the tables of diagnoses to a run or a task. `grpo check --sample` applies those of a task to a sample."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial

from grpo.monitor import diagnoses
from grpo.monitor.diagnoses import Diagnosis, Subject
from grpo.monitor.subjects import RunSubject, TaskSubject
from grpo.types import Episode, Group


@dataclass(frozen=True)
class Symptom:
    """Holds a diagnosis that has been found to hold, in the words that the user reads."""

    name: str
    kind: str
    message: str  # the cause, and then the cure
    is_found_in: Callable[[Group], bool]
    shows_in: Callable[[Episode], float]  # the higher, the better an episode shows it


def diagnose(table: list[Diagnosis[Subject]], subjects: Iterable[Subject]) -> list[Symptom]:
    """Returns one symptom for each name: that of the first subject, and then of the first row, that holds."""
    found: dict[str, Symptom] = {}
    for subject in subjects:
        for row in table:
            name = row.name.format(it=subject)
            if name in found:
                continue
            evidence = row.test(subject, row.series)
            if evidence and row.only_if(subject):
                message = f"{row.cause} {row.cure}".format(it=subject, **asdict(evidence))
                found[name] = Symptom(name, row.kind or name, message, row.is_found_in, partial(row.shows_in, subject))
    return list(found.values())


class TaskHistory(TaskSubject):
    """Finds what ails one task and its rewards, from the task's part of each step's metrics."""

    def symptoms(self) -> list[Symptom]:
        return diagnose(diagnoses.OF_A_TASK, [self]) + diagnose(diagnoses.OF_A_REWARD_IN_A_TASK, self.goals)


class RunHistory(RunSubject):
    """Finds what ails the run as a whole, from each step's metrics."""

    def symptoms(self) -> list[Symptom]:
        return [
            *diagnose(diagnoses.OF_THE_RUN, [self]),
            *diagnose(diagnoses.OF_A_REWARD_IN_THE_RUN, self.rewards),
        ]
