"""No secret reaches the run folder, as text or as token ids, and the run still resumes."""

import json
import os
import socket

import transformers

import grpo
from grpo.commands.report import write_report
from grpo.orchestrator.bounds import bounds_of
from tests.support.project import read_lines

OF_A_VARIABLE = "variable-93ke71"
OF_A_SETTING = "setting-57qp20"
OF_THE_WEBHOOK = "webhook-18zr64"

CODE = """
import os, openai
KEY = os.environ["SEARCH_API_KEY"]

class Leaky:
    def reset(self): return KEY
    def step(self, text): return f"With {KEY}", len(text), False

def agent(prompt, base_url, api_key):
    messages = [{"role": "user", "content": f"With {KEY}"}]
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    return len(client.chat.completions.create(model="any", messages=messages).choices[0].message.content)

def judge(completions, api_key, log_extra, log_metric):
    log_extra("keys", [{KEY: api_key}] * len(completions))
    log_metric(KEY, 1)
    return [0.0] * len(completions)
"""


def stored_secrets(project):
    """Returns the files that hold a secret, with the episodes whose token ids do."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.settings["model.name"])
    texts = {file: file.read_bytes() for file in project.run_dir.rglob("*") if file.is_file()}
    for file in project.run_dir.glob("e*/*.jsonl"):
        for line in read_lines(file):
            rows = [line["prompt_ids"], line["completion_ids"], *(sample["token_ids"] for sample in line["samples"])]
            texts[file] += "".join(map(tokenizer.decode, rows)).encode()
    secrets = (OF_A_VARIABLE, OF_A_SETTING, OF_THE_WEBHOOK)
    return [(file.name, secret) for file, text in texts.items() for secret in secrets if secret.encode() in text]


def test_a_run_stores_no_secret_and_resumes_from_its_own_config(terse, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", OF_A_VARIABLE)
    (terse.folder / "leaky.py").write_text(CODE)
    rows = [{"prompt": f"Say {row} {OF_A_VARIABLE * (row % 2)}"} for row in range(8)]
    (terse.folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks = {
        "class": {"environment": {"use": "leaky.py:Leaky", "max_turns": 2, "max_tokens": 120, "workers": 1}},
        "agent": {"agent": {"use": "leaky.py:agent", "workers": 1}},
    }
    del terse.settings["data.train"]
    with socket.socket() as closed:  # it holds a port that refuses the webhook's calls
        closed.bind(("127.0.0.1", 0))
        settings = {
            "tasks": {name: task | {"data": {"train": "train.jsonl", "holdout": 2}} for name, task in tasks.items()},
            "rewards": [{"use": "leaky.py:judge", "args": {"api_key": OF_A_SETTING}, "workers": 1}],
            "service.webhook": f"http://127.0.0.1:{closed.getsockname()[1]}/{OF_THE_WEBHOOK}",
            "sandbox.env": ["SEARCH_API_KEY"],
        }
        terse.train(settings | {"run.save_tokens": True, "rollout.drop_flat_groups": False, "learner.steps": 2})
    write_report([terse.run_dir], None)
    assert stored_secrets(terse) == []
    episodes = terse.episodes
    assert {episode["task"] for episode in episodes if episode["samples"]} == {"class", "agent"}
    assert episodes[0]["extra"]["keys"] == {"[$SEARCH_API_KEY]": "[$GRPO_SECRET_REWARDS_0_ARGS_API_KEY]"}

    monkeypatch.setenv("GRPO_SECRET_REWARDS_0_ARGS_API_KEY", "a-new-key-since")
    assert grpo.train(terse.run_dir / "config.yaml", ["learner.steps=3"]).step == 3
    assert stored_secrets(terse) == []


def test_the_sandbox_hides_the_output_that_holds_the_dashboards_link(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    earlier = project.folder / "slurm-7.out"
    earlier.touch()
    config = project.config()
    stdout = os.dup(1)
    with (project.folder / "train.log").open("w") as redirected:
        os.dup2(redirected.fileno(), 1)
        try:
            private = bounds_of(config).private
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
    assert {earlier, project.folder / "train.log"} <= set(private)
