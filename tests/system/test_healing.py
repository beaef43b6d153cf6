"""Slow is not taken for stuck, a bad step is skipped, a collapse is undone, and a webhook hears of it all."""

import contextlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import fmean

import pytest

import grpo
from grpo.commands.report import write_report
from tests.support.project import reward, wait_until
from tests.support.scripted_server import ScriptedServer

ONE_SLOW_STEP = {"supervisor.stall_timeout": 2, "learner.steps": 1, "rollout.max_new_tokens": 31}
KEY = "sk-test-0123456789abcdef"


@pytest.mark.parametrize("part", ["sampling", "backward"])
def test_a_step_of_three_stall_timeouts_finishes_while_it_moves(project, part):
    many_passes = {"learner.micro_batch_tokens": 1, "rollout.group_size": 8} if part == "backward" else {}
    project.start(ONE_SLOW_STEP | many_passes, (f"{part} is slow", 1))
    project.expect(0)
    assert float((project.folder / "slept").read_text()) > 6


def test_tokens_that_flow_in_a_server_are_progress(project, tiny_model):
    with ScriptedServer(tiny_model).running() as server:
        server.token_seconds = 0.2
        project.train(ONE_SLOW_STEP | {"generator.urls": [server.url]})
    tokens_of_a_sample = server.tokens / sum(request["n"] for request in server.requests)
    assert tokens_of_a_sample * server.token_seconds > 6


def test_a_step_whose_gradient_is_not_finite_is_skipped_and_recorded(project, capsys):
    settings = {"rewards": [reward("scaled", args={"factor": 1e30, "rows": [2]})], "learner.loss": "dr_grpo"}
    project.train(settings | {"data.shuffle": False, "rollout.max_staleness": 0, "learner.steps": 3})
    assert [line.get("skipped") for line in project.metrics] == [None, True, None]
    assert ["grad_norm" in line for line in project.metrics] == [True, False, True]
    assert project.metrics[1]["drift"] == pytest.approx(0, abs=1e-4)  # the weights are those that sampled it
    assert capsys.readouterr().err.count("Warning") == 1
    assert write_report([project.run_dir], None).exists()


def assert_each_prompt_is_settled_once(project, steps):
    assert [line["step"] for line in project.metrics] == list(range(1, steps + 1))
    settled = Counter((episode["epoch"], episode["prompt_id"]) for episode in project.episodes)
    assert set(settled.values()) == {4}
    assert {(epoch, row) for epoch in range(len(settled) // 24 - 1) for row in range(24)} <= settled.keys()


def test_a_run_with_a_learning_rate_far_too_high_recovers_and_learns(project):
    with listening() as (url, events):
        settings = {"learner.lr": 2, "learner.max_rollbacks": 4, "learner.steps": 30, "service.webhook": url}
        project.train(settings | {"rollout.drop_flat_groups": False})
    rollbacks = project.status["rollbacks"]
    assert [rollback["lr"] for rollback in rollbacks] == [0.2, 0.02, 0.002, 0.0002][: len(rollbacks)]
    assert {line["lr"] for line in project.metrics} == {rollbacks[-1]["lr"]}
    rewards = [line["reward"] for line in project.metrics]
    assert fmean(rewards[-5:]) > fmean(rewards[:3]) + 0.15
    assert_each_prompt_is_settled_once(project, 30)
    assert len([event for event in events if event["event"] == "rollback"]) == len(rollbacks)
    project.train({"learner.steps": 31})
    assert (project.metrics[-1]["lr"], project.status["rollbacks"]) == (rollbacks[-1]["lr"], rollbacks)


@pytest.mark.parametrize("left", [0.1, 0], ids=["falls", "leaves no signal"])
def test_a_server_goes_back_too_when_the_reward(project, tiny_model, left):
    arguments = {"after": 12, "left": left, "marker": str(project.run_dir / "status.json")}
    settings = {"rewards": [reward("lost_for_a_while", args=arguments)], "learner.max_rollbacks": 1}
    settings |= {"learner.steps": 24 if left else 15, "checkpoint.every": 5, "checkpoint.keep": 1}
    settings |= {"rollout.max_new_tokens": 2, "rollout.max_dropped_groups": 4, "rollout.max_staleness": 0}
    with ScriptedServer(tiny_model).running() as server:
        project.train(settings | {"generator.urls": [server.url]})
    [rollback] = project.status["rollbacks"]
    assert (rollback["to_step"], rollback["lr"]) == (10, 0.0005)
    assert min(line["reward"] for line in project.metrics) >= 1
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
    assert_each_prompt_is_settled_once(project, settings["learner.steps"])
    # The prefix cache of the abandoned step 11 must not serve the new one.
    assert len({r["cache_salt"] for r in server.requests if r["cache_salt"].split("-")[1] == "11"}) == 2


def test_by_default_a_jump_of_the_weights_is_undone_and_a_falling_reward_is_not(project):
    project.train({"learner.lr": 0.5, "learner.steps": 3, "rollout.drop_flat_groups": False})
    assert project.status["rollbacks"][0] == {"from_step": 1, "to_step": 0, "lr": 0.05}
    assert project.checkpoints == ["step-000003"]
    project.run_dir = project.folder / "runs" / "harder"
    arguments = {"after": 12, "left": 0.1, "marker": str(project.run_dir / "status.json")}
    settings = {"rewards": [reward("lost_for_a_while", args=arguments)], "run.dir": str(project.run_dir)}
    project.train(settings | {"learner.lr": 1e-3, "learner.steps": 26})
    assert (project.status["rollbacks"], project.metrics[-1]["reward"] < 0.2) == ([], True)


def test_a_run_that_took_no_step_starts_anew_with_other_settings(project):
    with pytest.raises(grpo.RunError, match="Nothing is left to train on"):
        project.train({"rewards": [reward("constant", args={"value": 0})]})
    assert project.train({"rewards": [reward("low_ids")], "learner.steps": 1}).state == "finished"


def test_rollbacks_are_bounded_across_resumes(project):
    settings = {"rewards": [reward("scaled", args={"factor": 1e30})], "learner.loss": "dr_grpo"}
    for _ in range(2):
        with pytest.raises(grpo.RunError, match=r"reward scaled .*no rollback left.* 2"):
            project.train(settings | {"learner.max_rollbacks": 2})
        assert project.status["rollbacks"] == [{"from_step": 3, "to_step": 0, "lr": lr} for lr in (5e-4, 2.5e-4)]
        assert project.checkpoints == ["step-000000"]


def test_a_run_finishes_when_its_evaluation_stops_improving(project, capsys):
    settings = {"rewards": [reward("low_ids"), reward("constant", args={"value": 1})], "eval.metric": "constant"}
    result = project.train(settings | {"data.holdout": 2, "eval.every": 2, "eval.patience": 2, "learner.steps": 50})
    assert (result.state, result.stop_reason, result.step) == ("finished", "plateau", 4)
    assert result.model_dir.exists()
    assert project.train().step == 4
    assert capsys.readouterr().out.count("To go on, raise eval.patience") == 2
    assert project.train({"eval.patience": 3}).step == 6
    assert_each_prompt_is_settled_once(project, 6)


@contextlib.contextmanager
def listening(*answers):
    """A webhook that gives these answers first, and then 200. To None it never answers."""
    events, answers, closing = [], list(answers), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (status := answers.pop(0) if answers else 200) is None:
                closing.wait(60)
                return
            events.extend([event] * (status == 200))
            self.send_response_only(status)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook", events
        finally:
            closing.set()
            server.shutdown()


def test_a_webhook_gets_each_warning_once_and_the_end(project, monkeypatch):
    silent = reward("constant", args={"value": None})
    with listening(503) as (url, events):
        monkeypatch.setenv("TEAM_HOOK", url)
        project.train({"rewards": [reward("low_ids"), silent], "learner.steps": 12, "service.webhook": "TEAM_HOOK"})
    warnings = [event["warning"] for event in events if event["event"] == "warning"]
    names = [warning["name"] for warning in warnings]
    assert len(set(names)) == len(names)
    assert set(names) >= {warning["name"] for warning in project.status["warnings"]}
    assert "silent_reward" in [warning["name"] for warning in warnings]
    [end] = [event for event in events if event["event"] != "warning"]
    assert (end["event"], end["step"], end["text"]) == ("finished", 12, "tiny: Finished after step 12 (steps).")
    assert url not in (project.run_dir / "config.yaml").read_text()


def test_a_webhook_gets_one_warning_that_names_all_of_its_tasks(project):
    well = {"data": {"train": "train.jsonl"}}
    ill = well | {"rewards": [reward("low_ids"), reward("constant", args={"value": 0})]}
    project.settings |= {"data.train": None, "tasks": {"a": ill, "b": ill, "well": well}, "learner.groups_per_step": 3}
    project.settings |= {"rollout.max_staleness": 0, "rollout.drop_flat_groups": False}  # so each step has each task

    def of_the_constant():
        return [event for event in events if event.get("warning", {}).get("kind") == "constant_reward"]

    with listening() as (url, events):
        project.train({"learner.steps": 12, "service.webhook": url})
        [event] = wait_until(of_the_constant)
    assert event["tasks"] == ["a", "b"]
    assert event["warning"]["task"] == "a"


def test_a_task_that_falls_sick_in_the_last_steps_reaches_the_log_and_the_webhook(project):
    (project.folder / "own.py").write_text(
        "def dying(completions, trainer_state, after):\n"
        "    return [place * (trainer_state.global_step < after) for place in range(len(completions))]\n"
    )

    def falling_sick(after):
        dying = {"use": "own.py:dying", "args": {"after": after}, "workers": 1}
        return {"data": {"train": "train.jsonl"}, "rewards": [reward("low_ids"), dying]}

    def told():
        return [event["tasks"] for event in events if event.get("warning", {}).get("kind") == "constant_reward"]

    project.settings |= {"data.train": None, "tasks": {"early": falling_sick(0), "late": falling_sick(3)}}
    project.settings |= {"rollout.max_staleness": 0, "rollout.drop_flat_groups": False}  # so each step has each task
    with listening() as (url, events):
        project.train({"learner.steps": 15, "service.webhook": url})
        wait_until(lambda: len(told()) == 2, 30)
    assert sorted(told()) == [["early"], ["late"]]
    assert "Step 15: In the task late: The reward dying" in (project.run_dir / "logs" / "run.log").read_text()


def test_a_webhook_that_never_answers_does_not_keep_the_run(project):
    with listening(None) as (url, _):
        project.start({"service.webhook": url, "learner.steps": 1})
        project.expect(0, "The webhook has missed an event")
    assert url not in project.output


def test_a_webhook_that_is_no_url_is_refused(project):
    with pytest.raises(grpo.InputError, match=r"service.webhook: is no URL"):
        project.train({"service.webhook": "NO_SUCH_VARIABLE"})


def test_a_key_in_a_rewards_exception_and_output_is_masked_everywhere(project, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    with listening() as (url, events):
        project.start({"rewards": [reward("indiscreet")], "service.webhook": url})
        project.expect(1, "the key [$JUDGE_API_KEY] has expired")
    write_report([project.run_dir], None)
    assert "Calling with [$JUDGE_API_KEY]" in (project.run_dir / "logs" / "reward-0.log").read_text()
    assert [file for file in project.folder.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()] == []
    assert [(event["event"], event["error"]) for event in events] == [("failed", project.status["error"])]
