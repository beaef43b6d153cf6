"""Gathers into .gpu-kit/ what `make gpu-check` needs on an offline node that has only torch and transformers."""

import argparse
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import huggingface_hub
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

KIT = Path(__file__).parents[1] / ".gpu-kit"
MOST_BYTES = 50e6
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDED = ["grpo", "hypothesis", "pytest", "pytest-asyncio", "pytest-timeout"]
ON_THE_NODE = ["torch", "transformers"]
# pyarrow alone would fill the kit, and only Parquet and large data files need it.
LEFT_OUT = {"pyarrow"}
# The node's own may be too old for pydantic.
BROUGHT_ANYWAY = {"typing-extensions"}


def needs(name, python, extra=""):
    """Returns what the installed release of a package requires on that Python."""
    markers = {"python_version": python, "python_full_version": f"{python}.0", "extra": extra}
    declared = map(Requirement, metadata.requires(name) or [])
    return [need for need in declared if not need.marker or need.marker.evaluate(markers)]


def missing_packages(python):
    """Of the node, it assumes only what torch and transformers need directly: the rest varies with their releases."""
    present = {canonicalize_name(need.name) for name in ON_THE_NODE for need in needs(name, python)} - BROUGHT_ANYWAY
    skipped, found, left = {*ON_THE_NODE, *present, *LEFT_OUT}, set(), [(name, "") for name in NEEDED]
    while left:
        name, extra = item = left.pop()
        if name not in skipped and item not in found:
            found.add(item)
            for need in needs(name, python, extra):
                left += [(canonicalize_name(need.name), its_extra) for its_extra in ("", *need.extras)]
    return sorted({name for name, _ in found} - {"grpo"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the node's version of Python (3.12)")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints on the node (x86_64)")
    options = parser.parse_args()
    shutil.rmtree(KIT, ignore_errors=True)
    # pip takes a platform's tag literally, so each glibc up to Ubuntu 22.04's is named.
    platforms = [
        f"--platform=manylinux{tag}_{options.machine}" for tag in (*(f"_2_{n}" for n in range(35, 4, -1)), 2014)
    ]
    wheels = [f"{name}=={metadata.version(name)}" for name in missing_packages(options.python)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    pip += [f"--python-version={options.python}", *platforms, f"--dest={KIT / 'wheels'}", *wheels]
    if subprocess.run(pip, timeout=900).returncode:
        sys.exit("pip could not download the wheels; see above.")
    (KIT / "tokenizer").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(huggingface_hub.hf_hub_download(TOKENIZER, name), KIT / "tokenizer" / name)

    size = sum(file.stat().st_size for file in KIT.rglob("*") if file.is_file())
    if size > MOST_BYTES:
        sys.exit(f"{KIT} has {size / 1e6:.0f} MB, over the limit of {MOST_BYTES / 1e6:.0f} MB. Add to LEFT_OUT.")
    (KIT / "target").write_text(f"Python {options.python} on {options.machine}")  # last: it marks a whole kit
    print(f"{KIT} has {len(wheels)} wheels and a tokenizer, in {size / 1e6:.0f} MB.")
    print("Copy the checkout with it to the node, and run `make gpu-check` there.")


if __name__ == "__main__":
    main()
