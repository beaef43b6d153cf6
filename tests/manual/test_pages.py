"""The examples of the tutorials and the how-to pages run, and so does each folder of examples/."""

import json
import re

import pytest

import grpo
from tests.manual.reader import DOCS, Reader
from tests.support import judge, templates, tiny, vision
from tests.support.project import ROOT, read_lines

PAGES = [ROOT / "README.md", *sorted(DOCS.glob("tutorials/*.md")), *sorted(DOCS.glob("how-to/*.md"))]
SHELL_AGENT = DOCS / "how-to" / "shell-agent.md"
DOCUMENTED = set(re.findall(r"`(\w+|pass@\d)`", (DOCS / "reference" / "metrics.md").read_text()))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("manual"), templates.tokenizer("qwen2_5")
    tiny.save(folder / "text", vocab_size=len(tokenizer), max_position_embeddings=4096)
    tokenizer.save_pretrained(folder / "text")
    vision.save(folder / "vision", "qwen2_5_vl")
    return {kind: folder / kind for kind in ("text", "vision")}


@pytest.fixture
def reader(project, models):
    """It has stand-ins for the Hub's data sets and for a judge."""
    sum_ = {"question": "What is 1 + 1?", "answer": "So.\n#### 2"}
    chat = {"prompt": [{"role": "user", "content": "Hi"}]}
    for name, row in {"gsm8k/main/train": sum_, "gsm8k/main/test": sum_, "chats/train": chat}.items():
        (file := project.folder / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(row))
    with judge.serving() as (judge_url, _):
        yield Reader(project, models, judge_url)


def assert_metrics_are_documented(folder):
    lines = [
        line for name in ("metrics", "eval") for file in folder.rglob(f"{name}.jsonl") for line in read_lines(file)
    ]
    tasks = [task for line in lines for task in line.get("tasks", {}).values()]
    assert {key for line in lines + tasks for key in line if not key.startswith("pass@")} - DOCUMENTED == set()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("page", [page for page in PAGES if page != SHELL_AGENT], ids=lambda page: page.stem)
def test_a_page_runs_from_top_to_bottom(reader, page):
    reader.follow(page)
    assert_metrics_are_documented(reader.folder)


@pytest.mark.timeout(400)
def test_the_shell_agent_runs_a_command_and_is_paid_for_the_right_number(reader):
    """The schemas leave a random model only one command and one number, which is right for the first row."""
    reader.edits['{"type": "string"}'] = '{"enum": ["wc -l < numbers.txt"]}'
    reader.edits['{"type": "integer"}'] = '{"enum": [3]}'
    reader.overrides += ["learner.steps=1", "rollout.max_new_tokens=160", "data.shuffle=false"]
    reader.overrides += ["agent.max_context=4096", "rollout.max_staleness=0"]  # it has a token for each byte
    reader.follow(SHELL_AGENT)

    episodes = read_lines(reader.folder / "runs/shell/episodes/step-000001.jsonl")
    results = set()
    for episode in episodes:
        output = next(message["content"] for message in episode["turns"] if message["role"] == "tool")
        results.add((episode["prompt_id"], output.strip(), episode["reward"]))
    assert results == {(0, "3", 1), (1, "4", 0)}


@pytest.mark.parametrize("folder", sorted(ROOT.glob("examples/*/")), ids=lambda folder: folder.name)
def test_an_example_is_whole_and_its_episodes_get_scores(reader, folder):
    config = grpo.load_config(folder.name)
    own = {
        "distillation": [f"teacher.name={reader.tiny('')}"],
        "vision": ["model.vision=null"],
        "agent": ["agent.max_context=512"],  # the tiny tokenizer has a token for each byte
        "warm_start": ["environment.max_tokens=512", "warm_start.steps=1"],
    }.get(folder.name, [])
    own += ["data.holdout=2", "eval.samples=1"] * bool(config.data.holdout)
    result = grpo.train(folder.name, reader.shortened(folder.name, [*own, f"run.dir={reader.folder}/run"]))
    metrics = read_lines(result.run_dir / "metrics.jsonl")
    assert [line["fates"]["failed"] for line in metrics] == [0, 0]
    assert_metrics_are_documented(reader.folder)
    assert (folder / "curve.svg").exists()
    assert f"]({folder.name}/curve.svg)" in (ROOT / "examples" / "README.md").read_text()
