"""Data that is too large for memory, whatever its row groups. These tests count bytes."""

import asyncio
import random
import resource
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo.config.files import config_from
from grpo.errors import RunError
from grpo.orchestrator.inputs import make_quick_to_read, read_inputs
from grpo.supervisor import Thread
from tests.support import vision

ROWS = 300
PNG = vision.as_bytes(vision.picture(0))


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr("grpo.data.parquet_files._HELD_BYTES", 0)
    monkeypatch.setattr("grpo.data.spill._HELD_BYTES", 0)
    monkeypatch.setattr("grpo.data.stored_cells._SMALL_GROUP_BYTES", 0)
    monkeypatch.setattr("grpo.orchestrator.inputs.can_see", lambda _: True)


def image_of(row):
    return PNG + random.Random(row).randbytes(20_000)


def write_images(path, rows_in_a_group=None):
    rows = [
        {"prompt": f"Q{row}", "completion": "A", "image": {"bytes": image_of(row), "path": ""}} for row in range(ROWS)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=rows_in_a_group)
    return str(path)


def inputs_of(folder, for_training=True, **settings):
    """The run's rows, as its start leaves them."""
    config = config_from(
        {"model": {"name": "any/model"}, "rewards": ["exact_match"], "run": {"dir": str(folder / "run")}} | settings,
        [],
        lambda run_dir: run_dir,
    )
    inputs = read_inputs(config, for_training)

    async def copy():
        async with Thread("data") as thread:
            await make_quick_to_read(inputs.stored_cells(), inputs.store, thread)

    asyncio.run(copy())
    return inputs


def bytes_read():
    return psutil.Process().io_counters().read_chars


def unnamed_bytes(folder):
    """The size of the files in the folder that this process has open, and that have no name."""
    own = [link.stat() for link in Path("/proc/self/fd").iterdir() if link.resolve().is_relative_to(folder)]
    return sum(file.st_size for file in own if not file.st_nlink)


def cost_of_shuffled_rows(rows):
    ids = random.Random(0).sample(rows.ids.tolist(), 20)
    assert rows[ids[0]].columns["image"]  # which imports what it needs
    before = bytes_read()
    for row in ids:
        assert rows[row].columns["image"].data == image_of(row)
    return (bytes_read() - before) / len(ids)


@pytest.mark.parametrize("rows_in_a_group", [None, 50])
def test_a_row_costs_a_small_read_whatever_its_row_group(tmp_path, rows_in_a_group):
    inputs = inputs_of(tmp_path, data={"train": write_images(tmp_path / "a.parquet", rows_in_a_group), "holdout": 30})
    assert cost_of_shuffled_rows(inputs.by_task["train"].train) < 300_000  # a group of 50 has 1 MB
    assert cost_of_shuffled_rows(inputs.evals["holdout"]) < 300_000
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]  # so a kill leaves nothing


def test_tasks_and_demonstrations_share_one_copy_of_a_file(tmp_path):
    file = write_images(tmp_path / "a.parquet")
    tasks = {name: {"data": {"train": file}} for name in "abc"}
    inputs = inputs_of(tmp_path, tasks=tasks, warm_start={"data": file})
    assert 1 < unnamed_bytes(tmp_path) / (ROWS * len(image_of(0))) < 1.2
    before = bytes_read()
    last = list(inputs.demonstrations.stored_cells())[-1]
    assert inputs.store.cells.read(last)["bytes"] == image_of(ROWS - 1)
    assert bytes_read() - before < 300_000


def test_an_evaluation_copies_few_of_the_training_rows(tmp_path):
    inputs = inputs_of(tmp_path, False, data={"train": write_images(tmp_path / "a.parquet"), "holdout": 20})
    assert cost_of_shuffled_rows(inputs.evals["holdout"]) < 300_000
    assert unnamed_bytes(tmp_path) < 60 * len(image_of(0))


@pytest.mark.parametrize(("rows_in_a_group", "is_copied"), [(None, True), (100, False)])
def test_of_a_huge_set_only_large_row_groups_are_copied(tmp_path, monkeypatch, rows_in_a_group, is_copied):
    monkeypatch.setattr("grpo.data.stored_cells._ALWAYS_COPIED_BYTES", 0)
    rows = inputs_of(tmp_path, data={"train": write_images(tmp_path / "a.parquet", rows_in_a_group)}).by_task["train"]
    assert (unnamed_bytes(tmp_path) > 1_000_000) == is_copied
    assert [rows.train[row].columns["image"].data for row in (250, 99, 100, 3)] == [*map(image_of, (250, 99, 100, 3))]


def test_without_room_for_a_copy_the_file_is_read_in_place(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    rows = inputs_of(tmp_path, data={"train": write_images(tmp_path / "a.parquet")}).by_task["train"].train
    assert "row_group_size=100" in caplog.text
    assert unnamed_bytes(tmp_path) < 1_000_000
    before = bytes_read()
    for row in range(0, ROWS, 120):
        assert rows[row].columns["image"].data == image_of(row)
    assert bytes_read() - before < 1.5 * (tmp_path / "a.parquet").stat().st_size  # in order, so it is read once


def test_a_disk_that_takes_no_more_is_named_and_gets_its_room_back(tmp_path):
    file = write_images(tmp_path / "a.parquet")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, limits[1]))
    try:
        with pytest.raises(RunError, match=f"{tmp_path}: File too large.*run.dir"):
            inputs_of(tmp_path, data={"train": file})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert unnamed_bytes(tmp_path) == 0


def test_long_texts_are_not_held_in_memory(tmp_path):
    texts = [random.Random(row).randbytes(20_000).hex() for row in range(ROWS)]
    pq.write_table(pa.table({"prompt": texts}), tmp_path / "a.parquet")
    tracemalloc.start()
    try:
        rows = inputs_of(tmp_path, data={"train": str(tmp_path / "a.parquet")}).by_task["train"].train
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 0.25 * sum(map(len, texts))  # both of their compressed copies would be as large as they are
    assert [rows[row].content for row in (200, 0, ROWS - 1)] == [texts[200], texts[0], texts[-1]]
