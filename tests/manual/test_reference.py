"""What the manual takes from the code is current, and its links and paths lead somewhere."""

import re

import pytest
import torch

from grpo.learner import objective
from grpo.migrations import REMOVED_SETTINGS
from grpo.storage.paths import RunPaths
from scripts import reference
from tests.manual.reader import DOCS
from tests.support.families import FAMILIES
from tests.support.project import ROOT

PAGES = [*ROOT.glob("*.md"), ROOT / "examples" / "README.md", *DOCS.rglob("*.md")]


def test_the_generated_tables_are_current():
    assert [page.name for page in reference.PAGES if reference.current(page) != page.read_text()] == []


def test_the_site_lists_every_page():
    listed = re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md"))


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_paths_and_settings_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
    for path in re.findall(r"`((?:configs|examples|launch|scripts|tests)/[\w./-]*)`", text):
        assert (ROOT / path).exists(), path
    if page.stem != "from-trl-or-verl":
        keys = {key for key, _ in reference.settings()}
        named = re.findall(r"`((?:data|agent|environment|rollout|generator|learner|eval|run)\.\w+)[`=:]", text)
        removed = REMOVED_SETTINGS.keys() if page.name == "CHANGELOG.md" else set()
        assert {key for key in named if not key.endswith((".jsonl", ".log", ".py"))} - keys - removed == set()


def test_the_pages_that_the_code_names_exist():
    files = [file for folder in ("grpo", "benchmarks", "configs") for file in (ROOT / folder).rglob("*.[py][ya]*")]
    named = {
        name for file in files if file.suffix != ".pyc" for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())
    }
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_run_folders_page_names_each_of_its_files():
    text = (DOCS / "reference" / "run-folder.md").read_text()
    names = [path.name for path in vars(RunPaths("run")).values() if path.parent.name == "run"]
    assert [name for name in names if not name.startswith(".") and f"`{name}" not in text] == []


def test_the_example_of_an_objective_is_reinforce(tmp_path):
    formula = re.search(r"such as `(-tokens.*?)`", (DOCS / "reference" / "python.md").read_text())[1]
    (file := tmp_path / "my_loss.py").write_text(f"def reinforce(tokens):\n    return {formula}")
    logprobs, advantages = torch.tensor([-0.5, -2.0], requires_grad=True), torch.tensor([1.5, -1.0])
    tokens = objective.Tokens(logprobs, torch.zeros(2), advantages, torch.arange(2), torch.ones(2), 0.2, 0.2)
    loss, _ = objective.find(f"{file}:reinforce")(tokens)
    assert torch.equal(torch.autograd.grad(loss.sum(), logprobs)[0], -advantages)


def test_the_table_of_models_has_a_row_for_each_family():
    text = (DOCS / "reference" / "models.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([^|]+) \| (yes|no) \|", text, re.MULTILINE)
    expected = [(name, family.kind, "yes" if family.is_packed else "no") for name, family in FAMILIES.items()]
    assert rows == expected, "run python -m benchmarks.families"
