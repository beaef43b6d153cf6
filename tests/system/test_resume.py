"""Checkpoints, and the same command run again."""

import json
import random
import re
import shutil
import signal
import time
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

import grpo
from tests.support.project import reward

SYNCHRONOUS = {
    "rollout.max_staleness": 0,
    "rewards": [reward("flat_for_some", workers=2)],
    "learner.kl_coef": 0.1,
    "learner.schedule": "cosine",
    "learner.warmup_steps": 3,
    "learner.steps": 20,
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_interrupted_run_ends_with_the_same_weights(project, dtype):
    project.train(SYNCHRONOUS | {"model.dtype": dtype})
    whole = project.weights(), project.episodes, [line["kl"] for line in project.metrics]
    shutil.rmtree(project.run_dir)
    process = project.start({"checkpoint.every": 4}, ("backward holds", 7))
    project.wait_for((project.folder / "held").exists)
    process.send_signal(number := signal.SIGKILL if dtype == "float32" else signal.SIGTERM)
    project.expect(-number if number == signal.SIGKILL else 143)
    assert project.checkpoints[-1] == ("step-000004" if number == signal.SIGKILL else "step-000006")
    project.train()
    assert (project.weights(), project.episodes, [line["kl"] for line in project.metrics]) == whole


@pytest.mark.timeout(900)
def test_twenty_kills_lose_no_prompt_and_repeat_none(project):
    """The first ten starts wait for slow groups, and the others train them when they arrive."""
    rows, chance = 120, random.Random(0)
    (project.folder / "train.jsonl").write_text(
        "\n".join(json.dumps({"prompt": "Go.", "answer": n}) for n in range(rows))
    )
    slow = reward("slow_for_some", args={"seconds": 0.1}, weight=0)
    settings = {"rewards": [reward("flat_for_some"), slow], "checkpoint.every": 2, "checkpoint.keep": 1}
    settings |= {"learner.steps": 135, "learner.lr": 1e-5, "rollout.on_stale": "wait"}
    for kill in range(20):
        if kill == 10:
            assert 0 <= min(project.staleness()) <= max(project.staleness()) <= 2
            settings["rollout.on_stale"] = "keep"
        process = project.start(settings)
        if kill % 5:  # some wait for a checkpoint, so that the run gets on however slow the machine is
            sign = "\nSaved " if kill % 5 == 4 else "\nstep "
            project.wait_for(lambda sign=sign: sign in project.output)
        time.sleep(chance.uniform(0, 0.2 if kill % 5 else 0.8))
        process.kill()
        project.expect(-signal.SIGKILL)
    assert project.status["checkpoint_step"] > 2
    project.train()
    assert [line["step"] for line in project.metrics] == list(range(1, 136))
    settled = Counter((episode["epoch"], episode["prompt_id"]) for episode in project.episodes)
    assert {settled[epoch, row] for epoch in range(3) for row in range(rows)} == set(settled.values()) == {4}
    assert set(Counter(episode["group_id"] for episode in project.episodes).values()) == {4}
    assert min(project.staleness()) == 0
    assert project.checkpoints == ["step-000135"]


def test_a_finished_run_says_so_and_more_steps_continue_it(project, capsys):
    project.train()
    weights, status = project.weights(), project.status
    assert project.train().step == 6
    assert "has finished already" in capsys.readouterr().out
    assert project.status == status
    assert grpo.train(project.run_dir / "config.yaml", ["learner.steps=8"]).step == 8
    assert [line["step"] for line in project.metrics] == list(range(1, 9))
    assert project.weights() != weights


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [("__0_0_0.distcp", flip_a_bit), ("checkpoint.json", flip_a_bit), (".metadata", lambda path: path.unlink())],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(project, capsys, file, damage):
    project.train({"checkpoint.every": 3})
    damage(project.run_dir / "checkpoints" / "step-000006" / file)
    project.train({"learner.steps": 7})
    output = capsys.readouterr()
    assert "step-000006 is damaged" in output.err
    assert f"Resuming from {project.run_dir}/checkpoints/step-000003" in output.out
    assert [line["step"] for line in project.metrics] == list(range(1, 8))


def test_with_no_whole_checkpoint_nothing_is_overwritten(project):
    project.train()
    flip_a_bit(project.run_dir / "checkpoints" / "step-000006" / "__0_0_0.distcp")
    with pytest.raises(grpo.InputError, match=r"Every checkpoint .* is damaged"):
        project.train({"learner.steps": 7})
    shutil.rmtree(project.run_dir / "checkpoints")
    with pytest.raises(grpo.InputError, match="no checkpoint to continue from"):
        project.train()
    assert (len(project.metrics), project.status["state"]) == (6, "finished")


def test_changes_are_refused_by_name_unless_allowed(project, tmp_path, tiny_model):
    project.train()
    saved = (project.run_dir / "config.yaml").read_text()
    data = project.folder / "train.jsonl"
    data.write_text("\n".join(data.read_text().splitlines()[:5]))
    changes = {"learner.lr": 0.002, "rewards": [reward("low_ids", weight=2)], "learner.steps": 8}
    with pytest.raises(grpo.InputError) as refusal:
        project.train(changes | {"model.name": str(shutil.copytree(tiny_model, tmp_path / "other"))})
    assert "learner.lr: was 0.001, is 0.002" in str(refusal.value)
    assert "run.allow_changes=[model.name, data.train, rewards.low_ids.weight, learner.lr]" in str(refusal.value)
    assert ((project.run_dir / "config.yaml").read_text(), project.status["state"]) == (saved, "finished")
    project.train({"run.allow_changes": ["model.name", "data", "learner.lr", "rewards"]})
    assert project.metrics[-1]["lr"] == 0.002
    assert all(episode["prompt_id"] < 5 for episode in project.episodes if episode["step"] > 6)


def test_what_does_not_decide_the_result_may_change(project):
    project.train()
    data = project.folder / "train.jsonl"
    (project.folder / "moved.jsonl").write_text(data.read_text(), encoding="utf-16", newline="\r\n")
    free = {"data.train": "moved.jsonl", "learner.micro_batch_tokens": 9, "rewards": [reward("low_ids", timeout=9)]}
    assert project.train(free | {"learner.steps": 7}).step == 7


def test_a_folder_that_is_no_run_is_left_alone(project):
    (project.run_dir / "model").mkdir(parents=True)
    with pytest.raises(grpo.InputError, match="no run's folder"):
        project.train()
    assert [path.name for path in project.run_dir.iterdir()] == ["model"]


def test_a_later_format_is_refused(project):
    project.run_dir.mkdir(parents=True)
    (project.run_dir / "status.json").write_text('{"format": 3}')
    with pytest.raises(grpo.InputError, match="Upgrade grpo"):
        project.train()


def test_a_change_that_leaves_room_for_fewer_prompts_starts_the_data_again(project, capsys):
    project.train({"learner.steps": 2, "data.shuffle": False, "rollout.max_staleness": 0})
    longer = {"rollout.max_new_tokens": 496, "rollout.group_size": 2, "run.allow_changes": ["rollout"]}
    project.train(longer | {"learner.steps": 3})
    assert re.search(r"6 prompts .*context.* 24", capsys.readouterr().err)
    assert {e["prompt_id"] for e in project.episodes if e["step"] == 3} == {0, 4}


def test_steps_go_on_beside_a_checkpoint_which_holds_its_own_steps_weights(project):
    settings = {"rollout.max_staleness": 0, "learner.steps": 8, "checkpoint.every": 4}
    project.train(settings)
    expected = project.weights()
    shutil.rmtree(project.run_dir)
    project.start({}, ("tensors' save holds", 2))
    project.wait_for_step(8)  # while not a tensor of step 4 has been read
    assert "Saved" not in project.output
    (project.folder / "released").touch()
    project.expect(0, "Saved checkpoints/step-000004", "Saved checkpoints/step-000008")
    for later in ("checkpoints/step-000008", "model"):
        shutil.rmtree(project.run_dir / later)
    project.train()
    assert project.weights() == expected


def test_without_room_for_a_snapshot_the_steps_wait(project, monkeypatch, capsys):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000, total=1000))
    project.train({"checkpoint.every": 2, "checkpoint.keep": 3, "rewards": [reward("low_ids", workers=None)]})
    assert capsys.readouterr().out.count("Steps wait for checkpoints") == 1
    assert project.checkpoints == ["step-000002", "step-000004", "step-000006"]
