"""Checks that the working tree computes what another commit does, bit for bit: weights, episodes and data order.

Rounding differs between machines, so both sides run here. Usage: python -m scripts.compare_with_commit COMMIT
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import tiny
from tests.support.project import ROOT, Project

SEEDED = {"rollout.max_staleness": 0, "learner.steps": 15, "run.save_tokens": True, "run.seed": 3}
VARIANTS = {
    "float32": {},
    "bfloat16 with a KL term": {"model.dtype": "bfloat16", "learner.kl_coef": 0.1, "learner.micro_batch_tokens": 40},
    "LoRA with checkpointing": {"model.lora": {}, "learner.activation_checkpointing": True},
}


def outcome(code, folder, model, settings):
    """Returns the final weights and every episode of a run with the package that is in the folder `code`."""
    folder.mkdir()
    project = Project(folder, model)
    command = [sys.executable, "-m", "grpo.main", "--config", project.configure(SEEDED | settings)]
    project.launch(command, {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"})
    project.expect(0)
    return project.weights(), project.episodes


def main(commit):
    same = True
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        archive = subprocess.run(["git", "archive", commit, "grpo"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        model = tiny.save(scratch / "model")
        for number, (variant, settings) in enumerate(VARIANTS.items()):
            old_weights, old_episodes = outcome(scratch, scratch / f"old-{number}", model, settings)
            weights, episodes = outcome(ROOT, scratch / f"new-{number}", model, settings)
            kept = [{key: line.get(key) for key in old_episodes[0]} for line in episodes]  # a record may gain keys
            results = {"weights": weights == old_weights, "episodes": kept == old_episodes}
            print(
                f"{variant}:", ", ".join(f"{what} {'equal' if equal else 'DIFFER'}" for what, equal in results.items())
            )
            same &= all(results.values())
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
