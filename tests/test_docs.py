"""The manual's examples run, and what it takes from the code is current."""

import contextlib
import re
import shlex
import subprocess
import sys

import pytest
import torch
import yaml

import grpo
from grpo.learner import objective
from tests.support.families import FAMILIES
from tests.support.project import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_config_reference_is_current():
    written = subprocess.run(
        [sys.executable, ROOT / "scripts" / "config_reference.py"], capture_output=True, check=True, timeout=60
    )
    assert written.stdout == (ROOT / "docs" / "config.md").read_bytes(), "run scripts/config_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_configs_are_valid_and_its_links_lead_somewhere(page):
    for block in blocks(page, "yaml"):
        tree = yaml.safe_load(block.replace("1e-5", "1.0e-5"))
        tree = {"rewards": tree} if isinstance(tree, list) else tree
        tree["data"] = ({} if "tasks" in tree else {"train": "-"}) | tree.get("data", {})
        grpo.Config.model_validate({"model": {"name": "-"}, "rewards": ["math_answer"]} | tree)
    for block in blocks(page, "python"):
        compile(block, str(page), "exec")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_first_recipe_runs_from_check_to_report(project, tiny_model):
    guide = ROOT / "docs" / "guide.md"
    data, code, config, commands = (blocks(guide, language)[0] for language in ("csv", "python", "yaml", "sh"))
    assert (data + code + config + commands).count("\n") < 50
    (project.folder / "train.csv").write_text(data)
    (project.folder / "my_rewards.py").write_text(code)
    (project.folder / "task.yaml").write_text(config.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)))
    for line in commands.splitlines():
        project.grpo(*shlex.split(line, comments=True)[1:])
        project.expect(0)
    assert (project.folder / "runs" / "task-eval" / "eval.jsonl").exists()
    with contextlib.chdir(project.folder):
        exec(blocks(guide, "python")[1].replace("=200", "=21"), names := {})
    assert names["result"].step == 21


def test_the_example_of_an_objective_is_reinforce(tmp_path):
    (file := tmp_path / "my_loss.py").write_text(blocks(ROOT / "docs" / "algorithm.md", "python")[0])
    logprobs, advantages = torch.tensor([-0.5, -2.0], requires_grad=True), torch.tensor([1.5, -1.0])
    tokens = objective.Tokens(logprobs, torch.zeros(2), advantages, torch.arange(2), torch.ones(2), 0.2, 0.2)
    loss, _ = objective.find(f"{file}:reinforce")(tokens)
    assert torch.equal(torch.autograd.grad(loss.sum(), logprobs)[0], -advantages)


def test_the_table_of_models_has_a_row_for_each_family():
    rows = re.findall(r"^\| `(\w+)` \| ([^|]+) \| (yes|no) \|", (ROOT / "docs" / "models.md").read_text(), re.MULTILINE)
    expected = [(name, family.kind, "yes" if family.is_packed else "no") for name, family in FAMILIES.items()]
    assert rows == expected, "run python -m benchmarks.families"
