import logging

from grpo.monitor.console import Console
from grpo.monitor.metrics import _of_those_that_took_part


def test_a_task_without_a_group_is_in_the_line_only_if_something_was_counted():
    counts = {"idle": {"share": 0.5, "reward_failures": 0}, "failing": {"share": 0.5, "reward_failures": 1}}
    assert list(_of_those_that_took_part([], counts)) == ["failing"]


def test_a_warning_that_many_tasks_repeat_is_counted_and_the_runs_own_are_all_shown(tmp_path, capsys):
    console = Console(tasks=300)
    with console.showing_log(), console.writing_log(tmp_path / "run.log"):
        for task in range(300):
            logging.getLogger("grpo.data.prompts").warning("Skipping rows of task %d.", task)
        logging.getLogger("grpo.data.dataset").warning("Only this task has no answers.")
        for _ in range(3):
            logging.getLogger("grpo.supervisor.watch").warning("No progress.")
    printed = capsys.readouterr().err
    assert [printed.count(text) for text in ("Skipping", "Only this task", "No progress", "298 more")] == [2, 1, 3, 1]
    assert (tmp_path / "run.log").read_text().count("Skipping") == 300
