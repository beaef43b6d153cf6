"""The Dockerfile's install step runs here on a made-up base, with empty wheels and no index."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.project import ROOT

NEEDS = {"grpo": ["torch", "peft"], "peft": ["torch", "sympy"], "torch": ["nccl==1", "setuptools>=77", "sympy"]}
INDEX = ["grpo-1", "peft-1", "torch-1", "torch-2", "nccl-1", "nccl-2", "setuptools-77", "sympy-1", "sympy-2"]
VLLM_BASE = ["torch-1+cuda", "nccl-2", "setuptools-77", "sympy-1"]


def write_wheel(folder, package, needs):
    name, version = package.split("-")
    requires = "".join(f"Requires-Dist: {need}\n" for need in needs.get(name, []))
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{package}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{package}.dist-info/{file}", text)
    return path


def make_base(prefix, packages):
    """Gives the bin folder of a Python that has the standard library and only these packages."""
    library = Path(sysconfig.get_path("stdlib"))
    (own_library := prefix / sys.platlibdir / library.name).mkdir(parents=True)
    for entry in library.iterdir():
        if not entry.name.endswith("-packages"):
            (own_library / entry.name).symlink_to(entry)
    for entry in library.parent.glob("libpython*"):
        (own_library.parent / entry.name).symlink_to(entry)
    (prefix / "bin").mkdir()
    python = shutil.copy(sys.executable, prefix / "bin" / "python3")  # a link would lead it to the real prefix
    ask = [python, "-c", "import site; print(site.getsitepackages()[0])"]
    site = subprocess.check_output(ask, text=True, timeout=30).strip()
    for package in packages:
        with zipfile.ZipFile(write_wheel(prefix, package, NEEDS)) as wheel:
            wheel.extractall(site)
    return prefix / "bin"


def install(folder, base, needs=NEEDS):
    """Gives the ended process, and the packages other than pip that it put in the environment."""
    (index := folder / "index").mkdir()
    for package in INDEX:
        write_wheel(index, package, needs)
    shutil.copytree(ROOT / "launch", folder / "launch")
    (folder / "constraints.txt").write_text("# Tested together.\ntorch==1\n")
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (folder / "backend.py").write_text(
        "import os, shutil\n"
        "def build_wheel(folder, *_, **__):\n"
        "    return os.path.basename(shutil.copy('index/grpo-1-py3-none-any.whl', folder))\n"
    )
    steps = re.findall(r"&& (.*\.venv.*) \\", (ROOT / "Dockerfile").read_text())
    env = {"PATH": f"{make_base(folder / 'base', base)}:{os.defpath}", "HOME": str(folder)}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    done = subprocess.run(
        " && ".join(steps), shell=True, cwd=folder, env=env, capture_output=True, text=True, timeout=120, check=False
    )
    added = {path.stem for path in folder.glob(".venv/lib/*/site-packages/*.dist-info")}
    return done, {package for package in added if not package.startswith("pip-")}


@pytest.mark.parametrize(
    ("base", "lacking"),
    [
        pytest.param(VLLM_BASE, [], id="another NCCL"),
        pytest.param(["torch-2", *VLLM_BASE[1:]], [], id="another torch"),
        pytest.param([], ["torch-1", "nccl-1", "setuptools-77", "sympy-2"], id="bare"),
    ],
)
def test_the_image_installs_only_what_its_base_lacks(tmp_path, base, lacking):
    done, added = install(tmp_path, base)
    assert done.returncode == 0, done.stdout + done.stderr
    assert added == {"grpo-1", "peft-1", *lacking}


def test_the_build_fails_rather_than_hide_a_dependency_of_torch(tmp_path):
    done, added = install(tmp_path, VLLM_BASE, NEEDS | {"peft": ["sympy>=2"]})
    assert (done.returncode, added) == (1, set())
    assert "sympy==1" in done.stdout
