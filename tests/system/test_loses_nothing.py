"""What a run has done survives ruined weights, a suspension, a missing folder and a write that fails."""

import contextlib
import shutil
import signal
import time
from collections import Counter

import psutil
import pytest

import grpo
from tests.support.project import ENDLESS, SUPPORT, reward

ANY_LR = {"run.allow_changes": ["learner.lr"]}
NO_ROLLBACKS = {"learner.max_rollbacks": 0}


@pytest.mark.parametrize(("lr", "keep"), [(1e30, 1), (1e4, 2)])
def test_ruined_weights_are_never_saved(project, lr, keep):
    project.train({"learner.steps": 2, "checkpoint.keep": keep, "checkpoint.every": 1} | NO_ROLLBACKS)
    saved, weights = project.checkpoints, project.weights()
    with contextlib.suppress(grpo.RunError):
        project.train({"learner.steps": 4, "learner.lr": lr} | ANY_LR)
    assert (project.checkpoints, project.weights()) == (saved, weights)
    assert "Step 3, at a learning rate" in project.status["error"]["message"]
    assert project.train({"learner.lr": 1e-3}).step == 4


def test_a_last_step_that_ruins_the_weights_gives_no_model(project):
    with pytest.raises(grpo.RunError, match="has ruined the weights"):
        project.train({"learner.steps": 1, "learner.lr": 1e39} | NO_ROLLBACKS)
    assert not (project.run_dir / "model").exists()
    assert project.checkpoints == []


def test_weights_that_may_have_collapsed_do_not_displace_the_last_sound_ones(project, capsys):
    project.settings |= NO_ROLLBACKS
    project.train({"learner.steps": 2, "checkpoint.keep": 1, "checkpoint.every": 1, "rollout.drop_flat_groups": False})
    project.train(
        {"learner.steps": 4, "learner.lr": 0.5, "rollout.max_staleness": 0, "run.allow_changes": ["learner", "rollout"]}
    )
    assert project.checkpoints == ["step-000002", "step-000004"]
    assert "The model may have collapsed" in capsys.readouterr().err
    project.train({"learner.steps": 5, "learner.lr": 1e-3, "learner.max_rollbacks": 1})
    assert [(r["from_step"], r["to_step"]) for r in project.status["rollbacks"]] == [(4, 2)]


@pytest.mark.parametrize("kind", ["rewards", "environment"])
def test_a_suspension_counts_against_no_deadline(project, kind):
    waiting = [reward(name, timeout=4, on_timeout=0) for name in ("waiting", "waiting_async")]
    environment = {"use": f"{SUPPORT / 'task.py'}:Waiting", "timeout": 4, "workers": 1}
    settings = {"rewards": waiting} if kind == "rewards" else {"environment": environment, "sandbox.write": ["."]}
    project.start(settings | {"learner.steps": 1, "data.holdout": 2})
    held = ["held", "held-async"] if kind == "rewards" else ["held-environment"]
    project.wait_for(lambda: all((project.folder / name).exists() for name in held))
    job = project.survivors()
    for process in job:
        process.suspend()
    time.sleep(6.5)
    for process in job:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    time.sleep(0.2)  # in which a timer that has counted the suspension would go off
    (project.folder / "released").touch()
    project.expect(0)
    assert "timed out" not in (project.run_dir / "logs" / "run.log").read_text()
    assert project.evaluations[0]["unscored"] == 0


def test_a_run_whose_checkpoints_are_gone_is_not_erased(project, capsys):
    def interrupt(line):
        if line["step"] == 3:
            raise LookupError

    with pytest.raises(LookupError):
        grpo.train(project.config({"checkpoint.every": 2}), on_step=interrupt)
    capsys.readouterr()
    before = project.metrics, project.episodes
    (project.run_dir / "checkpoints").rename(project.folder / "moved")
    with pytest.raises(grpo.InputError, match=r"saved step 3, .* Put the checkpoints back"):
        project.train()
    assert (project.metrics, project.episodes) == before
    shutil.rmtree(project.folder / "moved" / "step-000003")
    (project.folder / "moved").rename(project.run_dir / "checkpoints")
    assert project.train().step == 6
    assert "Steps 3 to 3 are in no checkpoint" in capsys.readouterr().err


def test_a_run_whose_folder_is_replaced_ends_and_leaves_the_new_one_alone(project):
    def replace(line):
        if line["step"] == 2:
            project.run_dir.rename(project.folder / "old")
            for name in ("episodes", "logs"):
                (project.run_dir / name).mkdir(parents=True)

    with pytest.raises(grpo.RunError, match="was deleted or moved"):
        grpo.train(project.config(), on_step=replace)
    assert sorted(path.name for path in project.run_dir.rglob("*")) == ["episodes", "logs"]


def test_a_run_whose_folder_is_deleted_says_so(project):
    project.start(ENDLESS)
    project.wait_for_step(1)
    project.process.send_signal(signal.SIGSTOP)
    shutil.rmtree(project.run_dir)
    project.process.send_signal(signal.SIGCONT)
    project.expect(1, "deleted or moved")
    assert "Traceback" not in project.output
    assert "resumes" not in project.output


def test_a_step_whose_episodes_cannot_be_written_is_saved_with_them(project):
    in_the_way = project.run_dir / "episodes" / "step-000004.jsonl"
    with pytest.raises((grpo.RunError, OSError)) as failure:
        grpo.train(project.config(), on_step=lambda _: in_the_way.mkdir(exist_ok=True))
    assert project.checkpoints == ["step-000004"]
    assert f"{in_the_way}: Is a directory. Check" in str(failure.value)
    in_the_way.rmdir()
    project.train()
    assert [line["step"] for line in project.metrics] == [1, 2, 3, 4, 5, 6]
    assert Counter(episode["step"] for episode in project.episodes) == dict.fromkeys(range(1, 7), 8)
    assert set(Counter(episode["prompt_id"] for episode in project.episodes).values()) == {4}


def test_a_rewards_log_has_a_cap_and_keeps_its_end(project):
    project.train({"rewards": [reward("talkative", args={"megabytes": 4})], "learner.steps": 3})
    log = project.run_dir / "logs" / "reward-0.log"
    assert log.stat().st_size < 11e6
    assert log.read_text().endswith("The last line.\n")


def test_a_checkpoint_over_the_limit_on_a_files_size_is_named_as_such(project):
    process = project.start(NO_ROLLBACKS, ("backward holds", 1))
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
    (project.folder / "released").touch()
    project.expect(1, "file's size", "ulimit -f")
    assert "Traceback" not in project.output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"rewards": [reward("scaled", args={"factor": 1e30})], "learner.loss": "dr_grpo"},
            r"reward scaled gave \S+e\+29",
        ),
        (
            {"rewards": [reward("constant", args={"value": 1.7e308}) | {"name": n} for n in "ab"]},
            r"reward a gave 1.7e\+308",
        ),
    ],
    ids=["the gradient", "the sum"],
)
def test_a_huge_reward_is_blamed_for_an_overflow_of(project, settings, message):
    with pytest.raises(grpo.RunError, match=message) as failure:
        project.train(settings | {"learner.steps": 2})
    assert "learner.lr" not in str(failure.value)
    assert set(project.checkpoints) <= {"step-000000"}


def test_a_refusal_to_resume_does_not_promise_a_resume(project, capsys):
    project.train({"learner.steps": 1})
    capsys.readouterr()
    with pytest.raises(grpo.InputError, match="The config differs"):
        project.train({"learner.lr": 0.002})
    assert "resumes" not in capsys.readouterr().out
