"""Runs with the environments of other libraries. The manual's page on them trains one of each through the command."""

import shutil

import pytest

from grpo import InputError
from grpo.data.rows import read_data
from tests.support.libraries import FOLDER, python_of


def data_of(project, settings):
    return read_data(project.config(settings).by_task["train"].data)


def verifiers(project, name, library="verifiers", **args):
    shutil.copy(FOLDER / f"{name}.py", project.folder)
    del project.settings["data.train"]
    project.settings |= {"rewards": [], "learner.steps": 2, "rollout.drop_flat_groups": False}
    return {"use": "verifiers", "args": {"name": name, "python": str(python_of(library)), **args}}


def test_reasoning_gym_gives_the_same_problems_again_and_none_of_an_evaluations(project, monkeypatch):
    settings = {
        "data.train": "reasoning-gym:word_sorting",  # whose words come out of a set
        "data.args": {"size": 30, "max_words": 3},
        "data.eval": {"path": "reasoning-gym:word_sorting", "args": {"seed": 28, "size": 5}},
        "data.holdout": 4,
    }
    data = data_of(project, settings)
    trained = {row.content for row in data.train}
    evaluated = {row.content for rows in data.evals.values() for row in rows}
    assert len(trained | evaluated) == 33
    assert not trained & evaluated
    assert "<answer>" in next(iter(data.train)).shown.system

    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert data_of(project, {"data.eval": None}).train.fingerprint == data.train.fingerprint


def test_a_misspelt_data_set_gets_a_suggestion(project):
    with pytest.raises(InputError, match=r"data: .*no data set chainsum\. Did you mean chain_sum\?"):
        data_of(project, {"data.train": "reasoning-gym:chainsum"})


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"data.args": {"size": 3}}, "data.args: is for a data set"),
        ({"data.train": "reasoning-gym:gcd", "rewards": []}, "use: reasoning_gym"),
        ({"data.train": "verifiers"}, "agent.use: verifiers"),
        ({"environment": {"use": "verifiers"}}, "agent.use"),
        ({"environment": {"use": "openenv"}}, "environment.args: needs either `url`"),
        ({"environment": {"use": "openenv", "args": {"ulr": "x"}}}, "environment.args.ulr: .*Did you mean url"),
        ({"environment": {"use": "openenv", "args": {"command": ["serve"]}}}, "{port}"),
        ({"agent": {"use": "verifiers", "args": {"name": "x"}}}, "agent.args.python: is required"),
        ({"agent": {"use": "verifiers", "args": {"name": "x", "python": "y"}}}, "data.train: .*only its own"),
        ({"data.train": None, "agent": {"use": "verifiers", "args": {"name": "x", "python": "y"}}}, "no file"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, settings, told):
    with pytest.raises(InputError, match=told):
        project.config(settings)


def test_a_taskset_runs_here_confined_in_one_process_and_sends_nothing_away(project):
    agent = verifiers(project, "with_a_taskset") | {"weights": {"process": 0.0}}
    evaluation = {"path": "verifiers", "args": {"split": "test"}}
    project.start({"agent": agent, "data.eval": evaluation}, env={"PRIME_API_KEY": "not-a-key-of-anyone"})
    project.expect(0, "Leaving 1 rows out of training")
    rewards = [episode["rewards"] for episode in project.episodes]
    processes = {one.pop("process") for one in rewards}
    assert rewards == [{"confined": 1, "stayed_here": 1, "turns": 1}] * 16
    assert len(processes) <= 2  # those that async agents share
    assert [line["reward"] for line in project.evaluations] == [3, 3]


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ({"env": {"player": {"runtime": {"type": "prime"}}}}, "env.player.runtime: cloud runtimes are off"),
        ({"settings": {"task": {"judges": [{"id": "reference"}]}}}, "judges.0: would send the episodes"),
    ],
)
def test_what_would_reach_the_cloud_is_refused(project, monkeypatch, args, told):
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("PRIME_API_KEY", raising=False)
    with pytest.raises(InputError, match=told):
        data_of(project, {"agent": verifiers(project, "with_a_taskset", **args)})


def test_load_environment_gives_its_data_its_rewards_and_its_evaluation_set(project):
    agent = verifiers(project, "with_load_environment", "verifiers-classic", settings={"count": 3})
    project.start({"agent": agent | {"weights": {"length": 0.01}}, "data.eval": "verifiers"})
    project.expect(0, "Data: 3 rows", "Evaluation set eval: 2 rows")
    for episode in project.episodes:
        assert episode["rewards"].keys() == {"knows_its_row", "length"}
        assert episode["reward"] == pytest.approx(2 + 0.01 * episode["rewards"]["length"])
    assert max(episode["rewards"]["length"] for episode in project.episodes) > 0
