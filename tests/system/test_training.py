"""Whole runs that go well."""

import importlib.metadata
import json
import os
import pty
import re
import subprocess
import sys
import threading
from collections import Counter
from statistics import fmean

import pytest
import torch
import transformers

import grpo
from tests.support import naive, tiny
from tests.support.project import ENDLESS, reward
from tests.support.scripted_server import COMPLETE, LOAD, Fault, ScriptedServer

LEARNING = {"learner.steps": 45, "learner.lr": 0.002, "rollout.group_size": 8, "rollout.drop_flat_groups": False}


def assert_learned(metrics):
    rewards = [line["reward"] for line in metrics]
    assert fmean(rewards[:2]) < 0.4
    assert fmean(rewards[-3:]) > 0.7


@pytest.mark.parametrize("max_staleness", [0, 1, 4])
def test_it_learns_within_the_staleness_bound(project, max_staleness):
    bound = {"rollout.max_staleness": max_staleness, "rollout.on_stale": "wait"}
    result = project.train(LEARNING | bound | {"rollout.temperature": 0.8})
    assert (result.state, result.step, result.model_dir) == ("finished", 45, project.run_dir / "model")
    assert_learned(project.metrics)
    assert max(project.staleness()) == max(line["staleness_max"] for line in project.metrics) == max_staleness
    assert all(line["logprob_gap"] < 1e-3 for line in project.metrics if not line["staleness_max"])
    model = transformers.AutoModelForCausalLM.from_pretrained(result.model_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model_dir)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Say 1."}], add_generation_prompt=True)
    assert naive.distributions(model, prompt["input_ids"], [0])[0, 4:68].exp().sum() > 0.6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_learns_in_bfloat16_with_a_kl_term(project, device):
    settings = LEARNING | {"model.dtype": "bfloat16", "learner.kl_coef": 0.01, "learner.activation_checkpointing": True}
    project.start(settings, prefix=["env"] if device == "cuda" else [])  # a GPU gets a new process, not a fork
    project.expect(0, f"on {device}", "in bfloat16")
    assert_learned(project.metrics)
    assert project.metrics[0]["kl"] == 0 < project.metrics[-1]["kl"]
    assert project.metrics[0]["logprob_gap"] < 0.06


def test_a_run_that_is_short_of_memory_says_what_to_keep_and_ends_at_the_same_weights(project):
    settings = {"rollout.max_staleness": 0, "learner.steps": 2}
    expected = naive.load(project.train(settings).model_dir).state_dict()
    project.run_dir = project.folder / "short"
    project.start({"run.dir": str(project.run_dir)}, ("memory is short", 1))
    project.expect(0, "ran out of memory", "Keep these settings", "learner.micro_batch_tokens=")
    torch.testing.assert_close(naive.load(project.run_dir / "model").state_dict(), expected, atol=2e-5, rtol=0)


def test_without_weight_syncing_the_gap_is_reported_and_nothing_is_learned(project, tiny_model, capsys):
    """The same run twice. The second server answers 200 and the right checksum, but keeps its first weights."""
    settings = LEARNING | {"rollout.max_staleness": 0}
    with ScriptedServer(tiny_model).running() as server:
        project.train(settings | {"generator.urls": [server.url]})
    assert_learned(project.metrics)
    assert "GAP" not in capsys.readouterr().err
    project.run_dir = project.folder / "unsynced"
    with ScriptedServer(tiny_model, [Fault(LOAD, "pretend")]).running() as server:
        project.train({"generator.urls": [server.url], "run.dir": str(project.run_dir)})
    with pytest.raises(AssertionError):
        assert_learned(project.metrics)
    assert "LOG-PROBABILITY GAP" in capsys.readouterr().err


@pytest.mark.parametrize(("max_staleness", "requests"), [(0, 4), (2, 8)])
def test_generation_overlaps_learning_up_to_the_bound(project, tiny_model, max_staleness, requests):
    """The learner is held in step 2. Groups for later steps are sampled meanwhile, and then requests stop."""
    with ScriptedServer(tiny_model).running() as server:
        settings = {"generator.urls": [server.url], "rollout.max_staleness": max_staleness}
        process = project.start(settings, ("backward holds", 2))
        project.wait_for((project.folder / "held").exists)
        project.wait_for(lambda: server.calls[COMPLETE] >= requests)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        assert server.calls[COMPLETE] == requests
        assert server.requests[-1]["label"].endswith("-1")
        (project.folder / "released").touch()
        project.expect(0)
        assert server.calls[COMPLETE] == 12  # none is sampled in vain at the end


def test_the_run_folder(project):
    project.start({"run.save_tokens": True, "rewards": [reward("flat_for_some", weight=2)], "rollout.max_staleness": 0})
    project.expect(0, "Generator: transformers", "step 6/6")
    assert project.output.splitlines()[-1] == f"The model is in {project.run_dir / 'model'}"
    assert "\x1b" not in project.output + (log := (project.run_dir / "logs" / "run.log").read_text())
    assert "step 6/6" in log
    expected = {"format": 2, "state": "finished", "step": 6, "checkpoint_step": 6, "stop_reason": "steps"}
    assert project.status.items() >= expected.items()
    assert grpo.load_config(project.run_dir / "config.yaml") == project.config()

    tokenizer = tiny.tokenizer()
    for line in project.metrics:
        episodes = [episode for episode in project.episodes if episode["step"] == line["step"]]
        trained = [episode for episode in episodes if episode["fate"] == "trained"]
        assert len(trained) == 8
        assert line["reward"] == pytest.approx(fmean(episode["reward"] for episode in episodes))
        assert line["trained_tokens"] == sum(len(episode["completion_ids"]) for episode in trained)
        assert +Counter(line["fates"]) == Counter(episode["fate"] for episode in episodes)
    for episode in project.episodes:
        assert episode["fate"] == ("flat" if episode["prompt_id"] % 3 == 0 else "trained")
        assert episode["reward"] == 2 * episode["rewards"]["flat_for_some"]
        assert tokenizer.decode(episode["prompt_ids"]).endswith(f"{episode['prompt_id']}.<|end|><|assistant|>")
        assert tokenizer.decode(episode["completion_ids"], skip_special_tokens=True) == episode["completion"]
        assert len(episode["logprobs"]) == len(episode["completion_ids"])


def test_the_summary_names_the_bottleneck_and_a_trace_can_be_had(project, capsys):
    slow = reward("slow_for_some", args={"seconds": 1})
    project.train({"rewards": [slow], "rollout.max_staleness": 0, "data.shuffle": False, "run.profile_step": 2})
    assert re.search(r"bottleneck is rewards.*`workers`", capsys.readouterr().out)
    trace = json.loads((project.run_dir / "logs" / "trace-step-000002.json").read_text())
    assert any(event.get("name") == "aten::mm" for event in trace["traceEvents"])


def test_a_mastered_task_finishes_cleanly(project, capsys):
    settings = {
        "rewards": [reward("any_low_id")],
        "learner.steps": 5000,
        "learner.lr": 0.01,
        "rollout.max_new_tokens": 1,
    }
    result = project.train(settings)
    assert (result.state, result.stop_reason) == ("finished", "mastered")
    assert 0 < result.step < 5000
    assert "the task is mastered" in capsys.readouterr().out
    assert (result.model_dir / "model.safetensors").exists()
    assert project.train() == result


@pytest.mark.parametrize(
    ("policy", "fates"),
    [("keep", {"trained"}), ("penalize", {"trained", "flat"}), ("mask", {"truncated"}), ("drop_group", {"truncated"})],
)
def test_each_truncation_policy(project, tmp_path, policy, fates):
    model = tiny.save(tmp_path / "terse")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(60))}))
    project.train({"model.name": str(model), "rollout.truncated": policy, "learner.lr": 1e-6, "learner.steps": 10})
    cut = [episode for episode in project.episodes if episode["finish_reason"] == "length"]
    assert cut
    assert {episode["fate"] for episode in cut} <= fates
    assert all((episode["reward"] == 0) == (policy == "penalize") for episode in cut)
    whole = {e["fate"] for e in project.episodes if e["finish_reason"] == "stop"}
    assert ("truncated" in whole) == (policy == "drop_group")


@pytest.mark.parametrize("on_stale", ["wait", "drop"])
def test_slow_groups_are_waited_for_or_sampled_again(project, on_stale):
    slow = reward("slow_for_some", args={"seconds": 3 if on_stale == "drop" else 0.5}, workers=4)
    settings = {"rewards": [slow], "rollout.max_staleness": 1, "rollout.on_stale": on_stale, "data.shuffle": False}
    project.train(settings | {"learner.steps": 8})
    fates = [episode["fate"] for episode in project.episodes if (episode["prompt_id"], episode["epoch"]) == (0, 0)]
    assert max(project.staleness()) <= 1
    assert set(fates[:4]) == ({"trained"} if on_stale == "wait" else {"stale"})
    assert fates.count("trained") <= 4


def test_a_terminal_shows_progress_and_a_sample_as_plain_text(project):
    (project.folder / "train.jsonl").write_text(json.dumps({"prompt": "[red]\x1b]0;owned\x07 hello"}))
    screen, terminal = pty.openpty()
    project.start(ENDLESS, stdout=terminal, env={"TERM": "xterm", "COLUMNS": "120"})
    os.close(terminal)
    seen = bytearray()

    def watch():
        try:
            while data := os.read(screen, 4096):
                seen.extend(data)
        except OSError:  # how a terminal says that its other end has closed
            os.close(screen)

    (watcher := threading.Thread(target=watch)).start()
    project.wait_for(lambda: b"reply (" in seen)
    project.process.terminate()
    project.expect(143)
    watcher.join(10)
    assert rb"[red]\x1b]0;owned\x07 hello" in seen
    assert b"\x1b]0;" not in seen
    assert re.search(rb"reward \d\.\d+ .* tokens/s .* left", seen)


def test_a_terminal_that_closes_does_not_end_the_run(project):
    screen, terminal = pty.openpty()
    process = project.start(ENDLESS, stdout=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    project.wait_for_step(1)
    os.close(screen)
    project.wait_for_step(len(project.metrics) + 100)
    process.terminate()
    project.expect(143)


def test_help_and_config_errors_answer_without_torch(project):
    def imports(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "grpo.main", *arguments]
        result = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=60, check=False)
        assert not re.search(r"\| +(torch|transformers)$", result.stderr, re.MULTILINE)
        assert "Traceback" not in result.stderr
        return result

    assert "export" in imports("--help").stdout
    assert imports("--version").stdout == f"grpo {importlib.metadata.version('grpo')}\n"
    assert "--config" in imports("check", "--help").stdout
    refused = imports("train", "--config", "quickstart", "learner.stesp=3")
    assert refused.returncode == 2
    assert "learner.stesp: unknown key. Did you mean steps?" in refused.stderr
    assert not (project.folder / "runs").exists()


@pytest.mark.timeout(600)
def test_the_quickstart_takes_a_step_on_its_real_model(project, smol_model):
    overrides = ["learner.steps=1", "learner.groups_per_step=1", "learner.max_rollbacks=0", "rollout.group_size=2"]
    result = grpo.train("quickstart", [f"run.dir={project.run_dir}", "generator.backend=transformers", *overrides])
    assert result.step == 1
    assert all(line["logprob_gap"] < 0.06 for line in project.metrics)
    assert any(re.search(r"\d", episode["completion"]) for episode in project.episodes)
