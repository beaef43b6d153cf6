from grpo.service.scores import scores_of
from grpo.storage.paths import RunPaths


def line(step, scored_by, **rewards):
    score = {"scored_by": [scored_by], "score": rewards[scored_by], "score_stderr": 0.01}
    return {"step": step, "set": "test", "rewards": rewards, "rewards_stderr": dict.fromkeys(rewards, 0.02)} | score


def test_after_a_change_of_the_metric_earlier_steps_are_scored_by_the_new_one(tmp_path):
    lines = [line(0, "form", form=0.9, answer=0.1), line(5, "form", form=1, answer=0.5), line(9, "answer", answer=0.4)]
    [row] = scores_of(RunPaths(tmp_path), {"test": lines}, best_step=5)
    assert (row["scored_by"], row["untouched"]["value"], row["final"]["value"]) == (["answer"], 0.1, 0.4)
    assert row["best"] == {"value": 0.5, "error": 0.02}
