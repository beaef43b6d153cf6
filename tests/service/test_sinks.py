import asyncio
import sys

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo import InputError
from grpo.service import sinks
from tests.service.staged import Staged, until

KEY = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


def wandb_records(path):
    """The file is a LevelDB log of protocol buffers: a header, then blocks of 32 KiB that hold pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    header_bytes = 7  # of the file, and of each piece
    offset = header_bytes
    record = b""
    while offset + header_bytes <= len(data):
        left_in_block = -offset % 32768
        if left_in_block < header_bytes:
            offset += left_in_block
        length = int.from_bytes(data[offset + 4 : offset + 6], "little")
        kind = data[offset + 6]
        offset += header_bytes
        record += data[offset : offset + length]
        offset += length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""


async def test_both_sinks_continue_the_same_run_after_a_resume(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sinks, "_FLUSH_SECONDS", 90)  # on a busy machine their imports outlast these short runs
    rewards = [{"use": "judge", "args": {"password": KEY}}]
    run = Staged(tmp_path / "run", service={"tensorboard": True, "wandb": "trial"}, rewards=rewards)
    async with run.served():
        run.evaluate(0.25)
        run.add_steps(5, reward=1.0)
    async with run.served(step=3):
        run.add_steps(3, reward=2.0)
        run.evaluate(0.5)
    assert caplog.text == ""

    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    scalars = {tag: [(event.step, event.value) for event in board.Scalars(tag)] for tag in board.Tags()["scalars"]}
    assert scalars["reward"] == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    assert scalars["eval/test/reward"] == [(0, 0.25), (6, 0.5)]
    assert len(scalars["rewards/right"]) == 6

    starts = [list(wandb_records(path)) for path in sorted((run.path / "wandb").glob("offline-run-*/*.wandb"))]
    assert len({(r.run.run_id, r.run.project) for records in starts for r in records if r.run.run_id}) == 1
    rows = [
        [{item.key or item.nested_key[0]: float(item.value_json) for item in r.history.item} for r in records]
        for records in starts
    ]
    assert [[(row["step"], row["reward"]) for row in start if "reward" in row] for start in rows] == [
        [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1)],
        [(6, 2)],
    ]
    assert [row["step"] for start in rows for row in start if "eval/test/reward" in row] == [0, 6]
    files = [path for path in run.path.rglob("*") if path.is_file() and path.name not in ("config.yaml", "token")]
    for secret in (KEY, run.token):
        assert [path for path in files if secret.encode() in path.read_bytes()] == []


async def test_after_a_rollback_each_step_is_there_once(tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "_FLUSH_SECONDS", 90)
    run = Staged(tmp_path / "run", service={"tensorboard": True, "wandb": "trial"})
    async with run.served():
        run.add_steps(2, reward=1.0)
        run.evaluate(0.25)
        run.add_steps(2, reward=1.0)
        progress = [run.folder.paths.sink_progress(sink) for sink in ("tensorboard", "wandb")]
        await until(lambda: all(file.exists() and file.read_text() == "4" for file in progress), 120)
        run.step = 2
        run.folder.update_status(step=2, rollbacks=[{"from_step": 4, "to_step": 2, "lr": 1e-6}])
        run.rewind()
        run.add_steps(3, reward=2.0)

    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("reward")] == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert [event.step for event in board.Scalars("eval/test/reward")] == [2]
    [file] = (run.path / "wandb").glob("offline-run-*/*.wandb")
    rows = [{item.key or item.nested_key[0]: item.value_json for item in r.history.item} for r in wandb_records(file)]
    assert [row["step"] for row in rows if "reward" in row] == ["1", "2", "3", "4", "5"]
    assert [row["step"] for row in rows if "eval/test/reward" in row] == ["2"]


async def test_a_sink_that_fails_and_one_that_hangs_are_warnings(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sinks, "_SILENT_SECONDS", 1)
    monkeypatch.setattr(sinks, "_FLUSH_SECONDS", 0.2)
    (tmp_path / "wandb.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    before = psutil.Process().children(recursive=True)
    run = Staged(tmp_path / "run", service={"tensorboard": True, "wandb": "trial"})
    run.path.mkdir()
    (run.path / "tensorboard").write_text("A file is in its way.")
    async with asyncio.timeout(60), run.served():
        await until(lambda: "tensorboard exited with code 1: FileExistsError" in caplog.text)
        await until(lambda: "wandb has hung" in str(run.folder.status.get("recent_warnings")))
    assert "wandb did not finish in time" in caplog.text
    assert run.supervisor.failure is None
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.parametrize(("name", "value"), [("tensorboard", True), ("wandb", "trial")])
def test_a_missing_extra_is_refused_with_what_to_install(project, monkeypatch, name, value):
    (project.folder / name).mkdir()  # as an earlier run leaves it
    monkeypatch.setattr(sys, "path", [str(project.folder)])
    monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(InputError, match=f"service.{name}: .* Run `pip install {name}`"):
        project.train({f"service.{name}": value})
