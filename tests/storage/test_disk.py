import os
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import save_file

from grpo.storage import disk


@pytest.mark.parametrize("fatal_rename", [1, 2])
def test_a_crash_while_a_folder_is_replaced_leaves_the_old_one(tmp_path, monkeypatch, fatal_rename):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "weights").write_text("old")
    rename = Path.rename
    renames = []

    def crashing(path, target):
        renames.append(path)
        if len(renames) == fatal_rename:
            raise SystemExit
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", crashing)
    with pytest.raises(SystemExit), disk.replacing_folder(folder, lambda: None) as partial:
        (partial / "weights").write_text("new")
    disk.clear_leftovers(tmp_path)
    assert list(tmp_path.iterdir()) == [folder]
    assert (folder / "weights").read_text() == "old"


@pytest.mark.parametrize("umask", [0o022, 0o007, 0o077])
def test_weights_may_be_read_by_whoever_may_read_the_files_beside_them(tmp_path, umask):
    before = os.umask(umask)
    try:
        with disk.replacing_folder(tmp_path / "model") as folder:
            save_file({"weight": numpy.ones(2)}, folder / "model.safetensors")
            (folder / "config.json").write_text("{}")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "model").iterdir()} == {0o666 & ~umask}
