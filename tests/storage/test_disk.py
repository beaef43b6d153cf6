from pathlib import Path

import pytest

from grpo.storage import disk


@pytest.mark.parametrize("fatal_rename", [1, 2])
def test_a_crash_while_a_folder_is_replaced_leaves_the_old_one(tmp_path, monkeypatch, fatal_rename):
    (folder := tmp_path / "model").mkdir()
    (folder / "weights").write_text("old")
    rename, renames = Path.rename, []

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
