"""Installs the project in this folder into the image's environment, with only the packages that the base lacks.

vLLM's image has a newer NCCL than its torch asks for. Left to itself, pip would add the older one, so it is shown a
torch that asks for nothing.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

PIP = [sys.executable, "-m", "pip"]


def pin(requirement):
    """Gives NAME==VERSION of the base's copy, or None if it has none."""
    name = re.match(r"[\w.-]+", requirement)
    try:
        return name and f"{name[0]}=={metadata.version(name[0])}"
    except metadata.PackageNotFoundError:
        return None


def main(scratch):
    # Python 3.11 seeds an environment with an old setuptools, which would hide the base's.
    subprocess.run([*PIP, "uninstall", "--quiet", "--yes", "setuptools"], check=True)
    constraints = [line for line in Path("constraints.txt").read_text().splitlines() if not pin(line)]
    if pin("torch"):
        torch = metadata.distribution("torch")
        needs = [need for need in torch.requires or [] if "extra ==" not in need]
        constraints += filter(None, map(pin, ["torch", *needs]))  # a conflict fails the build, and adds no copy
        (stand_in := scratch / f"torch-{torch.version}.dist-info").mkdir()
        (stand_in / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {torch.version}\n")
    (scratch / "constraints.txt").write_text("\n".join(constraints))
    path = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    command = [*PIP, "install", "--no-cache-dir", "--constraint", scratch / "constraints.txt", "."]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=False).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
