"""Whether a tiny random model learns to avoid the half of its answers on which its agent raises."""

import tempfile
from pathlib import Path

from tests.support import tiny
from tests.support.project import Project

AGENT = f"{Path(__file__).with_name('agent_programs.py')}:fussy"
STEPS = 12


def learn(folder, seed):
    project = Project(folder, tiny.save(folder / "model", seed=seed), rows=64)
    settings = {"agent.use": AGENT, "rewards": [], "data.holdout": 32, "eval.samples": 4, "run.seed": seed}
    settings |= {"rollout.group_size": 8, "rollout.max_new_tokens": 2, "rollout.max_staleness": 0}
    settings |= {"rollout.drop_flat_groups": False, "learner.steps": STEPS, "learner.groups_per_step": 4}
    project.train(settings | {"learner.lr": 3e-3})
    before, after = (line["reward"] for line in project.evaluations)
    rewards = " ".join(f"{line['reward']:.2f}" for line in project.metrics)
    failed = sum(line["fates"]["failed"] for line in project.metrics)
    return f"seed {seed}: held-out reward {before:.2f} -> {after:.2f}; {failed} episodes failed; by step: {rewards}"


if __name__ == "__main__":
    results = []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as name:
            results.append(learn(Path(name), seed))
    print(*results, sep="\n")
