from grpo.service.scores import scores_of
from grpo.storage.paths import RunPaths


def line(step, score, scored_by):
    return {"step": step, "set": "test", "score": score, "score_stderr": 0.01, "scored_by": [scored_by]}


def test_a_score_by_an_earlier_metric_is_not_shown_under_the_present_one(tmp_path):
    lines = [line(0, 0.9, "format"), line(5, 0.95, "format"), line(10, 0.4, "answer")]
    [row] = scores_of(RunPaths(tmp_path), {"test": lines}, best_step=5)
    assert (row["scored_by"], row["final"]["value"]) == (["answer"], 0.4)
    assert row["untouched"] is None
    assert row["best"] is None
