"""A run's time and memory, through the real command, as its Parquet file's row groups and size change.

The model is tiny and random, so that the data is as much of the cost as it can be. Each figure is the median of three
rounds, of which the second and the third resume the run.
"""

import argparse
import random
import re
import tempfile
import time
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq
import transformers

from benchmarks.image_rows import noise
from tests.support import tiny, vision
from tests.support.project import ENDLESS, Project

ROUNDS = 3
STEPS = 20  # in a round
FIGURES = {"start-up": "{:.1f} s", "step": "{:.3f} s", "memory": "{:,.0f} MB", "peak": "{:,.0f} MB"}


def images(rows, side):
    return {"image": [{"bytes": noise(side, row), "path": ""} for row in range(rows)]}


def texts(rows, side):
    """As large as the images. They are for the rewards, as a problem's tests are."""
    return {"reference": [random.Random(row).randbytes(3 * side * side // 2).hex() for row in range(rows)]}


def write(folder, make, rows, side):
    """Returns the files by title. The first is the one that the others are compared with."""
    table = pa.table({"prompt": [f"Question {row}?" for row in range(4 * rows)]} | make(4 * rows, side))
    layouts = {"groups of 100": (rows, 100), "one group": (rows, None), "one group, 4 times the rows": (4 * rows, None)}
    files = {}
    for number, (title, (count, in_a_group)) in enumerate(layouts.items()):
        files[title] = folder / f"{make.__name__}-{number}" / "rows.parquet"
        files[title].parent.mkdir()
        pq.write_table(table[:count], files[title], row_group_size=in_a_group)
    return files


def megabytes(process, key):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{key}:\s*(\d+)", status)[1]) * 1024 / 1e6


def one_round(file, model):
    project = Project(file.parent, model)
    done = len(project.metrics)
    began = time.monotonic()
    process = project.start(ENDLESS | {"data.train": str(file), "learner.groups_per_step": 4})
    try:
        project.wait_for_step(done + 1)
        start_up = time.monotonic() - began
        project.wait_for_step(done + STEPS)
        memory = megabytes(process, "VmRSS")
        peak = megabytes(process, "VmHWM")
    finally:
        process.terminate()
        process.wait(60)
    step = median(line["step_seconds"] for line in project.metrics[done + 1 :])
    return {"start-up": start_up, "step": step, "memory": memory, "peak": peak}


def compare(kind, files, model, rounds):
    measured = [{title: one_round(file, model) for title, file in files.items()} for _ in range(rounds)]
    first = next(iter(files))
    for title, file in files.items():
        parts = []
        for figure, form in FIGURES.items():
            value = median(one[title][figure] for one in measured)
            ratio = median(one[title][figure] / one[first][figure] for one in measured)
            parts.append(f"{figure} {form.format(value)} ({ratio:.2f})")
        print(f"{kind}, {title}, {file.stat().st_size / 1e6:,.0f} MB: {', '.join(parts)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1500)
    parser.add_argument("--side", type=int, default=128, help="of an image, in pixels")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = {images: vision.save(folder / "seeing", "idefics3"), texts: tiny.save(folder / "blind")}
        for make, model in models.items():
            compare(make.__name__, write(folder, make, arguments.rows, arguments.side), model, arguments.rounds)
