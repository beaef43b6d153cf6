"""Follows a page of the manual from top to bottom, as a reader would, but with tiny models and short runs."""

import re
import shlex
import signal
import subprocess
import tomllib
from pathlib import Path

import grpo
from grpo import main
from tests.support.forked import Forked
from tests.support.libraries import python_of
from tests.support.project import ROOT

DOCS = ROOT / "docs"
HUB_MODEL = re.compile(r"(?:HuggingFaceTB|Qwen)/[\w.-]+")
# A random model earns nothing, so flat groups are kept.
SHORT = [
    "learner.groups_per_step=2",
    "rollout.group_size=2",
    "rollout.max_new_tokens=4",
    "rollout.drop_flat_groups=false",
    "generator.backend=transformers",
    "model.dtype=float32",
]


def blocks(page):
    """Returns each block's language, the file that it is to be saved as, and its text."""
    found = re.findall(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', page.read_text(), re.MULTILINE | re.DOTALL)
    return [
        (language, title or "".join(re.findall(r"\A# (\S+\.\w+)\n", text)), text) for language, title, text in found
    ]


class Reader:
    def __init__(self, project, models, judge_url):
        self.judge_url = judge_url
        self.project, self.folder, self.models = project, project.folder, models

    def tiny(self, name):
        return str(self.models["vision" if "VL" in name else "text"])

    def with_tiny_models(self, text):
        text = text.replace("http://127.0.0.1:8001/v1", self.judge_url)
        return HUB_MODEL.sub(lambda match: self.tiny(match[0]), text)

    def save_files(self, page):
        for _, name, text in blocks(page):
            if name:
                (self.folder / name).write_text(self.with_tiny_models(text))

    def follow(self, page):
        self.save_files(page)
        for language, name, text in blocks(page):
            if language == "sh":
                for line in text.replace("\\\n", "").splitlines():
                    words = shlex.split(self.with_tiny_models(line), comments=True)
                    self.command([word for word in words if not re.fullmatch(r"GRPO_\w+=\d+", word)])
            elif not name:
                assert language == "python", f"nothing runs this block:\n{text}"
                self.script(text)

    def command(self, words):
        """Runs grpo's commands. Those that need a cluster, a GPU or a new environment are only checked."""
        match words:
            case ["grpo", "train", "--config", config, "workers.ray=auto"]:
                grpo.load_config(self.folder / config, ["workers.ray=auto"])
            case ["launch/ray.sh", "head" | "join", address]:
                grpo.load_config(self.folder / "task.yaml", [f"workers.ray={address}"])
            case ["ray", "get-auth-token", "--generate"]:
                assert " ".join(words) in (ROOT / "launch/ray.sh").read_text()
            case ["grpo", "dashboard", *arguments]:
                self.project.grpo("dashboard", *arguments)
                self.project.wait_for(lambda: "Ctrl-C ends it" in self.project.output)
                self.project.process.send_signal(signal.SIGINT)
                self.project.expect(130)
            case ["grpo", command, "--sample", "--config", config]:
                self.grpo(command, "--sample", "--config", config, *self.shortened(config, []))
            case ["grpo", command, "--config", config, *overrides]:
                self.grpo(command, "--config", config, *self.shortened(config, overrides))
            case ["grpo", *arguments]:
                self.grpo(*arguments)
            case ["pip", "install", *arguments]:
                project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
                extras = project["optional-dependencies"]
                packages = {re.match(r"[\w-]+", need)[0] for needs in extras.values() for need in needs}
                known = {"-c", ".", *(f".[{extra}]" for extra in extras), *packages}
                assert [word for word in arguments if word not in known and not (ROOT / word).is_file()] == []
            case ["python", "-m", "venv", folder]:
                (self.folder / folder).symlink_to(python_of(folder.removeprefix(".venv-")).parents[1])
            case [pip, "install", *packages] if pip.endswith("/bin/pip"):
                installed = (self.folder / pip).parents[1].joinpath("installed").read_text().split()
                assert set(packages) <= {package.partition("==")[0] for package in installed}
            case ["make", target]:
                subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True, timeout=30)
            case ["vllm", "serve", model]:
                assert (self.folder / model / "model.safetensors").exists()
            case ["sbatch", *rest]:
                of_slurm = r"--(nodes|gpus-per-node)=\d+|--partition=\w+|--exclusive|--no-kill|:"
                self.command([word for word in rest if not re.fullmatch(of_slurm, word)])
            case [script, config, *overrides] if script.startswith("launch/"):
                assert (ROOT / script).is_file()
                grpo.load_config(self.folder / config, overrides)
            case ["docker", "build", "-t", "grpo", "."]:
                assert (ROOT / "Dockerfile").is_file()
            case ["docker", "run", *rest]:
                _, options = main._parse(rest[rest.index("grpo") + 1 :])
                assert f"$PWD:/work/{Path(options.config).parent}:ro" in rest
                grpo.load_config(self.folder / Path(options.config).name)
            case _:
                raise AssertionError(f"nothing runs or checks {words}")

    def grpo(self, *arguments):
        self.project.grpo(*arguments)
        self.project.expect(0)
        assert "Traceback" not in self.project.output

    def shortened(self, config, overrides):
        """Returns the overrides for two steps, or for three where the page goes on with a run."""
        goes_on = "learner.steps=20" in overrides
        model = [] if config.endswith(".yaml") else [f"model.name={self.tiny(grpo.load_config(config).model.name)}"]
        data = ["data.train=gsm8k", "data.eval.test.path=gsm8k"] * (config == "gsm8k")
        return [*model, *data, *overrides, *SHORT, f"learner.steps={2 + goes_on}"]

    def script(self, text):
        text = self.with_tiny_models(text).replace("trl-lib/ultrafeedback-prompt", "chats")
        (self.folder / "script.py").write_text(text.replace("on_step=", f"{[*SHORT, 'learner.steps=2']}, on_step="))
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(self.folder)}
        self.project.process = Forked(["script.py"], self.folder, self.folder / "output", offline)
        self.project.expect(0, "{'step': 2, 'reward': ")
