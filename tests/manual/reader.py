"""Follows a page of the manual from top to bottom, as a reader would, but with tiny models and short runs."""

import re
import shlex
import signal
import subprocess
import tomllib
from pathlib import Path

import grpo
from benchmarks import public_data
from grpo import main
from grpo.config.files import load_settings
from tests.manual.pages import sections
from tests.support.forked import Forked
from tests.support.libraries import python_of
from tests.support.project import ROOT

DOCS = ROOT / "docs"
HUB_MODEL = re.compile(r"(?:HuggingFaceTB|Qwen)/[\w.-]+")
# A random model earns nothing, so flat groups are kept.
SHORT = [
    "learner.steps=2",
    "learner.groups_per_step=2",
    "rollout.group_size=2",
    "rollout.max_new_tokens=4",
    "rollout.drop_flat_groups=false",
    "generator.backend=transformers",
    "model.dtype=float32",
]


class Reader:
    """Starts in an empty folder, so a page must bring every file that it needs."""

    def __init__(self, project, models, judge_url):
        self.project = project
        self.folder = project.folder
        self.models = models
        self.overrides = list(SHORT)
        self.edits = {  # to the files of a page
            "http://127.0.0.1:8001/v1": judge_url,
            "trl-lib/ultrafeedback-prompt": "chats",
            "on_step=": f"{SHORT}, on_step=",
        }
        self._printed = ""  # by the last block of commands

    def tiny(self, name):
        return str(self.models["vision" if "VL" in name else "text"])

    def with_tiny_models(self, text):
        return HUB_MODEL.sub(lambda match: self.tiny(match[0]), text)

    def follow(self, page):
        """Runs all of a tutorial. Of a how-to, it runs the first example, and each later one that has its own files.

        A how-to's other commands are variations, of which only the arguments and the configs are checked.
        """
        of_the_page = sections(page)
        assert of_the_page, "the page has no example"
        for blocks in of_the_page:
            is_an_example = blocks is of_the_page[0] or any(block.file for block in blocks)
            for block in blocks:
                self._read(block, runs=is_an_example or page.parent.name != "how-to")

    def _read(self, block, runs):
        if block.file:
            self._save(block)
        elif block.language == "sh":
            self._printed = ""
            for line in block.text.replace("\\\n", "").splitlines():
                words = shlex.split(self.with_tiny_models(line), comments=True)
                words = [word for word in words if not re.fullmatch(r"GRPO_\w+=\d+", word)]
                if words and not (runs and self._has_run(words)):
                    self._check(words)
        elif block.title == "It prints":
            assert block.lines_missing_from(self._printed) == [], self._printed
        else:
            assert block.title, f"this block is no file, no command and no output:\n{block.text}"

    def _save(self, block):
        text = self.with_tiny_models(block.text)
        for old, new in self.edits.items():
            text = text.replace(old, new)
        (self.folder / block.file).write_text(text)
        if block.language == "python":
            compile(text, block.file, "exec")

    def _has_run(self, words):
        """Runs the command, unless it needs a cluster, a GPU, a download or a new environment."""
        match words:
            case ["grpo", *arguments] if "workers.ray=auto" in arguments or "--gpus" in arguments:
                return False  # other tests start a Ray cluster, and tests/plan/ makes the manual's plans
            case ["grpo", "dashboard", *arguments]:
                self.project.grpo("dashboard", *arguments)
                self.project.wait_for(lambda: "Ctrl-C ends it" in self.project.output)
                self.project.process.send_signal(signal.SIGINT)
                self.project.expect(130)
            case ["grpo", command, "--sample", "--config", config]:
                self._grpo(command, "--sample", "--config", config, *self.shortened(config, []))
            case ["grpo", command, "--config", config, *overrides]:
                self._grpo(command, "--config", config, *self.shortened(config, overrides))
            case ["grpo", *arguments]:
                self._grpo(*arguments)
            case ["python", script]:
                offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(self.folder)}
                self.project.process = Forked([script], self.folder, self.folder / "output", offline)
                self.project.expect(0, hard_exit=True)  # a fork does not run Python's exit handlers
            case _:
                return False
        self._printed += self.project.output
        return True

    def _grpo(self, *arguments):
        self.project.grpo(*arguments)
        self.project.expect(0)
        assert "Traceback" not in self.project.output

    def shortened(self, config, overrides):
        is_bundled = not config.endswith(".yaml")
        model = [f"model.name={self.tiny(grpo.load_config(config).model.name)}"] if is_bundled else []
        data = ["data.train=gsm8k", "data.eval.test.path=gsm8k"] if config == "gsm8k" else []
        return [*model, *data, *overrides, *self.overrides]

    def _check(self, words):
        """Checks a command that is not run. Where later commands need its result, this puts a stand-in in place."""
        match words:
            case ["grpo", *arguments]:
                _, options = main._parse(arguments)
                if "config" in options:
                    self._load(options.config, options.overrides)
            case ["python", "benchmarks/public_data.py", ".", "names"]:
                assert "names.jsonl" in public_data.FILES
                self._write_names()
            case ["launch/ray.sh", "head" | "join", address]:
                self._load("quickstart", [f"workers.ray={address}"])
            case ["ray", "get-auth-token", "--generate"]:
                assert " ".join(words) in (ROOT / "launch/ray.sh").read_text()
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
                self._check([word for word in rest if not re.fullmatch(of_slurm, word)])
            case [script, config, *overrides] if script.startswith("launch/"):
                assert (ROOT / script).is_file()
                self._load(config, overrides)
            case ["docker", "build", "-t", "grpo", "."]:
                assert (ROOT / "Dockerfile").is_file()
            case ["docker", "run", *rest]:
                _, options = main._parse(rest[rest.index("grpo") + 1 :])
                assert f"$PWD:/work/{Path(options.config).parent}:ro" in rest
            case _:
                raise AssertionError(f"nothing runs or checks {words}")

    def _load(self, config, overrides):
        load_settings(self.folder / config if config.endswith(".yaml") else config, overrides)

    def _write_names(self):
        names = [(given, surname) for given in ("Ada", "Kurt", "Emmy", "Alan") for surname in ("Rice", "Wu", "Bell")]
        rows = [
            {"name": f"{given} {surname}", "parts": {"GivenName": given, "Surname": surname}}
            for given, surname in names
        ]
        public_data.write(rows, self.folder / "names.jsonl")
