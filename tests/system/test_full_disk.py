"""`grpo check` on a full disk still lists the problems that it has found."""

import json
import random
import subprocess
import sys

import pytest

from tests.support.project import leave_out, reward


@pytest.fixture
def check(project):
    """The folder `disk` is a small tmpfs, in a mount namespace of its own."""
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        leave_out("can't make a small disk: allow user namespaces, or run as root")
    (project.folder / "disk").mkdir()

    def check(limit, settings, env=None):
        mounting = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o {limit} small disk && exec "$@"', "-"]
        command = [sys.executable, "-m", "grpo.main", "check", "--config", project.configure(settings)]
        project.launch([*mounting, *command], env)

    return check


def test_data_that_does_not_fit_the_runs_disk_is_one_problem_among_others(project, check):
    chance = random.Random(0)
    rows = (json.dumps({"prompt": f"Say {row}.", "notes": chance.randbytes(100_000).hex()}) for row in range(200))
    (project.folder / "train.jsonl").write_text("\n".join(rows))
    check("size=64k", {"run.dir": "disk/tiny", "rewards": ["math_answr"]})
    project.expect(2, "2 problems", "No space left", "run.dir", "Did you mean math_answer")


def test_a_disk_for_temporary_files_that_fills_up_is_the_last_problem(project, check):
    (project.folder / "train.jsonl").write_text('{"prompt": "cut')
    rewards = [reward("low_ids", workers=8)]  # each worker has a log file
    check("nr_inodes=8", {"rewards": rewards}, {"TMPDIR": str(project.folder / "disk")})
    project.expect(2, "train.jsonl, line 1", "No space left", "TMPDIR", "no further")
    assert "Traceback" not in project.output
