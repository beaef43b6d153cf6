"""What a release made public keeps working, and what it stored still opens. Add to these; never take away."""

import inspect
import json
import re
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import grpo
import grpo.rewards
import grpo.sandbox
from grpo import main
from grpo.commands.control import run_command
from grpo.commands.export import export
from grpo.commands.report import write_report
from grpo.config import TaskConfig, section_in
from grpo.learner.objective import Tokens
from grpo.service.live import Live
from grpo.service.prometheus import Exporter
from grpo.service.routes import Routes, _EpisodesQuery, _MetricsQuery
from grpo.service.settings import shown_settings
from grpo.storage.paths import RunPaths
from tests.support import naive
from tests.support.project import ROOT, read_lines

HERE = Path(__file__).parent


def config_keys(section=grpo.Config, prefix=""):
    """Yields each key with its default."""
    for name, field in section.model_fields.items():
        if section is TaskConfig and section_in(field):  # its keys are those of the top level
            yield prefix + name
        elif inner := section_in(field):
            yield from config_keys(inner, f"{prefix}{name}.")
        else:
            yield prefix + name + ("" if field.is_required() else f" = {json.dumps(field.default)}")


def python_names():
    for module in (grpo, grpo.rewards, grpo.sandbox):
        for name in module.__all__:
            thing = getattr(module, name)
            has_arguments = inspect.isfunction(thing) or thing in (grpo.Result, grpo.sandbox.Finished)
            parameters = inspect.signature(thing).parameters.values() if has_arguments else []
            bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
            yield f"{module.__name__}.{name}" + str(bare) * callable(thing)
    for name in [*Tokens.__annotations__, *vars(Tokens)]:
        if not name.startswith("_"):
            yield f"tokens.{name}"


def commands():
    top, parsers = main._parsers()
    yield from (f"grpo {action.option_strings[-1]}" for action in top._actions if action.option_strings)
    for name, parser in parsers.items():
        flags = [f"{a.option_strings[-1]}={a.default}" if a.option_strings else a.metavar for a in parser._actions[1:]]
        yield " ".join(["grpo", name, *flags])


def routes():
    live = Live(Mock(), Mock(), Mock(paths=RunPaths(HERE), status={"step": 0}), Mock(), Mock())
    yield from (f"{route.method} {route.path}" for route in Routes(live).table() if route.path != "/view")  # the page's
    for path, query in {"/api/metrics": _MetricsQuery, "/api/episodes": _EpisodesQuery}.items():
        yield from (f"GET {path}?{name}={field.default}" for name, field in query.model_fields.items())


def prometheus_names():
    status = dict.fromkeys(["metrics", "state", "step", "steps", "checkpoint_step", "seconds_left", "quiet_seconds"])
    text = Exporter(0).text(status | {"warnings": [], "pipeline": {}}).decode()
    return re.findall(r"^# TYPE (.*)", text, re.MULTILINE)


def variables():
    scripts = "".join(file.read_text() for file in (ROOT / "launch").iterdir())
    return set(re.findall(r"\$\{?(GRPO_[A-Z_]+)", scripts))


def bundled():
    return [f"--config {file.stem}" for files in ("configs/*.yaml", "examples/*/*.yaml") for file in ROOT.glob(files)]


def surface():
    return [*python_names(), *commands(), *bundled(), *routes(), *config_keys(), *prometheus_names(), *variables()]


def test_the_public_surface_is_the_pinned_one():
    assert sorted(surface()) == sorted((HERE / "public.txt").read_text().splitlines())


def moved_here(name, folder):
    run = shutil.copytree(HERE / name, folder / "project") / "run"
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("/tmp/project", str(run.parent)))
    return run


@pytest.fixture
def stored(tmp_path):
    """A run of four steps in format 1, with its model, data and reward."""
    return moved_here("format-1", tmp_path)


def test_a_run_in_format_1_resumes_with_the_prompts_that_it_left(stored):
    expected = json.loads((stored / "checkpoints" / "step-000002" / "checkpoint.json").read_text())
    status = json.loads((stored / "status.json").read_text())
    shutil.rmtree(stored / "checkpoints" / "step-000004")
    result = grpo.train(stored / "config.yaml", ["learner.steps=6", "run.allow_changes=[model.name]"])
    assert [line["step"] for line in read_lines(stored / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in read_lines(stored / "eval.jsonl")] == [0, 6]
    episodes = [line for file in sorted((stored / "episodes").iterdir()) for line in read_lines(file)]
    assert {e["prompt_id"] for e in episodes[8:12]} <= {draw["prompt_id"] for draw in expected["position"]["unsettled"]}
    assert set(Counter((e["epoch"], e["prompt_id"]) for e in episodes).values()) == {2}
    assert result.state == "finished"
    # What is written today has every key that was written then.
    for lines in (read_lines(stored / "metrics.jsonl"), read_lines(stored / "eval.jsonl"), episodes):
        assert lines[0].keys() <= lines[-1].keys()
    assert status.keys() <= json.loads((stored / "status.json").read_text()).keys()


def test_a_run_in_format_1_that_trained_only_the_text_part_of_a_model_exports_and_resumes_as_the_whole(tmp_path):
    stored = moved_here("format-1-multimodal", tmp_path)
    export(stored, "1", stored / "exported")
    exported, text_part, base = (naive.load(stored / name) for name in ("exported", "model", "../base"))
    assert type(exported) is type(base) is not type(text_part)
    torch.testing.assert_close(exported.model.language_model.state_dict(), text_part.model.state_dict(), atol=0, rtol=0)
    assert not torch.equal(exported.lm_head.weight, base.lm_head.weight)
    result = grpo.train(stored / "config.yaml", ["learner.steps=2", "run.allow_changes=[model.name]"])
    assert [line["step"] for line in read_lines(stored / "metrics.jsonl")] == [1, 2]
    assert type(naive.load(result.model_dir)) is type(base)


def test_a_run_in_format_1_exports_and_reports(stored):
    export(stored, "4", stored / "exported")
    exported, model, base = (naive.load(stored / name).state_dict() for name in ("exported", "model", "../base"))
    torch.testing.assert_close(exported, model, atol=0, rtol=0)
    assert not torch.equal(model["lm_head.weight"], base["lm_head.weight"])
    assert "Say " in write_report([stored], None).read_text()


def test_a_run_in_format_1_shows_its_status_and_the_settings_that_it_was_trained_with(stored, capsys):
    status = json.loads((stored / "status.json").read_text())
    (stored / "status.json").write_text(json.dumps(status | {"warnings": [{"name": "entropy", "message": "It fell."}]}))
    run_command("status", stored, as_json=False)
    assert "It fell." in capsys.readouterr().out
    assert "It fell." in write_report([stored], None).read_text()
    settings = shown_settings(RunPaths(stored), checkpoint_step=4)
    assert (settings["learner.updates_per_step"], settings["learner.dual_clip"]) == (1, None)  # today's default is 3


def test_a_mix_with_lora_and_a_warm_start_in_format_1_exports_and_resumes(tmp_path):
    stored = moved_here("format-1-tasks", tmp_path)
    export(stored, "4", stored / "exported")
    torch.testing.assert_close(*(naive.load(stored / name).state_dict() for name in ("exported", "model")))
    before, warm_steps = read_lines(stored / "metrics.jsonl"), (stored / "warm_start.jsonl").read_text()
    shutil.rmtree(stored / "checkpoints" / "step-000004")
    grpo.train(stored / "config.yaml", ["learner.steps=6", "run.allow_changes=[model.name]"])
    lines = read_lines(stored / "metrics.jsonl")
    assert (lines[:2], len(lines), (stored / "warm_start.jsonl").read_text()) == (before[:2], 6, warm_steps)
    assert before[0].keys() <= lines[-1].keys()
    episodes = [line for file in (stored / "episodes").iterdir() for line in read_lines(file)]
    assert set(Counter((e["task"], e["epoch"], e["prompt_id"]) for e in episodes).values()) == {2}
