"""Whole runs with a mix of tasks, a warm start, a teacher, epochs and a fork."""

import json
import random
import signal
import time
from collections import Counter

import pytest

import grpo
from grpo import InputError
from grpo.generator.protocol import Request
from grpo.generator.vllm.client import Client
from tests.support import tiny
from tests.support.project import SUPPORT, read_lines, reward
from tests.system.test_torchrun import forked_ranks


@pytest.fixture
def mix(terse):
    del terse.settings["data.train"]
    tasks = {
        "agent": {"agent": {"use": f"{SUPPORT}/agents/histories.py:run", "workers": 4}, "weight": 2},
        "slow": {"rewards": [reward("low_ids")]},
        "flat": {"rewards": [reward("flat_for_some")], "rollout": {"temperature": 0.7, "group_size": 3}, "weight": 2},
    }
    terse.settings |= {f"tasks.{name}": task | {"data": {"train": "train.jsonl"}} for name, task in tasks.items()}
    terse.settings |= {"rewards": [reward("low_ids")], "learner.lr": 1e-5}
    return terse


@pytest.mark.timeout(600)
def test_a_mix_keeps_its_weights_and_settles_each_prompt_once_through_kills(mix):
    steps = 70
    (mix.folder / "late.py").write_text(
        "import asyncio\nasync def f(answer): return await asyncio.sleep(0.05, [0] * len(answer))"
    )
    mix.settings["tasks.slow"]["rewards"] = [reward("low_ids"), {"use": "late.py:f", "workers": 1}]
    chance, settings = random.Random(0), {"checkpoint.every": 2, "checkpoint.keep": 1, "learner.steps": steps}
    for kill in range(2):
        process = mix.start(settings)
        mix.wait_for(lambda kill=kill: ("\nSaved " if kill % 2 else "\nstep ") in mix.output)
        time.sleep(chance.uniform(0, 0.2))
        process.kill()
        mix.expect(-signal.SIGKILL)
    mix.train({"checkpoint.every": None})
    trained = dict.fromkeys(("agent", "slow", "flat"), 0)
    for line in mix.metrics:
        for name, task in line["tasks"].items():
            trained[name] += task["groups"]
    assert trained == pytest.approx({"agent": 0.8 * steps, "slow": 0.4 * steps, "flat": 0.8 * steps}, rel=0.05)
    for name, size in {"agent": 4, "slow": 4, "flat": 3}.items():
        settled = Counter((e["epoch"], e["prompt_id"]) for e in mix.episodes if e["task"] == name)
        assert {settled[0, row] for row in range(24)} == set(settled.values()) == {size}
    assert max(line["logprob_gap"] for line in mix.metrics if not line["staleness_max"]) < 1e-4


def test_a_mix_is_checked_and_evaluated_by_task_and_may_change_on_resume(mix):
    added = mix.settings.pop("tasks.slow") | {"rewards": ["exact_match"]}
    del mix.settings["tasks.agent"]
    mix.settings["tasks.plain"] = {"data": {"train": "train.jsonl"}}
    mix.grpo("check", "--sample", "--config", mix.configure({"data.holdout": 2, "eval.metric": "low_ids"}))
    mix.expect(0, "The task flat:", "plain, row ")
    mix.train({"learner.steps": 2})
    assert [line["set"] for line in mix.evaluations] == ["flat/holdout", "plain/holdout"] * 2
    assert mix.status["best_step"] == 2
    saved = grpo.load_config(mix.run_dir / "config.yaml", ["tasks.flat.rewards.flat_for_some.weight=2"])
    assert (saved.by_task["flat"].rewards[0].weight, saved.by_task["flat"].rollout.max_new_tokens) == (2, 6)
    with pytest.raises(InputError, match=r"tasks.hard.weight: was None, is 1.0"):
        mix.train({"tasks.hard": added, "learner.steps": 22})
    mix.train({"run.allow_changes": ["tasks.hard"]})
    assert "can't have its weight" in {w["name"]: w["message"] for w in mix.status["warnings"]}["task hard"]
    assert set(Counter((e["epoch"], e["prompt_id"]) for e in mix.episodes if e["task"] == "plain").values()) == {4}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.train": "train.jsonl"}, "data.train: `tasks` takes its place"),
        ({"tasks.a": {}}, "tasks.a.data.train: is required"),
        ({"tasks.a": {"data": {"train": "gone.jsonl"}}}, "tasks.a.data.train: there is no file"),
        ({"tasks.a": {"rollout": {"max_staleness": 1}}}, "tasks.a.rollout.max_staleness: holds for the whole run"),
        ({"tasks.a": {"rewards": [{"use": "x", "wieght": 1}]}}, "tasks.a.rewards.x.wieght: unknown key. Did you mean"),
        ({"tasks.a/b": {}}, "can't be a task's name"),
        ({"learner.beta": 0.1}, "Did you mean learner.kl_coef?"),
        ({"rollout.num_generations": 8}, "Did you mean rollout.group_size?"),
    ],
)
def test_a_bad_setting_is_named(mix, settings, message):
    with pytest.raises(InputError, match=message):
        mix.config(settings)


@pytest.fixture
def warmed(project):
    rows = (json.dumps({"prompt": f"Say {row}.", "completion": "ok"}) for row in range(10))
    (project.folder / "demos.jsonl").write_text("\n".join(rows))
    project.settings |= {"warm_start": {"data": "demos.jsonl", "steps": 60, "batch_size": 4, "lr": 3e-3}}
    project.settings |= {"learner.kl_coef": 0.1, "learner.steps": 2, "rollout.drop_flat_groups": False}
    project.settings |= {"rollout.max_staleness": 0, "learner.lr": 1e-4}
    return project


def test_a_warm_start_resumes_to_the_same_weights_and_stays_the_reference(warmed):
    process = warmed.start()
    warmed.wait_for(lambda: "warm start  2/60" in warmed.output)
    process.terminate()
    warmed.expect(143, "warm start's last checkpoint")
    warmed.train()
    warmed.train({"learner.steps": 4})
    lines = read_lines(warmed.run_dir / "warm_start.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 61))
    assert lines[-1]["loss"] < lines[0]["loss"] / 5
    assert warmed.metrics[0]["kl"] < 1e-8 < warmed.metrics[2]["kl"]
    assert max(line["logprob_gap"] for line in warmed.metrics) < 1e-4
    whole = warmed.train({"run.dir": str(warmed.folder / "whole")})
    assert (whole.model_dir / "model.safetensors").read_bytes() == warmed.weights()


@pytest.mark.vllm
@pytest.mark.xdist_group("vllm")
@pytest.mark.timeout(600)
def test_real_vllm_samples_from_the_warmed_model_up_to_a_stop_string(warmed, real_url):
    warmed.train({"generator.urls": [real_url], "rollout.stop": ["t"], "data.holdout": 2, "eval.top_k": 1})
    assert max(line["logprob_gap"] for line in warmed.metrics) < 2e-3
    assert {e["completion"][-1] for e in warmed.episodes if "t" in e["completion"]} == {"t"}


@pytest.mark.vllm
@pytest.mark.xdist_group("vllm")
@pytest.mark.timeout(600)
async def test_a_served_teacher_that_is_the_policy_itself_agrees_with_it(project, real_server, real_url, monkeypatch):
    monkeypatch.setenv("KEY", real_server.token)
    settings = {"teacher": {"url": real_url, "api_key_env": "KEY"}, "rewards": [], "learner.steps": 1}
    await grpo.train_async(project.config(settings | {"generator.urls": [real_url], "rollout.max_staleness": 0}))
    assert abs(project.metrics[0]["teacher_kl"]) < 1e-3
    warmer = {"run.dir": str(project.folder / "other"), "generator.urls": [], "rollout.temperature": 0.3}
    result = await grpo.train_async(project.config(warmer | {"generator.backend": "transformers"}))
    assert read_lines(result.run_dir / "metrics.jsonl")[0]["teacher_kl"] == pytest.approx(0, abs=1e-2)
    async with Client(real_url, real_server.token) as client:  # it has a tokenizer, as a run's own server then has
        request = Request([tiny.BOS], 16, 100, 1.0, frozenset(), 0, stop=tuple("abcde"))
        short = [c.token_ids for c in await client.complete(request, "salt", 0) if len(c.token_ids) < 100]
    assert short
    assert all(set(tiny.tokenizer().decode(ids)) & set("abcd") for ids in short)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_two_ranks_take_the_warm_start_and_the_teachers_steps_that_one_takes(warmed, tmp_path, lora):
    warmed.settings["warm_start"]["steps"] = 3
    settings = {"teacher.name": str(tiny.save(tmp_path / "teacher", seed=1)), "model.lora": lora}
    with forked_ranks(warmed, 2, settings):
        warmed.expect(0, "on 2 ranks", hard_exit=True)
    alone = warmed.train({"run.dir": str(tmp_path / "alone")}).run_dir
    for file, keys in {"warm_start.jsonl": ["loss"], "metrics.jsonl": ["teacher_kl", "kl", "grad_norm"]}.items():
        ours, theirs = ([line[k] for line in read_lines(run / file) for k in keys] for run in (warmed.run_dir, alone))
        assert ours == pytest.approx(theirs, rel=1e-2, abs=1e-7)


def test_a_student_without_rewards_moves_towards_its_teacher(project, tmp_path):
    settings = {"teacher.name": str(tiny.save(tmp_path / "teacher", seed=1)), "rewards": [], "learner.steps": 40}
    project.train(settings | {"rollout.group_size": 8, "rollout.max_new_tokens": 3, "learner.lr": 3e-3})
    gaps = [line["teacher_kl"] for line in project.metrics]
    assert sum(gaps[-10:]) < 0.8 * sum(gaps[:10])
    assert {(e["fate"], e["reward"]) for e in project.episodes} == {("trained", None)}


def test_epochs_end_the_run_and_the_curriculum_is_in_the_record(project):
    settings = {"rewards": [reward("flat_for_some")], "learner.epochs": 1, "learner.groups_per_step": 5}
    assert project.train(settings | {"rollout.curriculum": True}).stop_reason == "steps"
    project.train({"learner.epochs": 2})
    episodes = project.episodes + read_lines(project.run_dir / "logs" / "unfinished-step.jsonl")
    flat = {e["prompt_id"] for e in episodes if e["epoch"] == 0 and e.get("put_off_epochs") == 3}
    assert 0 < len(flat) == sum(line["prompts_put_off"] for line in project.metrics)
    expected = {(0, row): 4 for row in range(24)} | {(1, row): 4 for row in range(24) if row not in flat}
    assert Counter((e["epoch"], e["prompt_id"]) for e in episodes) == expected


def test_a_fork_goes_on_from_a_checkpoint_as_its_run_did_and_may_change_settings(project):
    project.train({"rollout.max_staleness": 0, "learner.steps": 4, "checkpoint.every": 2})
    fork = {"run.fork": str(project.run_dir / "checkpoints" / "step-000002"), "run.dir": str(project.folder / "same")}
    assert (project.train(fork).model_dir / "model.safetensors").read_bytes() == project.weights()
    other = {"run.fork": str(project.run_dir), "run.dir": str(project.folder / "other"), "learner.lr": 1e-4}
    with pytest.raises(InputError, match=r"step 4.*would end"):
        project.train(other)
    project.train({"learner.steps": 5})
    result = project.train({"learner.steps": 6})
    assert [(line["step"], line["lr"]) for line in read_lines(result.run_dir / "metrics.jsonl")] == [
        (5, 1e-4),
        (6, 1e-4),
    ]
    project.grpo("report", result.run_dir)
    project.expect(0)
    assert len(project.metrics) == 4


def test_a_stop_string_ends_a_completion_and_an_evaluation_may_be_narrowed(project):
    stops = list("abcdefghijklmnopqrstuvwxyz")
    settings = {"rollout.stop": stops, "rollout.max_new_tokens": 30, "rollout.max_staleness": 0, "learner.steps": 2}
    project.train(settings | {"data.holdout": 2, "eval.samples": 4, "eval.top_p": 0.001})
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-4
    stopped = [e for e in project.episodes if set(e["completion"]) & set(stops)]
    assert len(stopped) > 8
    assert {
        (e["finish_reason"], e["completion"][-1] in stops, bool(set(e["completion"][:-1]) & set(stops)))
        for e in stopped
    } == {("stop", True, False)}
    evaluated = read_lines(project.run_dir / "evaluations" / "step-000000-holdout.jsonl")
    assert len({(e["prompt_id"], e["completion"]) for e in evaluated}) == 2
