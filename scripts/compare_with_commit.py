"""Checks that the working tree computes what another commit does: the same episodes, and weights up to rounding.

Rounding differs between machines, so both sides run here. Usage: python -m scripts.compare_with_commit COMMIT
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load, load_file

from tests.support import tiny
from tests.support.project import ROOT, Project

SEEDED = {"rollout.max_staleness": 0, "learner.steps": 15, "run.save_tokens": True, "run.seed": 3}
# All in float32: in bfloat16 a change of rounding soon samples other tokens.
VARIANTS = {
    "plain": {},
    "GSPO with a KL term": {"learner.loss": "gspo", "learner.kl_coef": 0.1, "learner.micro_batch_tokens": 40},
    "truncated importance sampling": {"learner.importance_cap": 2},
    "LoRA with checkpointing": {"model.lora": {}, "learner.activation_checkpointing": True},
}


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def outcome(code, folder, model, settings):
    """Returns the final weights and every episode of a run with the package that is in the folder `code`."""
    folder.mkdir()
    project = Project(folder, model)
    command = [sys.executable, "-m", "grpo.main", "--config", project.configure(SEEDED | settings)]
    project.launch(command, {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"})
    project.expect(0)
    return flat(load(project.weights())), project.episodes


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
            keys = old_episodes[0].keys() - {"logprobs"}  # a record may gain keys
            equal = all(new[key] == old[key] for new, old in zip(episodes, old_episodes, strict=True) for key in keys)
            error = (weights - old_weights).norm() / (old_weights - flat(load_file(model / "model.safetensors"))).norm()
            print(f"{variant}: episodes {'equal' if equal else 'DIFFER'}, weights within {error:.1e} of their change")
            same &= bool(equal and error < 1e-3)
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
