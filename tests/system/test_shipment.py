"""What a node gets of the users' project, and what it does not."""

import os
import sys
from functools import partial

import pytest

import grpo
from grpo.envs.kinds import environment_jobs
from grpo.orchestrator.bounds import bounds_of
from grpo.rollout.scorer import reward_jobs
from grpo.workers.cluster.shipment import Packed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    files = {
        "code": ["agent.py", "run.sh", "prompts/system.txt", "../library/shared.py"],
        "data": ["train.jsonl", "held_out/a.jsonl", "runs/a/episodes.jsonl"],
        "secrets": [".env", ".git/config", "deep/server.pem", "credentials.json"],
        "installed": ["venv/pyvenv.cfg", "venv/bin/python", "__pycache__/agent.pyc"],
    }
    for name in (name for names in files.values() for name in names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("# text")
    (folder / "run.sh").chmod(0o755)
    (folder / "link.txt").symlink_to("train.jsonl")
    (folder / "notes.txt").write_text("The key is abcd-1234-efgh.")
    (folder / "large.bin").touch()
    os.truncate(folder / "large.bin", 10**7 + 1)
    monkeypatch.setenv("SEARCH_KEY", "abcd-1234-efgh")
    monkeypatch.chdir(folder)
    installed = [path for path in sys.path if path.startswith((sys.prefix, sys.base_prefix))]
    monkeypatch.setattr(sys, "path", [*installed, str(tmp_path / "library")])
    return folder


def packed(folder, **sections):
    data = {"train": str(folder / "train.jsonl"), "eval": str(folder / "held_out")}
    config = grpo.Config(model={"name": "m"}, data=data, run={"dir": "runs/a"}, **sections)
    task = config.by_task["train"]
    return Packed(reward_jobs(task, []) + environment_jobs(task, []), bounds_of(config).private)


def names(files, folder):
    return {os.path.relpath(file, folder) for file in files}


def test_it_gets_the_code_and_no_data_secret_or_program_even_if_a_command_names_them(folder):
    named = ["venv/bin/python", "run.sh", "train.jsonl", "held_out/a.jsonl", ".env", "link.txt", ".git/config"]
    sent = packed(folder, agent={"command": [sys.executable, *(str(folder / name) for name in named)]})
    assert names(sent.contents, folder) == {"agent.py", "run.sh", "prompts/system.txt", "../library/shared.py"}
    assert names(sent.left_out, folder) == {"notes.txt", "large.bin"}


def test_built_in_rewards_need_no_file(folder):
    assert packed(folder, rewards=[{"use": "exact_match"}]).contents == {}


def test_settings_name_the_copy_of_what_was_sent_and_nothing_else(folder, tmp_path):
    sent = packed(folder, agent={"use": f"{folder}/agent.py:play"})
    copy = sent.shipment.unpack(sent.contents, tmp_path / "node")
    here = copy.path_of(folder)
    assert os.access(here / "run.sh", os.X_OK)
    assert (here / "../library/shared.py").read_text() == "# text"
    others = [f"{folder}/train.jsonl", str(tmp_path), "/", "agent.py", 3]
    moved = copy.pointing_here(partial(print, f"{folder}/agent.py:play", *others, deep={"in": [f"{folder}/prompts"]}))
    assert moved.args == (f"{here}/agent.py:play", *others)
    assert moved.keywords == {"deep": {"in": [f"{here}/prompts"]}}


def test_a_node_uses_its_own_files_only_if_it_has_all_with_the_same_code(folder):
    shipment = packed(folder, agent={"use": f"{folder}/agent.py:play"}).shipment
    (folder / "prompts/system.txt").write_text("It has changed, as a log would.")
    assert shipment.is_here()
    (folder / "agent.py").write_text("# older")
    assert not shipment.is_here()
    (folder / "agent.py").write_text("# text")
    (folder / "prompts/system.txt").unlink()
    assert not shipment.is_here()
