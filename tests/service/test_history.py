import json
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.service.history import Curves, History
from grpo.storage.lines import Tail
from grpo.storage.paths import RunPaths


def line(step):
    return {"step": step, "reward": None if step % 7 == 0 else step % 13, "grad_norm": 1000 if step == 500 else 1}


def write(path, lines, end=""):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines) + end)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 1500), min_size=1, max_size=5))
def test_a_reader_that_gets_only_changes_has_the_true_means_and_peaks(pieces):
    curves = Curves()
    steps = []
    rewards = []
    last = 0
    width = 0
    for count in pieces:
        curves.add([line(step) for step in range(last + 1, last + count + 1)])
        view = curves.view(last, width)
        steps[view["kept"] :] = view["steps"]
        rewards[view["kept"] :] = view["series"]["reward"]
        assert view["width"] != width or len(view["steps"]) <= count // width + 2
        last += count
        width = view["width"]
    assert len(steps) <= 800
    assert steps[-1] == last
    for before, step, reward in zip([0, *steps], steps, rewards, strict=False):
        known = [line(each)["reward"] for each in range(before + 1, step + 1) if each % 7]
        assert reward == (pytest.approx(fmean(known)) if known else None)
    assert max(curves.view()["series"]["peak/grad_norm"]) == (1000 if last >= 500 else 1)


def test_half_a_line_is_left_until_it_is_whole(tmp_path):
    path = tmp_path / "metrics.jsonl"
    tail = Tail(path, first_step=2)
    assert tail.read(9) == []
    write(path, map(line, (1, 2)), end='{"step": 3}')
    assert tail.read(9) == [line(2)]
    write(path, [line(1), line(2), {"step": 3}, line(4)])
    assert tail.read(3) == [{"step": 3}]


def test_a_file_that_was_cut_back_is_read_again(tmp_path):
    history = History(RunPaths(tmp_path))
    for rewards in ([0.1, 0.2], [0.1, 0.9, 0.8]):
        write(tmp_path / "eval.jsonl", [{"step": 5 * n, "set": "a", "reward": r} for n, r in enumerate(rewards)])
        history.read_more(10)
        assert history.curves["evaluation"].view()["series"]["eval/a/reward"] == rewards
