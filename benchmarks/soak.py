"""5,000 steps of a tiny model, with drops and checkpoints: what grows after the first 1,000?"""

import asyncio
import contextlib
import io
import json
import tempfile
from pathlib import Path
from statistics import median

import psutil

import grpo
from grpo.supervisor.process import keep_freed_memory
from tests.support import tiny
from tests.support.project import Project, reward

STEPS, WARM_UP, WINDOW = 5000, 1000, 500


async def soak(project):
    settings = {"learner.steps": STEPS, "learner.lr": 1e-6, "rewards": [reward("flat_for_some")]}
    run, me, samples = asyncio.ensure_future(grpo.train_async(project.config(settings))), psutil.Process(), []
    while not (await asyncio.wait([run], timeout=0.05))[0]:
        if (status := project.run_dir / "status.json").exists():
            family = [me, *me.children(recursive=True)]
            with contextlib.suppress(psutil.NoSuchProcess):  # the run is closing
                memory = sum(process.memory_info().rss for process in family) / 1e6
                figures = memory, me.num_threads(), len(asyncio.all_tasks()), me.num_fds()
                samples.append((json.loads(status.read_text())["step"], *figures))
    await run
    return samples


if __name__ == "__main__":
    keep_freed_memory()  # as the command does
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        samples = asyncio.run(soak(Project(Path(folder), tiny.save(Path(folder, "model")))))
    early = [sample for sample in samples if WARM_UP <= sample[0] < WARM_UP + WINDOW]
    late = [sample for sample in samples if STEPS - WINDOW <= sample[0] < STEPS]
    for column, name in enumerate(["memory (MB)", "threads", "tasks", "file descriptors"], start=1):
        (low, before), (high, after) = ((min(v := [s[column] for s in part]), median(v)) for part in (early, late))
        print(f"{name}: median {before:g} to {after:g} ({after / before - 1:+.2%}), least {low:g} to {high:g}")
