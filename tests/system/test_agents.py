"""Whole runs with an agent."""

import shutil
from statistics import fmean

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.project import SUPPORT, reward
from tests.support.world import HERMES

AGENTS = SUPPORT / "agents"


@pytest.fixture(scope="session")
def tool_caller(tmp_path_factory):
    """A tiny model that has learned to call `look`, and then to say yes or no at random."""
    folder, model, tokenizer = tmp_path_factory.mktemp("tool-caller"), tiny.model(), tiny.tokenizer(HERMES)
    call = '<tool_call>{"name":"look","arguments":{"key":"k"}}</tool_call>'  # spaced as no client would write it
    texts = [
        f"look;user: Say {row}.<|end|>\n<|assistant|>{call}<|end|>\ntool: found<|end|>\n<|assistant|>{word}<|end|>"
        for row in (0, 1)
        for word in ("yes", "no!")
    ]
    batch, optimizer = torch.tensor(tokenizer(texts).input_ids), torch.optim.Adam(model.parameters(), 1e-2, (0.9, 0.9))
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 150)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.generation_config = transformers.GenerationConfig(eos_token_id=[tiny.EOS, tiny.END_OF_TURN])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def calling(project, tool_caller):
    (project.folder / "train.jsonl").write_text('{"prompt": "Say 0.", "answer": 0}\n{"prompt": "Say 1.", "answer": 1}')
    project.settings |= {"model.name": str(tool_caller), "rewards": [], "agent.workers": 2, "run.save_tokens": True}
    project.settings |= {"rollout.max_new_tokens": 80, "rollout.max_staleness": 0, "rollout.drop_flat_groups": False}
    project.settings |= {"learner.steps": 2, "learner.lr": 1e-5}
    return project


def check_it_trained_on_its_tool_calls(project):
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
    assert max(line["grad_norm"] for line in project.metrics) > 0
    for episode in project.episodes:
        assert [turn["role"] for turn in episode["turns"]] == ["assistant", "tool", "assistant"]
        assert episode["turns"][0]["tool_calls"][0]["function"] == {"name": "look", "arguments": {"key": "k"}}
        assert episode["rewards"]["agent"] == (episode["completion"] == "yes")
        assert (episode["calls"], len(episode["samples"]), episode["staleness"]) == (2, 1, 0)
    assert {(line["calls_per_episode"], line["samples_per_episode"]) for line in project.metrics} == {(2, 1)}
    assert sum(line["tool_calls"] for line in project.metrics) >= len(project.episodes)


@pytest.mark.parametrize("library", ["openai_agents", "pydantic_ai", "langchain"])
def test_a_frameworks_agent_trains_unchanged(calling, library):
    calling.start({"agent.use": f"{AGENTS}/with_{library}.py:run"})
    calling.expect(0)
    check_it_trained_on_its_tool_calls(calling)
    assert calling.output.count("will be ignored") == (library == "langchain")
    assert "process of its own" not in calling.output  # openai-agents is async, and its episodes share


def test_a_command_trains(calling):
    calling.start(
        {"agent.command": ["python", f"{AGENTS}/with_openai.py"], "learner.steps": 1, "rollout.group_size": 3}
    )
    calling.expect(0)
    check_it_trained_on_its_tool_calls(calling)


def test_an_agent_is_checked_evaluated_and_resumed(calling):
    settings = {"agent.use": f"{AGENTS}/with_openai.py:run", "data.eval": "train.jsonl", "eval.metric": "agent"}
    calling.grpo("check", "--config", calling.configure(settings | {"rewards": [reward("low_ids", weight=0.1)]}))
    calling.expect(0, "The agent gets row 0 as the prompt 'Say 0.'", "No episode was played", "set agent.max_context")
    calling.train()
    calling.train({"learner.steps": 3})
    check_it_trained_on_its_tool_calls(calling)
    assert [line["step"] for line in calling.metrics] == [1, 2, 3]
    assert [line["step"] for line in calling.evaluations] == [0, 2, 3]
    assert all(line["rewards"].keys() == {"low_ids", "agent"} for line in calling.evaluations + calling.metrics)


def test_a_run_that_is_killed_leaves_no_agent_behind(calling):
    command = ["sh", "-c", "setsid sleep 600 & touch started-$$; wait"]
    process = calling.start({"agent.command": command, "sandbox.write": ["."]})
    calling.wait_for(lambda: len(list(calling.folder.glob("started-*"))) == 2)
    process.kill()
    calling.expect(-9)


def test_an_agent_that_always_fails_ends_the_run_with_its_error(calling):
    calling.start({"agent.command": ["sh", "-c", "echo no such model >&2; exit 3"], "learner.steps": 50})
    calling.expect(1, "exited with code 3", "no such model")
    assert "Traceback" not in calling.output


FUSSY = """
import time
from histories import asker, user

def run(base_url, api_key, prompt):
    reply = asker(base_url, api_key)(user(prompt))[-1]["content"]
    time.sleep(0.2)
    if not reply:
        raise ValueError("an empty answer")
    return 1
"""


def test_an_agent_that_raises_on_half_of_the_answers_earns_half(terse, capsys):
    """Half of this model's first tokens end its answer."""
    (terse.folder / "fussy.py").write_text(FUSSY)
    shutil.copy(AGENTS / "histories.py", terse.folder)
    settings = {"agent.use": "fussy.py:run", "data.eval": "train.jsonl", "eval.samples": 1, "learner.steps": 2}
    terse.train(settings | {"rollout.group_size": 8, "rollout.max_staleness": 0, "learner.lr": 1e-6})
    for episode in terse.episodes:
        has_failed = not episode["completion"]
        assert episode["fate"] in ("trained", "flat")
        assert episode["reward"] == 1 - has_failed
        assert episode.get("penalized", False) == has_failed == ("an empty answer" in episode.get("error", ""))
        assert episode["fate"] == "flat" or (episode["advantage"] < 0) == has_failed
    assert 0.2 < fmean(line["reward"] for line in terse.metrics) < 0.8
    for line in terse.metrics:
        assert line["reward"] == line["rewards"]["agent"] == pytest.approx(1 - line["penalized_share"])
        assert line["agent_seconds"] > 0.19
    for line in terse.evaluations:
        assert (line["unscored"], 0 < line["penalized"] < 24) == (0, True)
        assert line["reward"] == line["score"] == line["pass@1"] == pytest.approx(1 - line["penalized"] / 24)
    assert ", the agent " in capsys.readouterr().out


def check_histories(project, settings, largest_gap):
    settings |= {"agent.use": f"{AGENTS}/histories.py:run", "agent.workers": 4, "rewards": [reward("low_ids")]}
    settings |= {"rollout.max_staleness": 0, "learner.steps": 2, "learner.groups_per_step": 3, "data.shuffle": False}
    project.train(settings | {"run.save_tokens": True, "rollout.drop_flat_groups": False})
    assert max(line["logprob_gap"] for line in project.metrics) < largest_gap
    shapes = {(episode["prompt_id"] % 3, episode["calls"], len(episode["samples"])) for episode in project.episodes}
    assert shapes == {(0, 3, 1), (1, 3, 3), (2, 5, 3)}


def test_the_learner_sees_each_call_of_each_kind_of_history_as_it_was_sampled(terse):
    check_histories(terse, {}, 1e-4)


@pytest.mark.vllm
@pytest.mark.xdist_group("vllm")
@pytest.mark.timeout(600)
def test_it_does_so_through_real_vllm_too(terse, real_url):
    check_histories(terse, {"generator.urls": [real_url]}, 1e-3)


def test_the_agents_of_a_mix_share_their_processes(terse):
    code = (
        "import os\nfrom histories import asker, user\n"
        "def run(base_url, api_key, level):\n"
        "    asker(base_url, api_key)(user('Q'))\n"
        "    return {'level': level, 'pid': os.getpid()}\n"
    )
    (terse.folder / "mine.py").write_text(code)
    shutil.copy(AGENTS / "histories.py", terse.folder)
    agents = {f"t{n}": {"agent": {"use": "mine.py:run", "args": {"level": n}, "workers": 2}} for n in range(5)}
    terse.settings.pop("data.train")
    terse.train({"tasks": agents, "rollout.drop_flat_groups": False, "learner.steps": 4})
    assert {(e["task"], e["rewards"]["level"]) for e in terse.episodes} == {(f"t{n}", n) for n in range(5)}
    assert len({episode["rewards"]["pid"] for episode in terse.episodes}) <= 2
