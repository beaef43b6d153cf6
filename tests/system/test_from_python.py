"""`grpo.train` on objects, the reward model, and what can be done with a finished run."""

import base64
import http.server
import io
import json
import sys
import threading
from functools import partial
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import grpo
from grpo import InputError
from grpo.commands.chat import chat
from grpo.config.files import config_from
from grpo.rewards import reward_model
from tests.support import tiny


def settings_of(project, **changes):
    return {
        "model": {"name": project.settings["model.name"], "dtype": "float32"},
        "generator": {"backend": "transformers"},
        "rollout": {"group_size": 4, "max_new_tokens": 6, "drop_flat_groups": False},
        "learner": {"steps": 2, "groups_per_step": 2},
        "run": {"dir": project.run_dir},
    } | changes


def test_a_dataset_and_local_functions_train_and_resume_by_the_same_call(project):
    rows, factor, seen = datasets.Dataset.from_dict({"prompt": list("abcd"), "size": range(4)}), 10, []

    def scaled(size, times):
        return [factor * times * value for value in size]

    rewards = [lambda completions, **_: [len(c[0]["content"]) for c in completions], partial(scaled, times=2)]
    settings = settings_of(project, data={"train": rows, "eval": [{"prompt": "e", "size": 7}]}, rewards=rewards)
    grpo.train(settings, on_step=seen.append)
    assert grpo.train(settings, ["learner.steps=3", "rewards.scaled.timeout=9"], on_step=seen.append).step == 3
    assert (seen, settings["rewards"], settings["data"]["train"]) == (project.metrics, rewards, rows)
    assert all(
        e["rewards"] == {"lambda_1": len(e["completion"]), "scaled": 20 * e["prompt_id"]} for e in project.episodes
    )
    assert project.evaluations[0]["rewards"]["scaled"] == 140
    with pytest.raises(ZeroDivisionError):
        grpo.train(project.run_dir / "config.yaml", ["learner.steps=5"], on_step=lambda _: 1 / 0)


def test_a_local_class_and_agent_run_in_workers(terse):
    class Echo:
        def reset(self):
            return "Go."

        def step(self, text):
            return None, len(text), True

    def agent(base_url, api_key):
        import urllib.request

        body = json.dumps({"input": "Go."}).encode()
        request = urllib.request.Request(f"{base_url}/responses", body, {"Authorization": f"Bearer {api_key}"})
        urllib.request.urlopen(request).read()
        return 5

    grpo.train(
        settings_of(terse, tasks={"a": {"environment": {"use": Echo, "workers": 1}}, "b": {"agent": {"use": agent}}})
    )
    assert {(e["task"], *e["rewards"]) for e in terse.episodes} == {("a", "environment"), ("b", "agent")}


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"train": datasets.DatasetDict()}}, "data.train: .*DatasetDict.*split"),
        ({"data": {"train": [{"prompt": "a"}, "b"]}}, r"data.train: row 1 \(from 0\) is 'b'"),
        ({"data": {"train": [{"prompt": b"a"}]}}, "JSON has no bytes"),
        ({"rewards": [lambda completions: [LOCK.locked()]]}, "lambda_1 .*worker process"),
    ],
)
def test_an_object_that_cannot_be_stored_is_named(project, changes, message):
    with pytest.raises(InputError, match=message):
        grpo.train(settings_of(project, **{"data": {"train": [{"prompt": "a"}]}, "rewards": ["exact_match"]} | changes))


def test_a_built_in_reward_that_is_given_as_an_object_is_the_built_in_one(project):
    rewards = [{"use": reward_model, "args": {"name": "org/model"}}]
    config = config_from(settings_of(project, data={"train": [{"prompt": "a"}]}, rewards=rewards), [], Path)
    assert (config.rewards[0].use, config.rewards[0].workers) == ("reward_model", 1)


def test_an_override_that_starts_with_a_brace_is_text_where_the_key_is(project):
    config = grpo.load_config(project.configure({}), ["data.template={prompt}: go", "model.lora={rank: 2}"])
    assert (config.data.template, config.model.lora.rank) == ("{prompt}: go", 2)


@pytest.mark.parametrize("pad", [tiny.EOS, None])
def test_a_reward_model_scores_a_batch_as_it_does_each_conversation(tmp_path, tiny_model, pad):
    config = transformers.AutoConfig.for_model("llama", **tiny.SHAPE | {"pad_token_id": pad}, num_labels=1)
    model, tokenizer = transformers.AutoModelForSequenceClassification.from_config(config).eval(), tiny.tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = ["", "a", "a longer one"]
    alone = [
        model(torch.tensor([tokenizer.encode(f"user: Q<|end|>assistant: {t}<|end|>")])).logits.item() for t in texts
    ]
    replies = [[{"role": "assistant", "content": text}] for text in texts]
    assert reward_model(["Q"] * 3, replies, name=str(tmp_path), batch_size=2) == pytest.approx(alone, abs=1e-5)
    with pytest.raises(InputError, match="is no reward model"):
        reward_model([], [], name=str(tiny_model))


class Hub(http.server.BaseHTTPRequestHandler):
    """Stands in for the routes that an upload of small files takes."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"id": "me/tiny", "private": True}).encode())

    def do_POST(self):
        body, root = self.rfile.read(int(self.headers["Content-Length"])), f"http://127.0.0.1:{self.server.server_port}"
        self.server.got[self.path] = body
        answer = {"url": f"{root}/me/tiny", "commitUrl": f"{root}/me/tiny/commit/0", "commitOid": "0"}
        if "preupload" in self.path:
            answer = {
                "files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]]
            }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def test_a_runs_model_is_pushed_with_its_card_and_can_be_talked_to(project, monkeypatch, capsys):
    project.train({"learner.steps": 2, "data.holdout": 2, "rollout.max_new_tokens": 12})
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.got = {}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_TOKEN": "hf_x",
            "HF_HUB_DISABLE_XET": "1",
        }
        project.launch([sys.executable, "-m", "grpo.main", "export", project.run_dir, "--push", "me/tiny"], environment)
        project.expect(0, "/me/tiny")
        hub.shutdown()
    assert "private" in hub.got["/api/repos/create"].decode()
    sent = [line["value"] for line in map(json.loads, hub.got["/api/models/me/tiny/commit/main"].splitlines()[1:])]
    files = {file["path"]: base64.b64decode(file["content"]).decode(errors="replace") for file in sent}
    assert files["model.safetensors"] == project.weights().decode(errors="replace")
    assert f"step 2  holdout: reward {project.evaluations[-1]['reward']:.3f}" in files["README.md"]
    assert "learner.lr: 0.001" in files["README.md"]
    assert str(project.folder.parent) not in files["README.md"]

    capsys.readouterr()
    for step in ("last", "2"):
        torch.manual_seed(0)
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nAgain\n\nAnew\n"))
        chat(project.run_dir, step)
    lines = capsys.readouterr().out.split("\n")[:-1]
    assert len(lines) >= 6
    assert lines[: len(lines) // 2] == lines[len(lines) // 2 :]
    assert "\x1b" not in "".join(lines)
