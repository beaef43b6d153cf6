import psutil
import pytest

from grpo.learner.host_memory import free_bytes

V2 = {"memory.stat": "anon 300\nfile 600\nshmem 50\n", "memory.max": "1000\n"}
V1 = {"memory.stat": "total_rss 300\ntotal_cache 600\ntotal_shmem 50\n", "memory.limit_in_bytes": "1000\n"}


@pytest.mark.parametrize(
    ("listing", "folders"),
    [
        ("0::/slurm/job/task\n", {"slurm/job": V2, "slurm/job/task": V2 | {"memory.max": "max\n"}}),
        ("0::/\n", {"": V2}),  # a container, with a namespace of its own
        ("4:cpu,cpuacct:/a\n3:memory:/docker/id\n0::/\n", {"memory": V1}),
    ],
)
def test_a_cgroups_limit_counts_and_its_file_cache_does_not(tmp_path, listing, folders):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(listing)
    for name, files in folders.items():
        (folder := tmp_path / "sys/fs/cgroup" / name).mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (folder / file).write_text(text)
    assert free_bytes(tmp_path) == 650


def test_on_this_machine():
    assert 0 < free_bytes() <= psutil.virtual_memory().total
