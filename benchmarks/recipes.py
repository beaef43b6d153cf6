"""What the bundled agent, the warm start, a teacher, the curriculum and images achieve, each over three seeds."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import grpo
from grpo.supervisor.process import keep_freed_memory
from tests.support import tiny
from tests.support.project import read_lines


def train(config, folder, *overrides):
    began = time.monotonic()
    result = grpo.train(config, [f"run.dir={folder}", "generator.backend=transformers", *overrides])
    return (
        read_lines(result.run_dir / "metrics.jsonl"),
        read_lines(result.run_dir / "eval.jsonl"),
        time.monotonic() - began,
    )


def agent(folder, seed):
    metrics, _, seconds = train("two_steps", folder / f"agent-{seed}", f"run.seed={seed}")
    rewards = [line["reward"] for line in metrics]
    return {"first 3 steps": fmean(rewards[:3]), "last 5": fmean(rewards[-5:]), "seconds": seconds}


def warm_start(folder, seed):
    _, (warmed, trained), seconds = train("calculator", folder / f"warm-{seed}", f"run.seed={seed}")
    return {"held out, warmed": warmed["reward"], "after GRPO": trained["reward"], "seconds": seconds}


def cold_start(folder, seed):
    metrics, scores, _ = train(
        "calculator", folder / f"cold-{seed}", f"run.seed={seed}", "warm_start=null", "learner.steps=3"
    )
    return {"held out": scores[-1]["reward"], "best step's reward": max(line["reward"] for line in metrics)}


def images(folder, seed):
    _, (before, after), seconds = train("dots", folder / f"dots-{seed}", f"run.seed={seed}")
    return {"held out, before": before["reward"], "after": after["reward"], "seconds": seconds}


def teacher(folder, seed):
    held_out = ["data.holdout=20", "eval.samples=4", "checkpoint.keep_best=false"]
    train("quickstart", folder / "teacher", *held_out, "learner.steps=20")  # for later seeds it has finished already
    student = [f"teacher.name={folder / 'teacher' / 'model'}", "rewards.last_number.weight=0", "learner.steps=15"]
    _, scores, seconds = train("quickstart", folder / f"student-{seed}", *held_out, *student, f"run.seed={seed}")
    before, after = (line["rewards"]["last_number"] for line in scores)
    its_own = read_lines(folder / "teacher" / "eval.jsonl")[-1]["reward"]
    return {"the teacher, held out": its_own, "the student before": before, "after": after, "seconds": seconds}


def curriculum(folder, seed):
    """A tiny random model, and 200 prompts, of which four fifths are always flat."""

    def reward(completion_ids, row):
        return [sum(ids) * (number % 5 == 0) for ids, number in zip(completion_ids, row, strict=True)]

    config = {"model": {"name": tiny.save(folder / "tiny")}, "rewards": [reward], "rollout": {"max_new_tokens": 8}}
    config |= {"data": {"train": [{"prompt": f"Say {row}.", "row": row} for row in range(200)]}}
    config |= {"learner": {"steps": 100, "groups_per_step": 4}, "run": {"seed": seed}}
    tokens = {}
    for setting in ("false", "true"):
        metrics, *_ = train(config, folder / f"curriculum-{seed}-{setting}", f"rollout.curriculum={setting}")
        groups = sum(line["tasks"]["train"]["groups"] for line in metrics)
        tokens[setting] = sum(line["sampled_tokens"] for line in metrics) / groups
    return {
        "tokens a trained group": tokens["false"],
        "with it": tokens["true"],
        "ratio": tokens["true"] / tokens["false"],
    }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (agent, cold_start, warm_start, teacher, curriculum, images)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=parts, help=f"of {', '.join(parts)}")
    keep_freed_memory()  # as the command does
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as scratch:
            results = [parts[name](Path(scratch), seed) for seed in range(3)]
        for key in results[0]:
            values = [result[key] for result in results]
            print(f"== {name}, {key}: {', '.join(f'{value:.2f}' for value in values)}; median {median(values):.2f}")
