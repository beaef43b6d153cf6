"""Objectives, LoRA, evaluation, and the commands around a run."""

import json
import logging
import re
import shutil
import subprocess
import sys
from statistics import fmean
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp

import grpo
from grpo.commands.check.memory import show_memory
from grpo.commands.check.run_trial import place_here
from grpo.commands.export import export
from grpo.model import hardware
from grpo.model.placement import place
from grpo.model.source import Source
from tests.support import naive
from tests.support.project import read_lines, reward
from tests.support.scripted_server import ScriptedServer
from tests.system.test_training import LEARNING, assert_learned

LORA = {"model.lora": {"rank": 8}, "learner.lr": 0.003}
EVALUATING = {"data.holdout": 6, "eval.every": 2, "eval.samples": 3, "eval.pass_reward": 0.5}


@pytest.mark.parametrize("loss", ["grpo", "dr_grpo", "gspo", "cispo"])
def test_each_objective_learns(project, loss):
    project.train(LEARNING | {"learner.loss": loss, "rollout.max_staleness": 1})
    assert_learned(project.metrics)
    group = [episode for episode in project.episodes if episode["group_id"] == 0]
    unscaled = group[0]["reward"] - fmean(episode["reward"] for episode in group)
    assert (group[0]["advantage"] == pytest.approx(unscaled)) == (loss == "dr_grpo")


def test_lora_learns_resumes_and_saves_only_what_it_trains(project, tiny_model):
    project.train(LEARNING | LORA | {"rollout.max_staleness": 0, "learner.steps": 30})
    project.train({"learner.steps": 60})
    assert_learned(project.metrics)
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
    saved = dcp.FileSystemReader(project.run_dir / "checkpoints" / "step-000060").read_metadata().state_dict_metadata
    assert all(".lora_" in name for name in saved)
    adapted = peft.PeftModel.from_pretrained(naive.load(tiny_model), project.run_dir / "adapter").merge_and_unload()
    torch.testing.assert_close(naive.load(project.run_dir / "model").state_dict(), adapted.state_dict())
    export(project.run_dir, "last", None)
    assert (project.run_dir / "exports" / "step-000060" / "model.safetensors").read_bytes() == project.weights()


def test_evaluations_show_the_gain_on_prompts_that_were_never_trained(project, capsys):
    (project.folder / "other.jsonl").write_text(json.dumps({"prompt": "Other.", "answer": 1}))
    project.train(LEARNING | EVALUATING | {"eval.every": 20, "data.eval": {"a/b": "other.jsonl"}})
    assert sorted((line["step"], line["set"]) for line in project.evaluations) == [
        (step, name) for step in (0, 20, 40, 45) for name in ("a/b", "holdout")
    ]
    first, *_, last = (line for line in project.evaluations if line["set"] == "holdout")
    assert last["reward"] - first["reward"] > 4 * (first["reward_stderr"] + last["reward_stderr"]) > 0
    assert first["pass@1"] < last["pass@1"] <= last["pass@3"]
    episodes = read_lines(project.run_dir / "evaluations" / "step-000020-holdout.jsonl")
    assert (len(episodes), {episode["policy_version"] for episode in episodes}) == (18, {20})
    assert {e["prompt_id"] for e in episodes}.isdisjoint(e["prompt_id"] for e in project.episodes)
    assert "eval at step 45  holdout: reward 0." in capsys.readouterr().out


def test_the_best_checkpoint_outlasts_newer_ones_and_can_be_exported_and_scored(project):
    """The evaluation wants the opposite of what is trained, so the first one after the start is the best."""
    (project.folder / "contrary.py").write_text(
        "def f(completion_ids, answer):\n"
        "    shares = [sum(4 <= t < 68 for t in ids) / len(ids) + sum(ids) / 1e6 for ids in completion_ids]\n"
        "    return [-share if answer[0] < 0 else share for share in shares]\n"
    )
    rows = (json.dumps({"prompt": f"Say {row}!", "answer": -1}) for row in range(8))
    (project.folder / "test.jsonl").write_text("\n".join(rows))
    settings = {"rewards": [{"use": "contrary.py:f", "workers": 1}], "data.eval": "test.jsonl", "eval.samples": 8}
    settings |= {"eval.every": 10, "checkpoint.every": 5, "checkpoint.keep": 1, "learner.steps": 20}
    project.train(LEARNING | settings)
    project.train({"learner.steps": 30})
    assert [line["step"] for line in project.evaluations] == [0, 10, 20, 30]
    assert (project.status["best_step"], project.checkpoints) == (10, ["step-000010", "step-000030"])

    project.grpo("export", project.run_dir, "--step", "best", "--output", "best")
    project.expect(0, "The model of step 10 is in")
    project.grpo("eval", "--config", "tiny.yaml", "model.name=best")
    project.expect(0, "eval: reward -0.")
    project.grpo("eval", "--config", "tiny.yaml")
    project.expect(0)
    scored = project.folder / "runs" / "tiny-eval"
    # Both calls' scores and episodes are kept: the best model's, and the starting one's.
    for line, step in zip(read_lines(scored / "eval.jsonl"), (1, 0), strict=True):
        assert line["reward"] == pytest.approx(project.evaluations[step]["reward"], abs=0.01)
        episodes = read_lines(scored / "evaluations" / f"call-{line['call']:06d}-{line['set']}.jsonl")
        assert fmean(episode["reward"] for episode in episodes) == pytest.approx(line["reward"])
    for step, output, message in [
        ("20", None, "Choose from: 10, 30"),
        ("10", project.folder / "best", "exists already"),
    ]:
        with pytest.raises(grpo.InputError, match=message):
            export(project.run_dir, step, output)


def test_an_evaluation_is_no_part_of_a_steps_metrics_and_other_rows_are_scored_anew(project):
    (project.folder / "logs.py").write_text(
        "def f(completion_ids, answer, log_metric):\n"
        "    log_metric('held_out', answer[0] < 0)\n"
        "    return [sum(ids) / 1e3 + answer[0] for ids in completion_ids]\n"
    )
    for steps, answer in [(2, -1), (3, -100)]:
        (project.folder / "test.jsonl").write_text(json.dumps({"prompt": "Other.", "answer": answer, "gold": -999}))
        project.train(
            {"rewards": [{"use": "logs.py:f", "workers": 1}], "data.eval": "test.jsonl", "learner.steps": steps}
        )
    assert project.metrics[0]["logged"] == {"held_out": 0}
    assert project.status["best_step"] == 3  # though step 2 has the higher score
    project.train({"data.eval": {"path": "test.jsonl", "answer": "gold"}, "learner.steps": 4})
    assert project.status["best_step"] == 4


def test_evaluating_changes_nothing_that_is_learned_and_a_resume_takes_it_again(project):
    settings = EVALUATING | {"rollout.max_staleness": 0, "checkpoint.every": 4}
    project.train(settings | {"eval.every": None})
    expected = project.weights()
    shutil.rmtree(project.run_dir)
    project.train(settings)
    lines = [line | {"seconds": 0} for line in project.evaluations]
    assert project.weights() == expected
    shutil.rmtree(project.run_dir / "checkpoints" / "step-000006")
    shutil.rmtree(project.run_dir / "model")
    project.train()
    assert ([line | {"seconds": 0} for line in project.evaluations], project.weights()) == (lines, expected)


def test_an_evaluation_that_is_stuck_ends_the_run(project):
    slow = reward("slow_for_some", args={"seconds": 20})
    with pytest.raises(grpo.RunError, match=r"rewards\.slow_for_some\.timeout"):
        project.train({"rewards": [slow], "data.eval": "train.jsonl", "supervisor.stall_timeout": 3})


def test_check_shows_a_prompt_and_tries_the_rewards_without_a_run(project):
    project.grpo("check", "--config", project.configure({"rewards": [{"use": "exact_match", "workers": 1}]}))
    scores = "exact_match gives 1 1 1 1 for the gold value; 0 0 0 0 for"
    project.expect(0, "<s>user: Say 0.<|end|><|assistant|>", "24 prompts of 15 to 25 tokens", scores, "here it needs")
    assert "Warning" not in project.output
    project.grpo("check", "--sample", "--config", "tiny.yaml", "rollout.max_new_tokens=1", "data.template=Hi {prompt}")
    project.expect(0, "of the completions are cut short", "groups (0%) have a signal", "would teach it anything")
    assert not project.run_dir.exists()


def test_check_reports_every_problem(project):
    (project.folder / "broken.py").write_text("import no_such_package")
    rewards = [reward("misbehaving", args={"how": "raise"}), "broken.py:f", reward("low_ids"), "math_answr"]
    settings = {"rewards": rewards, "learner.loss": "broken.py:loss", "model.lora": {"targets": ["qproj"]}}
    project.grpo("check", "--config", project.configure(settings))
    found = [
        "ZeroDivisionError",
        "rewards.f: importing",
        "Did you mean math_answer",
        "learner.loss: importing",
        "q_proj",
    ]
    project.expect(2, "5 problems", "low_ids gives", *found)
    (project.folder / "train.jsonl").write_text('{"prompt": "cut')
    project.grpo("check", "--config", "tiny.yaml")
    project.expect(2, "5 problems", "train.jsonl, line 1", *found[1:])


def test_check_samples_here_and_leaves_the_runs_servers_alone(project, tiny_model):
    with ScriptedServer(tiny_model).running() as server:
        project.grpo("check", "--sample", "--config", project.configure({"generator.urls": [server.url]}))
        project.expect(0, "leaves the servers of generator.urls alone", "Generator: transformers", "Row ")
    assert not server.calls


def test_check_leaves_this_nodes_gpus_to_the_learner_of_a_config_for_several_nodes(project, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_count", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    config = project.config({"generator.backend": "vllm", "generator.nodes": 1, "generator.replicas": 16})
    kind, placement = place_here(config)
    assert (kind, placement.generators, len(placement.idle)) == ("attached", (), 7)


def test_check_warns_of_a_model_that_does_not_fit(project, tmp_path):
    folder = shutil.copytree(project.settings["model.name"], tmp_path / "huge")
    shape = json.loads((folder / "config.json").read_text()) | {"hidden_size": 10**5, "intermediate_size": 10**6}
    (folder / "config.json").write_text(json.dumps(shape))
    project.grpo("check", "--config", project.configure({"model.name": str(folder)}))
    # 600 billion parameters, at 16 bytes each; one matrix's gradient on its way; and a twentieth for the allocator.
    project.expect(0, "600,065 million parameters", "on each GPU: 10,5", "Warning: With one rank on cpu")


def test_check_counts_an_embedded_generator_that_shares_the_learners_gpu(project, tiny_model, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    card = SimpleNamespace(total_memory=48e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    config, source = project.config({"model.dtype": "float32"}), Source.open(str(tiny_model))

    def needed(*gpus):
        show_memory(config, source, 10**6, "embedded", place(list(gpus), config.generator, "embedded"))
        return float(re.search(r"needs about ([\d,.]+) GB", caplog.messages[-1])[1].replace(",", ""))

    # Episodes this long fill the generator's cache: four fifths of its 0.3 of the card.
    assert needed("0") - needed("0", "1") == pytest.approx(0.8 * 0.3 * 48, abs=0.11)


def test_the_command_asks_torch_to_compile_no_kernel_of_its_own_accord(project, monkeypatch):
    """torch 2.13 would need a C compiler for the first forward pass on a GPU. It reads the switch on import."""
    monkeypatch.delenv("TORCH_DISABLE_NATIVE_JIT")
    launcher = (
        "import os, sys, grpo.main\n"
        "def tell(event, details):\n"
        "    if event == 'import' and details[0] == 'torch':\n"
        "        print(os.environ.get('TORCH_DISABLE_NATIVE_JIT'), flush=True)\n"
        "        os._exit(0)\n"
        "sys.addaudithook(tell)\n"
        "grpo.main.run_and_exit()"
    )
    command = [sys.executable, "-c", launcher, "check", "--config", project.configure({})]
    assert subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=120).stdout == "1\n"
