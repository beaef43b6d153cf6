"""Environments for OpenEnv and `verifiers`. They run in the Pythons that scripts/install-test-libraries makes."""

from pathlib import Path

from tests.support.project import ROOT, leave_out

FOLDER = Path(__file__).parent


def python_of(library):
    venv = ROOT / f".venv-{library}"
    if not (venv / "installed").exists():
        leave_out(f"no {venv.name}: run scripts/install-test-libraries")
    return venv.resolve() / "bin" / "python"
