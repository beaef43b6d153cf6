"""An edit of a reward's code is a change of scoring. Scores from before it are no longer compared."""

import pytest

import grpo
from grpo.config.object_digest import object_digest
from grpo.workers.code_files import digest_of
from tests.support.project import read_lines
from tests.test_promises import moved_here

REWARD = """
from helper import LEVEL
def score(completion_ids, trainer_state):
    "Rises with each step."
    return [LEVEL + trainer_state.global_step / 100 + sum(ids) / 1e6 for ids in completion_ids]
"""
SETTINGS = {"rewards": [{"use": "mine.py:score", "workers": 1}], "data.holdout": 2, "eval.every": 1, "eval.patience": 2}


@pytest.fixture
def trained(project):
    (project.folder / "mine.py").write_text(REWARD)
    (project.folder / "helper.py").write_text("LEVEL = 10.0")
    project.train(SETTINGS | {"learner.steps": 2})
    return project


def test_an_old_score_neither_stays_best_nor_ends_the_run(trained, capsys):
    (trained.folder / "helper.py").write_text("LEVEL = 0")
    assert trained.train({"learner.steps": 6}).stop_reason == "steps"
    assert trained.status["best_step"] == 6
    assert "The code of rewards.score has been edited" in "".join(capsys.readouterr())


def test_a_comment_is_no_edit(trained):
    (trained.folder / "mine.py").write_text("# Mine.\n" + REWARD.replace("Rises", "Grows"))
    trained.train({"learner.steps": 3})
    assert len({line["scoring"] for line in trained.evaluations}) == 1


def test_the_scores_of_a_run_that_stored_no_hash_of_its_code_still_count(tmp_path):
    stored = moved_here("format-1-tasks", tmp_path)
    earlier = len(read_lines(stored / "eval.jsonl"))
    grpo.train(stored / "config.yaml", ["learner.steps=5", "run.allow_changes=[model.name]"])
    lines = read_lines(stored / "eval.jsonl")
    assert len(lines) > earlier > 0
    assert len({line["scoring"] for line in lines}) == 1


def test_the_modules_of_a_package_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (package := tmp_path / "graders").mkdir()
    (package / "main.py").write_text("from . import parts\nimport json")
    digests = set()
    for text in ("X = 1", "X = 2", "X  =  2  # again"):
        (package / "parts.py").write_text(text)
        digests.add(digest_of(["graders.main:score"]))
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [
        ("BONUS = 1", "BONUS = 2", True),
        ("x + ", "x - ", True),
        ("[a-z]", "[A-Z]", True),
        ("'w': 1", "'w': 2", True),
        ("limit=3", "limit=4", True),
        ("def f", "\n\ndef f", False),
    ],
)
def test_a_function_that_was_given_to_train_counts_with_what_it_names(old, new, is_edit):
    cell = (
        "import functools, re\nBONUS = 1\nWORD, WEIGHTS = re.compile('[a-z]'), {'w': 1}\n"
        "@functools.cache\ndef helper(x): return x + BONUS\n"
        "def f(texts, limit=3): return [helper(t) for t in texts], WORD, WEIGHTS"
    )
    digests = set()
    for source in (cell, cell.replace(old, new)):
        exec(source, notebook := {"__name__": "__main__"})
        digests.add(object_digest(notebook["f"]))
    assert len(digests) == 1 + is_edit
