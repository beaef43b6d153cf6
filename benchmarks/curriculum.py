"""Counts the tokens that are sampled for each trained group, with and without the curriculum, over three seeds.

The model is a tiny random one, and four fifths of the 200 prompts are always flat.
"""

import tempfile
from pathlib import Path
from statistics import median

import grpo
from tests.support import tiny


def reward(completion_ids, row):
    return [sum(ids) * (number % 5 == 0) for ids, number in zip(completion_ids, row, strict=True)]


def tokens_a_group(folder, seed, curriculum):
    config = {
        "model": {"name": str(tiny.save(folder / "tiny"))},
        "data": {"train": [{"prompt": f"Say {row}.", "row": row} for row in range(200)]},
        "rewards": [reward],
        "rollout": {"max_new_tokens": 8, "curriculum": curriculum},
        "generator": {"backend": "transformers"},
        "learner": {"steps": 100, "groups_per_step": 4},
        "run": {"seed": seed, "dir": str(folder / f"{seed}-{curriculum}")},
    }
    grpo.train(config, on_step=(metrics := []).append)
    return sum(line["sampled_tokens"] for line in metrics) / sum(line["tasks"]["train"]["groups"] for line in metrics)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for curriculum in (False, True):
            values = [tokens_a_group(Path(scratch), seed, curriculum) for seed in range(3)]
            print(f"== curriculum={curriculum}: {[round(value) for value in values]}; median {median(values):.0f}")
