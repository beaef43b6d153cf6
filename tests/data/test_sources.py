import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import grpo
from grpo import InputError
from grpo.config import DataConfig
from grpo.data.rows import read_data
from grpo.data.sources import DataSource, find_files
from tests.data.samples import pairs, save

CARD = """---
license: mit
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_dir: socratic
- config_name: some
  data_files: ["**/train-0000[!0]-*.parquet", "extra/*.parquet"]
---
# A data set
"""
GSM8K = [
    "main/train-00000-of-00002.parquet",
    "main/train-00001-of-00002.parquet",
    "main/test-00000-of-00001.parquet",
    "socratic/train-00000-of-00001.parquet",
    "socratic/test-00000-of-00001.parquet",
    "extra/a.parquet",
]


def data_set(folder, names, card=None):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        save(folder / name, [{"question": name, "answer": "So:\n#### 1"}])
    if card:
        save(folder / "README.md", card)
    return str(folder)


def prompts(rows):
    return [row.content for row in rows]


@pytest.mark.parametrize(
    ("names", "card", "subset"),
    [
        (GSM8K, CARD, "main"),
        (GSM8K, CARD, "socratic"),
        (GSM8K, CARD, "some"),
        (GSM8K, CARD.replace("data_dir: socratic", "data_dir: socratic\n  default: true"), None),
        (
            ["data/train-00000-of-00001.parquet", "data/test_hard-00000-of-00001-ab12.parquet"],
            "# No front matter",
            None,
        ),
        (["train/a.jsonl", "train/test_like.jsonl", "dev/b.jsonl", "train/.hidden.jsonl"], None, None),
        (["my_train1.csv", "my-test.csv", "val.csv", "latest.csv"], None, None),
        (["b.json", "a/c.json", "dataset_info.json"], None, None),
    ],
)
def test_splits_have_the_files_that_the_datasets_library_finds(tmp_path, names, card, subset):
    import datasets

    folder = data_set(tmp_path / "set", names, card)
    expected = datasets.load_dataset_builder(folder, subset, cache_dir=str(tmp_path / "cache")).config.data_files
    assert expected
    for split, files in expected.items():
        assert [str(file) for file in find_files(DataSource("data", folder, subset, str(split)))[0]] == list(files)


def test_the_bundled_gsm8k_config_reads_a_copy_of_the_data_set(tmp_path):
    folder = data_set(tmp_path, GSM8K, CARD)
    data = read_data(grpo.load_config("gsm8k", [f"data.train={folder}", f"data.eval.test.path={folder}"]).data)
    assert pairs(data.train) == [(GSM8K[0], "1"), (GSM8K[1], "1")]
    assert prompts(data.evals["test"]) == [GSM8K[2]]


def test_folders_and_globs(tmp_path, caplog):
    folder = data_set(tmp_path / "a [copy]", ["b.csv", "a.jsonl.gz", "sub/c.parquet", "notes.md"])
    data = read_data(DataConfig(train=folder, eval=f"{folder}/**/[bc].*"))
    assert prompts(data.train.with_withheld) == ["a.jsonl.gz", "b.csv", "sub/c.parquet"]
    assert prompts(data.evals["eval"]) == ["b.csv", "sub/c.parquet"]
    assert data.train.location(1) == f"{folder}/b.csv, line 2"
    assert prompts(read_data(DataConfig(train=folder, subset="sub")).train) == ["sub/c.parquet"]

    data_set(Path(folder), ["train.jsonl", "valid.jsonl"])
    data = read_data(DataConfig(train=folder, eval=folder))
    assert (prompts(data.train), prompts(data.evals["eval"])) == (["train.jsonl"], ["valid.jsonl"])
    assert "leaving out 3 files" in caplog.text


@pytest.mark.parametrize(
    ("names", "card", "settings", "message"),
    [
        (GSM8K, CARD, {}, "Set data.subset to one of: main, socratic, some"),
        (GSM8K, CARD, {"subset": "mian"}, "data.subset: .* Did you mean main?"),
        (GSM8K, CARD, {"subset": "main", "split": "dev"}, "data.split: .*train, test"),
        (GSM8K[2:], CARD, {"subset": "main"}, "none of the files .*split train"),
        (GSM8K, "---\nconfigs: [a]\n---", {}, "README.md: its front matter"),
        (["test.jsonl"], None, {}, "no split train.*: test"),
        (["a.xlsx"], None, {}, "has no file of these types"),
        (["a.csv"], None, {"eval": "/no/such/*.csv"}, "data.eval.eval: no file matches"),
    ],
)
def test_an_unclear_source_lists_the_choices(tmp_path, names, card, settings, message):
    with pytest.raises(InputError, match=message):
        read_data(DataConfig(train=data_set(tmp_path, names, card), **settings))


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves one data set, org/set, as the Hub's API does."""

    def do_GET(self):
        folder, path, commit = self.server.folder, self.path.partition("?")[0], "c" * 40
        files = {name: (folder / name).read_bytes() for name in [*GSM8K, "README.md"]}
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        name = path.removeprefix(f"/datasets/org/set/resolve/{commit}/")
        if name in files:
            self.server.fetched.add(name)
            body = files[name]
        elif path.startswith("/api/datasets/org/set/tree/"):
            body = json.dumps([{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files])
        elif path.startswith("/api/datasets/org/set"):
            body = json.dumps({"id": "org/set", "sha": commit, "siblings": [{"rfilename": n} for n in files]})
        else:
            self.send_error(404)
            return
        body = body.encode() if isinstance(body, str) else body
        self.send_response(200)
        for header in {"X-Repo-Commit": commit, "ETag": ids.get(name, ""), "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


READ_FROM_HUB = """
import sys
from grpo import InputError
from grpo.config import DataConfig
from grpo.data.rows import read_data
for name, subset in [("org/set", "main"), *zip(sys.argv[1::2], sys.argv[2::2])]:
    try:
        print([row.content for row in read_data(DataConfig(train=name, subset=subset)).train])
    except InputError as error:
        print(error)
assert not {"torch", "transformers", "datasets"} & set(sys.modules)
"""


def test_the_hub_gives_only_the_split_and_its_cache_serves_offline(tmp_path):
    def read(*more):
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub
        command = [sys.executable, "-c", READ_FROM_HUB, *more]
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched = Path(data_set(tmp_path / "set", GSM8K, CARD)), set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            found, misspelt = read("org/typo", "main").splitlines()
        finally:
            server.shutdown()
    assert found == str(GSM8K[:2])
    assert server.fetched == {"README.md", *GSM8K[:2]}
    cached, *failed = read("org/set", "socratic", "org/other", "main").splitlines()
    assert cached == found
    assert ["can't be downloaded from the Hub" in line for line in (misspelt, *failed)] == [True] * 3
