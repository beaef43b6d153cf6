"""`grpo status`: a run's evaluation, and several runs side by side."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from rich.cells import cell_len

from grpo.commands.control import run_command
from grpo.commands.status.comparison import compare_runs
from grpo.config.root import Config
from grpo.storage.lines import as_text
from grpo.storage.run_folder import RunFolder
from tests.support.project import read_lines, reward

HERE = Path(__file__).parent
LIVE = {"state": "running"}


def evaluation(step, score, name="holdout", **changes):
    line = {"step": step, "set": name, "task": "train", "score": score, "score_stderr": 0.02, "scored_by": ["right"]}
    figures = {"reward": score + 1, "rewards": {"right": score}, "rewards_stderr": {"right": 0.02}, "prompts": 200}
    return line | figures | {"metric": None, "fingerprint": "rows", "scoring": "rewards"} | changes


def stage(path, evaluations=(), status=None, **sections):
    """Writes the folder of a run that has taken 20 of its 100 steps."""
    required = {"model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}, "rewards": ["right"]}
    config = Config.model_validate(required | sections)
    with RunFolder(path, save_tokens=False) as folder:
        folder.begin(0, 100)
        folder.rewind(0, yaml.safe_dump(config.model_dump(mode="json")))
        folder.paths.metrics.write_text(as_text([{"step": 20, "reward": 0.25, "step_seconds": 2.0}]))
        folder.write_eval_scores(list(evaluations))
        folder.update_status(step=20, **(status or {"state": "finished", "stop_reason": "plateau"}))
    return path


@pytest.fixture
def compared(capsys, monkeypatch):
    def compare(*runs, width=300, as_json=False):
        monkeypatch.setenv("COLUMNS", str(width))
        capsys.readouterr()
        assert compare_runs(list(runs), as_json) == 0
        said = capsys.readouterr().out
        return json.loads(said) if as_json else said

    return compare


def table_in(said):
    """Returns the cells of the first block, by the name of their row and then by heading."""
    headings, *rows = (re.split("  +", line) for line in said.split("\n\n")[0].splitlines())
    return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


def test_each_run_has_its_state_its_best_evaluation_and_the_settings_that_differ(tmp_path, compared):
    curve = [evaluation(0, 0.9), evaluation(10, 0.7), evaluation(20, 0.6), evaluation(30, 0.99)]  # 30 was taken back
    failure = {"state": "failed", "error": {"task": "rewards", "message": "It raised.\nTraceback"}}
    said = compared(
        stage(tmp_path / "done", curve, learner={"lr": 1e-5}, run={"dir": "elsewhere"}),
        stage(tmp_path / "live", curve[:1], LIVE),
        stage(tmp_path / "failed", [], failure),
        stage(tmp_path / "killed", curve[:2], {"state": "failed", "stop_reason": "killed"}),
    )
    table = table_in(said)
    assert table["done"] == {
        "state": "finished (plateau)",
        "step": "20 of 100",
        "time left": "-",
        "last reward": "0.250",
        "best step": "10",
        "best on holdout": "0.700 ± 0.020",
        "untrained": "0.900 ± 0.020",
        "learner.lr": "1e-05",
    }
    assert [row["state"] for row in table.values()][1:] == ["running", "failed", "killed"]
    assert (table["live"]["time left"], table["live"]["best on holdout"]) == ("0:02:40", "-")
    assert "failed failed: It raised.\n" in said
    assert "Not comparable" not in said


def test_the_best_step_is_that_of_all_sets_under_the_latest_rewards(tmp_path, capsys):
    lines = [evaluation(5, 1.0, name, scoring="earlier rewards") for name in "ab"]
    lines += [evaluation(10, 0.6, "a"), evaluation(10, 0.5, "b"), evaluation(20, 0.7, "a"), evaluation(20, 0.1, "b")]
    run_command("status", stage(tmp_path, lines), as_json=False)
    said = capsys.readouterr().out
    assert re.search(r"best \(step 10\) +last \(step 20\)", said)
    assert re.search(r"a +0.600 ± 0.020 +0.700 ± 0.020 +200 +right\n +b +0.500 ± 0.020 +0.100", said)


def test_after_a_change_of_the_metric_earlier_steps_are_scored_by_the_new_one(tmp_path, capsys):
    earlier = evaluation(10, 0.1, rewards={"right": 0.1, "brief": 0.8}, rewards_stderr={"right": 0.02, "brief": 0.03})
    later = evaluation(20, 0.5, rewards={"right": 0.9, "brief": 0.5}, metric="brief", scored_by=["brief"])
    run_command("status", stage(tmp_path, [earlier, later]), as_json=True)
    best = json.loads(capsys.readouterr().out)["evaluation"]["holdout"]["best"]
    assert best == {"step": 10, "score": 0.8, "stderr": 0.03}


@pytest.mark.parametrize(
    ("line", "sections", "cause"),
    [
        ({"fingerprint": "other rows"}, {}, "evaluation prompts"),
        ({"prompts": 120}, {}, "evaluation prompts"),
        ({}, {"rollout": {"max_new_tokens": 2}}, "sampling"),
        ({}, {"rollout": {"choices": ["yes", "no"]}}, "sampling"),
        ({}, {"rollout": {"json_schema": {"type": "object"}}}, "sampling"),
        ({"scoring": "other rewards"}, {}, "rewards"),
        ({"scored_by": ["brief"]}, {}, "rewards"),
        ({}, {"rollout": {"temperature": 0.5}}, "sampling"),
    ],
)
def test_scores_that_measure_other_things_are_marked(tmp_path, compared, line, sections, cause):
    runs = [stage(tmp_path / name, [evaluation(10, 0.5)]) for name in "ab"]
    runs.append(stage(tmp_path / "c", [evaluation(10, 0.5, **line)], **sections))
    said = compared(*runs)
    assert [row["best on holdout"][-3:] for row in table_in(said).values()] == ["[1]", "[1]", "[2]"]
    assert f"Not comparable on holdout: the runs differ in their {cause}" in said
    assert [run["evaluation"]["holdout"]["comparison_group"] for run in compared(*runs, as_json=True)] == [1, 1, 2]


def test_a_task_or_a_reward_that_one_run_lacks_is_one_difference(tmp_path, compared):
    def mix(name, tasks, **sections):
        lines = [evaluation(10, 0.5, f"{task}/holdout", task=task) for task in tasks]
        tasks = {task: {"data": {"train": f"{task}.csv"}, "weight": weight} for task, weight in tasks.items()}
        return stage(tmp_path / name, lines, data={}, tasks=tasks, **sections)

    runs = mix("a", {"sums": 1, "code": 1}), mix("b", {"sums": 2, "quiz": 1}, rewards=["right", "brief"])
    assert [run["settings"] for run in compared(*runs, as_json=True)] == [
        {"rewards": ["right"], "tasks": ["code", "sums"], "tasks.sums.weight": 1},
        {"rewards": ["brief", "right"], "tasks": ["quiz", "sums"], "tasks.sums.weight": 2},
    ]
    said = compared(*runs)
    assert [row["best on quiz/holdout"] for row in table_in(said).values()] == ["-", "0.500 ± 0.020"]
    assert "different evaluation sets" in said


@pytest.mark.parametrize("width", [40, 80])
@pytest.mark.parametrize("count", [2, 20])
def test_a_table_fits_the_terminal_and_loses_no_score_and_no_difference(tmp_path, compared, width, count):
    runs = []
    for number in range(count):
        data = {"train": "rows.jsonl", "system_prompt": "请回答。" * 30 + f"{number % 2}" + "." * 50 + str(number)}
        runs.append(stage(tmp_path / str(number) / "run", [evaluation(10, number / 100)], data=data))
    said = compared(*runs, width=width)
    assert max(map(cell_len, said.splitlines())) <= width
    for number in range(count):
        assert f"{number}/run" in said
        assert f"{number / 100:.3f} ± 0.020" in said
    assert len(set(re.findall(r"\.\.\.\S*[答。回请]\S*(?: #\d+)?", said))) == count


def test_secrets_stay_hidden_and_text_stays_text(tmp_path, compared, monkeypatch):
    hostile = "[bold]\x1b[2J\n\u202e"
    monkeypatch.setenv("SOME_TOKEN", "a-secret-of-a-variable-which-is-longer-than-any-cell")
    one = stage(
        tmp_path / f"one{hostile}",
        [evaluation(10, 0.5, hostile)],
        {"state": "failed", "error": {"task": "rewards", "message": hostile}},
        rewards=[{"use": "right", "args": {"word": "a-secret-argument"}}],
        data={"train": hostile, "system_prompt": "a-secret-of-a-variable-which-is-longer-than-any-cell"},
    )
    other = stage(tmp_path / "other")
    said = compared(one, other)
    assert "a-secret" not in said + json.dumps(compared(one, other, as_json=True))
    assert said.replace("\n", "").isprintable()
    row = table_in(said)[r"one[bold]\x1b[2J\n\u202e"]
    assert row["data.system_prompt"] == "[$SOME_TOKEN]"
    assert row["rewards.right.args.word"].startswith("hidden")


def test_a_path_that_is_no_run_is_an_error_and_the_other_runs_show(tmp_path, capsys):
    run = stage(tmp_path / "run")
    (tmp_path / "run-eval").mkdir()
    (tmp_path / "run-eval" / "eval.jsonl").touch()
    unconfigured = stage(tmp_path / "early", learner={"lr": 0.1})
    (unconfigured / "config.yaml").unlink()
    (tmp_path / "link").symlink_to(run)
    assert compare_runs([tmp_path / "link", run, unconfigured, tmp_path / "run-eval"], as_json=True) == 0
    said = capsys.readouterr()
    assert [(run["name"], run["settings"]) for run in json.loads(said.out)] == [("run", {}), ("early", {})]
    assert "grpo eval" in said.err

    damaged = stage(tmp_path / "damaged", [{"step": 0, "set": "holdout"}])
    assert compare_runs([run, tmp_path / "missing", damaged], as_json=False) == 2
    said = capsys.readouterr()
    assert list(table_in(said.out)) == ["run"]
    assert re.search(r"missing: .* Give a run's folder.*\n.*damaged/eval.jsonl: ", said.err)


def test_the_command_compares_runs_of_older_releases_without_torch():
    runs = [HERE / name / "run" for name in ("format-1", "format-1-tasks", "format-1-multimodal")]
    command = [sys.executable, "-X", "importtime", "-m", "grpo.main", "status", "--json", *runs]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|transformers)$", done.stderr, re.MULTILINE)
    plain, mix, unevaluated = json.loads(done.stdout)
    stored = read_lines(runs[0] / "eval.jsonl")[-1]
    assert plain["name"] == "format-1/run"
    assert plain["evaluation"]["holdout"]["best"] == {
        "step": 4,
        "score": stored["reward"],
        "stderr": stored["reward_stderr"],
    }
    assert mix["evaluation"]["one/holdout"]["untrained"] is None
    assert mix["evaluation"]["one/holdout"]["after_warm_start"]["step"] == 0
    assert unevaluated["evaluation"] == {}


def test_real_runs_compare_unless_the_reward_that_scores_them_differs(project, compared):
    project.configure({"data.holdout": 4, "learner.steps": 2, "eval.every": 1, "rollout.max_staleness": 0})
    project.train({"warm_start": {"from_answers": True, "steps": 1}})
    warmed = shutil.move(project.run_dir, project.folder / "warmed")
    lines = read_lines(warmed / "eval.jsonl")
    best = max(lines[1:], key=lambda line: line["score"])
    project.train({"warm_start": None, "learner.steps": 1, "rewards": [reward("low_ids", weight=2)]})

    runs = compared(warmed, project.run_dir, as_json=True)
    of_warmed, of_plain = (run["evaluation"]["holdout"] for run in runs)
    assert of_warmed["best"] == {"step": runs[0]["best_step"], "score": best["score"], "stderr": best["score_stderr"]}
    assert of_warmed["untrained"]["score"] == read_lines(warmed / "untouched.jsonl")[0]["score"]
    assert of_warmed["after_warm_start"]["score"] == lines[0]["score"]
    assert (of_plain["untrained"]["step"], of_plain["after_warm_start"]) == (0, None)
    assert of_warmed["scoring"] != of_plain["scoring"]
    assert of_warmed["comparison_group"] == of_plain["comparison_group"]  # a weight leaves the score as it is

    weighted = shutil.move(project.run_dir, project.folder / "weighted")
    project.train({"rollout.truncated": "penalize", "rollout.drop_flat_groups": False})
    assert "differ in their rewards" in compared(weighted, project.run_dir)


def test_the_status_of_a_large_mix_shows_the_sets_that_score_lowest(tmp_path, capsys):
    lines = [evaluation(10, 1 - number / 100, f"task{number}/holdout") for number in range(100)]
    run_command("status", stage(tmp_path, lines), as_json=False)
    said = capsys.readouterr().out
    assert re.findall(r"task(\d+)/holdout", said) == [str(number) for number in range(99, 87, -1)]
    assert "12 of 100 sets" in said
