"""Trains a tiny random model of each family with each generator, and writes the table in docs/reference/models.md.

With names, it runs only those families, and keeps the other rows.
"""

import argparse
import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

from tests.support import families, real_vllm
from tests.support.project import ROOT, Project
from tests.system.test_families import SHORT, assert_whole_and_trained

PAGE = ROOT / "docs" / "reference" / "models.md"
HEAD = """\
| `model_type` | kind | packed | transformers, float32 | transformers, bfloat16 | vLLM, bfloat16 |
|---|---|---|---|---|---|
"""
# So high a rate that weights which did not arrive would show in the gap.
SETTINGS = SHORT | {"learner.steps": 3, "learner.lr": 0.02}
VARIANTS = [
    {"model.dtype": "float32"},
    {"model.dtype": "bfloat16"},
    {"model.dtype": "bfloat16", "generator.command": [real_vllm.PROGRAM, "serve"]},
]
# vLLM takes only chunks that are whole blocks of its KV cache. The completions must still outgrow them.
CHUNK = 128
ONE_LOAD_AT_A_TIME = threading.Lock()  # transformers patches its classes while it loads
FAILURES = {
    "got no new value": "refused: a load leaves weights out",
    "stored other values": "refused: a load changes the layout",
    "while starting": "vLLM's CPU build does not start it",
}


def train(folder, start, settings):
    """Returns the run's largest log-probability gap or why it failed, and whether the learner packed its episodes."""
    folder.mkdir()
    project = Project(folder, start)
    project.start(SETTINGS | settings, env=real_vllm.ENVIRONMENT if "generator.command" in settings else None)
    if project.process.wait(900):
        print(project.output[-3000:], flush=True)
        return next((cell for words, cell in FAILURES.items() if words in project.output), "failed"), None
    with ONE_LOAD_AT_A_TIME:
        assert_whole_and_trained(project.run_dir / "model", start)
    gap = max(line["logprob_gap"] for line in project.metrics)
    return "< 0.001" if gap < 1e-3 else f"{gap:.3f}", "The learner computes" not in project.output


def save(folder, name):
    is_chunked = "chunked" in families.FAMILIES[name].kind
    return families.save(folder, name, **{"attention_chunk_size": CHUNK} if is_chunked else {})


def row(name, start):
    longer = {"rollout.max_new_tokens": CHUNK + 20} if "chunked" in families.FAMILIES[name].kind else {}
    runs = (train(start.parent / f"{name}-{n}", start, variant | longer) for n, variant in enumerate(VARIANTS))
    cells, packed = zip(*runs, strict=True)
    print(
        line := f"| `{name}` | {families.FAMILIES[name].kind} | {'yes' if packed[0] else 'no'} | {' | '.join(cells)} |"
    )
    return line


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(families.FAMILIES))
    names = parser.parse_args().names
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        starts = [save(Path(scratch, name), name) for name in names]
        new = dict(zip(names, pool.map(row, names, starts), strict=True))
    before, table, after = re.split(rf"(?<={re.escape(HEAD)})((?:\|.*\n)*)", PAGE.read_text())
    rows = {line.split("`")[1]: line for line in table.splitlines()} | new
    PAGE.write_text(before + "".join(f"{rows[name]}\n" for name in families.FAMILIES if name in rows) + after)
