import base64
import json
import re
import shutil

import pytest

from grpo.commands import report
from grpo.commands.report import write_report
from grpo.errors import InputError
from grpo.storage.checkpoints import Checkpoints
from grpo.storage.paths import RunPaths
from tests.service.showcase import IMAGE, JPEG, showcase
from tests.service.staged import Staged
from tests.support.project import ROOT


def runs_in(file):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', file.read_text())[1])


def test_a_report_holds_episodes_from_all_over_a_run_up_to_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_EPISODE_CHARACTERS", 12_000)
    with Staged(tmp_path, rewards=[{"use": "judge", "args": {"key": "hush-hush"}}]).opened() as run:
        run.rewind()
        assert write_report([tmp_path], None) == tmp_path / "report.html"  # with no step yet
        run.add_steps(41)
    file = write_report([tmp_path], None)
    (shown,) = runs_in(file)
    assert {group["step"] for group in shown["groups"]} >= {1, 11, 21, 31, 41}
    assert shown["all_groups"] is False
    assert 10_000 < len(json.dumps(shown["groups"])) < 12_100
    assert "hush-hush" not in file.read_text()
    for runs, output, cure in [
        ([tmp_path], tmp_path / "no" / "such.html", "--output"),
        ([tmp_path] * 9, None, "fewer"),
    ]:
        with pytest.raises(InputError, match=cure):
            write_report(runs, output)


def test_a_report_leaves_nothing_out_while_it_has_room(tmp_path, monkeypatch):
    """Not of a run with many steps, nor of a step with most of the text, nor beside a run that needs little room."""
    monkeypatch.setattr(report, "_EPISODE_CHARACTERS", 800_000)
    for name in ("long", "short"):
        with Staged(tmp_path / name).opened() as run:
            run.rewind()
            run.add_many_steps(600 if name == "long" else 1, with_episodes=1)
    first = (tmp_path / "short" / "episodes" / "step-000001.jsonl").read_text().splitlines()[0]
    for step in range(1, 601):
        lines = (json.dumps(json.loads(first) | {"group_id": n}) + "\n" for n in range(1000 if step == 2 else 1))
        (tmp_path / "long" / "episodes" / f"step-{step:06d}.jsonl").write_text("".join(lines))
    runs = runs_in(write_report([tmp_path / "long", tmp_path / "short"], tmp_path))
    assert [(len(run["groups"]), run["all_groups"]) for run in runs] == [(1599, True), (2, True)]


def test_runs_differ_in_their_rows_even_under_one_file_name(tmp_path):
    first, second = (shutil.copytree(ROOT / "tests" / "format-1" / "run", tmp_path / name) for name in "ab")
    checkpoints = Checkpoints(RunPaths(second).checkpoints)
    checkpoint = checkpoints.open(4)
    checkpoint.manifest.settings["tasks.train.data.train"] = "rows 0123"
    checkpoints.copy(checkpoint, checkpoint.manifest)
    one, other = (run["settings"] for run in runs_in(write_report([first, second], tmp_path)))
    assert {key: other[key] for key in one if one[key] != other[key]} == {"data.train (rows)": "0123"}


def test_a_small_report_has_what_a_warning_links_to_and_counts_each_image_once(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_EPISODE_CHARACTERS", 20_000)
    path = showcase(tmp_path)
    for image, is_in in [(JPEG + bytes(6000), True), (JPEG + bytes(20_000), False)]:
        (path / IMAGE).write_bytes(image)
        file = write_report([path], None)
        (shown,) = runs_in(file)
        assert file.read_text().count(base64.b64encode(image).decode()) == is_in
        assert len(json.dumps([shown["groups"], shown["images"]])) < 20_100
        assert any((group["step"], group["group_id"]) == (7, 14) for group in shown["groups"]) == is_in
        assert {group["set"] for group in shown["groups"]} == {None, "sums/holdout"}
