"""Trains tiny models that have experts or a vision tower through real vLLM, which gets their weights by broadcast.

It prints each run's largest log-probability gap, and fails if one shows that some weights did not arrive.
"""

import argparse
import json
import tempfile
from pathlib import Path

import transformers

from tests.support import families, real_vllm, vision
from tests.support.project import Project

# So high a rate that weights which did not arrive would show in the gap.
SETTINGS = {
    "generator.command": [real_vllm.PROGRAM, "serve"],
    "generator.weight_sync": "broadcast",
    "rollout.max_staleness": 0,
    "learner.steps": 3,
    "learner.lr": 0.02,
}
WITH_EXPERTS = ["qwen3_moe"]
WITH_A_TOWER = ["idefics3", "qwen2_5_vl", "qwen3_vl"]
MOST_GAP = {"bfloat16": 0.06, "float32": 0.01}  # what rounding explains


def with_experts(folder, name):
    project = Project(folder, families.save(folder / "start", name))
    project.settings |= {"model.dtype": "bfloat16", "rollout.max_new_tokens": 12, "rollout.stop": ["abc"]}
    return project


def with_a_tower(folder, name):
    project = Project(folder, vision.save(folder / "start", name))
    project.settings["model.vision"] = {"train": True}
    with (folder / "train.jsonl").open("w") as rows:
        for number in range(6):
            vision.picture(number).save(folder / f"{number}.png")
            print(json.dumps({"prompt": f"Say {number}.", "image": f"{number}.png"}), file=rows)
    return project


def largest_gap(project):
    project.start(SETTINGS, env=real_vllm.ENVIRONMENT)
    project.expect(0, "by broadcast", seconds=900)
    return max(line["logprob_gap"] for line in project.metrics)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=WITH_EXPERTS + WITH_A_TOWER)
    transformers.logging.disable_progress_bar()
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as folder:
            make_project = with_a_tower if name in WITH_A_TOWER else with_experts
            project = make_project(Path(folder), name)
            gap = largest_gap(project)
        dtype = project.settings["model.dtype"]
        print(f"{name}, in {dtype}: a gap of up to {gap:.4f}")
        if gap > MOST_GAP[dtype]:
            raise SystemExit(f"That is over {MOST_GAP[dtype]}: the server does not have the learner's weights.")


if __name__ == "__main__":
    main()
