"""Whole runs with an environment."""

from statistics import fmean

import pytest

from tests.support.project import SUPPORT, read_lines


@pytest.fixture
def terse(terse):
    terse.settings["environment.workers"] = 1
    return terse


def test_a_tiny_model_learns_to_answer_what_it_is_shown(terse):
    environment = {"environment.use": f"{SUPPORT / 'task.py'}:Signal", "environment.max_turns": 2}
    terse.train(
        environment
        | {"environment.max_tokens": 48, "rollout.max_new_tokens": 4, "rollout.group_size": 8}
        | {"rollout.max_staleness": 0, "rollout.drop_flat_groups": False, "run.save_tokens": True}
        | {"learner.steps": 50, "learner.groups_per_step": 4, "learner.lr": 3e-3}
    )
    rewards = [line["reward"] for line in terse.metrics]
    assert fmean(rewards[:3]) < 0.35
    assert fmean(rewards[-5:]) > 0.7  # without reading the observation, 0.5 is the most
    # The learner sees each turn in the context that it was sampled in, and no token of an observation.
    assert max(line["logprob_gap"] for line in terse.metrics) < 1e-4
    episode = next(episode for episode in terse.episodes if episode["reward"])
    assert [turn["role"] for turn in episode["turns"]] == ["assistant", "user", "assistant"]
    assert episode["logprobs"].count(0.0) == len("user: ") + 12 + 3
    observed = [logprob for logprob, chosen in zip(episode["logprobs"], episode["mask"], strict=True) if not chosen]
    assert observed == [0.0] * (len("user: ") + 12 + 3)


def test_an_environment_that_makes_its_own_problems_needs_no_data(terse):
    (terse.folder / "own.py").write_text(
        "class Own:\n"
        "    def reset(self, seed): return f'Say {seed}.'\n"
        "    def step(self, text): return None, len(text), True\n"
        "def asked(prompts): return [len(prompt) for prompt in prompts]\n"
    )
    del terse.settings["data.train"]
    settings = {"environment.use": "own.py:Own", "rewards": ["own.py:asked"], "data.holdout": 3, "learner.steps": 2}
    terse.grpo("check", "--sample", "--config", terse.configure(settings))
    terse.expect(0, "Data: none", ": rewards ")
    terse.train()
    terse.train({"learner.steps": 4})
    problems = {(episode["group_id"], episode["prompt"][0]["content"]) for episode in terse.episodes}
    assert len(problems) == len(dict(problems)) == len({text for _, text in problems}) >= 8
    assert {episode["rewards"]["asked"] for episode in terse.episodes} == {1}
    files = sorted(terse.run_dir.glob("eval*/**/*.jsonl"))
    assert [
        len({line["prompt"][0]["content"] for file in some for line in read_lines(file)}) for some in (files[:1], files)
    ] == [3, 3]


def test_a_check_lets_every_episode_fail_only_before_a_warm_start(terse):
    (terse.folder / "own.py").write_text(
        "class Strict:\n    def reset(self): pass\n    def step(self, text): raise ValueError('that is no move')\n"
    )
    (terse.folder / "demos.jsonl").write_text('{"prompt": "Move.", "completion": "north"}')
    settings = {"environment.use": "own.py:Strict", "rollout.max_new_tokens": 20, "rollout.group_size": 8}
    terse.grpo("check", "--sample", "--config", terse.configure(settings))
    terse.expect(1, "The environment failed on", "that is no move")
    terse.grpo("check", "--sample", "--config", terse.configure({"warm_start": {"data": "demos.jsonl", "steps": 2}}))
    terse.expect(0, "that is no move", "Warning: Every episode failed", "for the warm start")


def test_a_run_that_is_killed_closes_its_episodes(terse, tmp_path):
    (folder := tmp_path / "instances").mkdir()
    (tmp_path / "slow.py").write_text(
        f"import asyncio, sys\nsys.path.append({str(SUPPORT)!r})\nfrom task import Scripted\n"
        "class Slow(Scripted):\n"
        "    def reset(self): super().reset(1, 0)\n"
        "    async def step(self, text): await asyncio.sleep(600)\n"
    )
    settings = {"environment.use": "slow.py:Slow", "environment.args": {"folder": str(folder)}}
    process = terse.start(
        settings | {"environment.max_turns": 2, "sandbox.write": [str(folder)], "sandbox.read": [str(SUPPORT)]}
    )
    terse.wait_for(lambda: len(list(folder.iterdir())) > 8)
    process.kill()
    terse.expect(-9)
    assert list(folder.iterdir()) == []


@pytest.mark.vllm
@pytest.mark.xdist_group("vllm")
@pytest.mark.timeout(600)
def test_through_real_vllm_the_learner_sees_each_turn_as_it_was_sampled(terse, real_url):
    settings = {"environment.use": f"{SUPPORT / 'task.py'}:Signal", "environment.max_turns": 2, "data.holdout": 2}
    settings |= {"environment.max_tokens": 48, "rollout.max_staleness": 0, "rollout.drop_flat_groups": False}
    terse.train(settings | {"generator.urls": [real_url], "learner.steps": 3})
    assert max(len(episode["turns"]) for episode in terse.episodes) == 3
    assert max(line["logprob_gap"] for line in terse.metrics) < 2e-3
    assert [line["step"] for line in terse.evaluations] == [0, 3]
