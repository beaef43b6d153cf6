"""Checks that the working tree computes what another commit does: the same episodes, and weights up to rounding.

The working tree takes each run whole, and also resumes it from the other commit's checkpoint half way. Rounding differs
between machines, so both sides run here. Usage: python -m scripts.compare_with_commit COMMIT [VARIANT ...]
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load, load_file
from transformers import GenerationConfig

from tests.support import tiny, vision
from tests.support.project import PRIVATE_NETWORK, ROOT, SUPPORT, Project, reward

STEPS, HALF_WAY = 8, 4
# All in float32: in bfloat16 a change of rounding soon samples other tokens.
SEEDED = {"rollout.max_staleness": 0, "learner.steps": STEPS, "run.save_tokens": True, "run.seed": 3}
SEEDED |= {"checkpoint.every": HALF_WAY, "checkpoint.keep": 3}


def write_rows(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return str(file)


def mix(_):
    tasks = {name: {"data": {"train": "train.jsonl"}} for name in ("train", "other")}
    tasks["other"] |= {"weight": 2, "rewards": [reward("flat_for_some")], "rollout": {"temperature": 0.7}}
    return {"data.train": None, "tasks": tasks}


def agent(folder):
    model = tiny.save(folder / "terse")
    GenerationConfig(eos_token_id=[tiny.END_OF_TURN, *range(132, 260)]).save_pretrained(model)  # so that turns end
    return {"model.name": str(model), "agent": {"use": f"{SUPPORT / 'agents' / 'histories.py'}:run"}}


def images(folder):
    for number in range(3):
        vision.picture(number).save(folder / f"{number}.png")
    rows = [{"prompt": f"Say {row}.", "image": f"{row % 3}.png", "answer": row} for row in range(12)]
    model = vision.save(folder / "seeing", "qwen3_vl")
    return {"model.name": str(model), "data.train": write_rows(folder / "seen.jsonl", rows)}


def warm_start_and_teacher(folder):
    rows = [{"prompt": f"Say {row}.", "completion": "ok"} for row in range(10)]
    warm_start = {"data": write_rows(folder / "demos.jsonl", rows), "steps": 4, "batch_size": 4}
    return {
        "warm_start": warm_start,
        "teacher.name": str(tiny.save(folder / "teacher", seed=1)),
        "learner.kl_coef": 0.1,
    }


# Each gets a folder for its files, and returns its settings.
VARIANTS = {
    "plain": lambda _: {},
    "gspo": lambda _: {"learner.loss": "gspo", "learner.kl_coef": 0.1, "learner.micro_batch_tokens": 40},
    "importance": lambda _: {"learner.importance_cap": 2, "learner.updates_per_step": 2},
    "lora": lambda _: {"model.lora": {}, "learner.activation_checkpointing": True},
    "mix": mix,
    "agent": agent,
    "images": images,
    "teacher": warm_start_and_teacher,
    "two_ranks": lambda _: {},
}


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def outcome(project, code, ranks):
    """Trains with the package that is in the folder `code`. Returns the final weights and every episode."""
    config = project.configure({})
    command = [sys.executable, "-m", "grpo.main", "--config", config]
    if ranks > 1:
        command = [*PRIVATE_NETWORK, ROOT / "launch" / "torchrun.sh", config]
    environment = {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
    project.launch(command, environment | {"GRPO_RANKS": str(ranks), "GRPO_PYTHON": sys.executable})
    project.expect(0, seconds=300)
    return flat(load(project.weights())), project.episodes


def without_logprobs(episode):
    samples = [(sample["token_ids"], sample["loss_mask"]) for sample in episode["samples"]]
    return episode | {"logprobs": None, "samples": samples}


def agrees(title, new, old, start):
    """Prints how two outcomes compare. A record may gain keys."""
    (weights, episodes), (old_weights, old_episodes) = new, old
    pairs = zip(map(without_logprobs, episodes), map(without_logprobs, old_episodes), strict=True)
    are_equal = len(episodes) == len(old_episodes) and all(now.items() >= then.items() for now, then in pairs)
    error = (weights - old_weights).norm() / (old_weights - start).norm()
    print(f"{title}: episodes {'equal' if are_equal else 'DIFFER'}, weights within {error:.1e} of their change")
    return bool(are_equal and error < 1e-3)


def compare(variant, other_code, folder):
    project = Project(folder, tiny.save(folder / "model"))
    project.configure(SEEDED | VARIANTS[variant](folder))
    start = flat(load_file(Path(project.settings["model.name"]) / "model.safetensors"))
    ranks = 2 if variant == "two_ranks" else 1
    old = outcome(project, other_code, ranks)
    for later in ("model", f"checkpoints/step-{STEPS:06d}"):
        shutil.rmtree(project.run_dir / later)
    resumed = agrees(f"{variant}, resumed", outcome(project, ROOT, ranks), old, start)
    assert f"step-{HALF_WAY:06d}." in project.output, "it did not resume"
    shutil.rmtree(project.run_dir)
    return agrees(variant, outcome(project, ROOT, ranks), old, start) and resumed


def unpack_package(commit, folder):
    """Puts that commit's `grpo` package into the folder."""
    archive = subprocess.run(["git", "archive", commit, "grpo"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def main(commit, *variants):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        unpack_package(commit, scratch)
        results = []
        for variant in variants or VARIANTS:
            (scratch / variant).mkdir()
            results.append(compare(variant, scratch, scratch / variant))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
