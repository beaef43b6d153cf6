"""Mixes with sick tasks: the settings of a real one, and a staged one of any size, with the real warnings."""

from grpo.monitor import metrics
from grpo.monitor.alarms import Alarms
from grpo.rollout.advantages import compute_advantages
from grpo.types import Fate, Group, Prompt, PromptRef
from tests.service.showcase import answer
from tests.service.staged import Staged
from tests.support.project import SUPPORT, reward

_ROWS = {"train": "train.jsonl"}
REAL_TASKS = {
    "learns": {"data": _ROWS, "rewards": [reward("low_ids")]},
    "flat": {"data": _ROWS, "rewards": [reward("constant", args={"value": 0.0})]},
    "agent": {"agent": {"use": f"{SUPPORT}/agents/fragile.py:run", "workers": 2}, "rewards": []},
}
STEPS = 30


def _episodes(task, step):
    """The task `well` learns, `cut` is cut short, and `broken` fails. All others have only flat groups."""
    if task == "well":
        return [answer("Better.", step / STEPS), answer("Worse.", step / STEPS - 1 / 3)]
    if task == "cut":
        return [answer("On and on", reward, cut_by="agent.max_calls") for reward in (0.3125, 1234.56)]
    if task == "broken":
        penalized = answer("Oops.", 0.0, is_penalized=True, error="The agent timed out.\nIt stood in `ask`.")
        return [answer("Fine.", 2 / 3), penalized, answer("Unread.", None)]
    return [answer("No idea.", 0.0), answer("None at all.", 0.0)]


def staged_mix(path, names, turns=1):
    """It trains on flat groups. The first three tasks are in every step, and the others in one of so many."""
    tasks = {name: {"data": {"train": f"{name}.jsonl"}} for name in names}
    staged = Staged(path, tasks=tasks, data={}, rollout={"drop_flat_groups": False}, learner={"steps": STEPS})
    alarms = Alarms(staged.config.penalties)
    with staged.opened() as run:
        run.rewind()
        for step in range(1, STEPS + 1):
            present = names[:3] + names[3:][step % turns :: turns]
            groups = [_group(run, step, len(names) * step + names.index(name), name) for name in present]
            shares = {name: {"share": 1 / len(names)} for name in present}
            steady = {"tasks": metrics.by_task(groups, shares), "logprob_gap": 0.01, "entropy": 1.0}
            line = run.line(step, groups) | steady
            run.folder.write_step(line, groups)
            alarms.check(line, groups)
        run.folder.update_status(state="finished", stop_reason="steps", warnings=alarms.active)
    return path


def _group(run, step, number, task):
    episodes = _episodes(task, step)
    compute_advantages(episodes, run.config.rollout)
    for episode in episodes:
        episode.fate = episode.fate or Fate.TRAINED
    return Group(number, PromptRef(0, step, task=task), Prompt(f"Question {step}?", [1]), step - 1, episodes)
