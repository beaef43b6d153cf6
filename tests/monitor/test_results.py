import re

from grpo.monitor.results import results_by_set


def line(step, score, lenient):
    figures = {"score": score, "lenient_score": lenient, "commonest_score": 0.25}
    errors = {f"{key}_stderr": 0.02 for key in figures}
    return {"step": step, "set": "test", "prompts": 400, "scored_by": ["f"], "commonest_answer": "a"} | figures | errors


def test_the_result_stands_beside_its_controls():
    [table] = results_by_set([line(0, 0.8, 0.8), line(9, 0.82, 0.82)], untouched=[line(-1, 0.1, 0.4)])
    heading, *rows, of_form, of_rl = (" ".join(row.split()) for row in table.splitlines())
    assert "400 prompts of test, by f" in heading
    assert rows == [
        "always 'a', the commonest answer 0.250 ± 0.020",
        "the untouched model 0.100 ± 0.020",
        "the untouched model, read leniently 0.400 ± 0.020",
        "after the warm start 0.800 ± 0.020",
        "after step 9 0.820 ± 0.020",
    ]
    assert re.search(r"0\.720.*0\.300 is only form", of_form)
    assert re.search(r"\+0\.020.*within the error", of_rl)


def test_a_gain_that_is_all_form_is_called_that():
    [table] = results_by_set([line(0, 0.0, 0.6), line(9, 0.55, 0.55)], untouched=None)
    assert re.search(r"0\.550.*0\.550 is only form", table)
    assert re.search(r"not clearly beat.*leniently", table)
    assert "warm start" not in table


def test_a_warmed_model_never_stands_in_for_the_untouched_one():
    [table] = results_by_set([line(0, 0.8, 0.8), line(9, 0.9, 0.9)], untouched=[])
    assert "untouched" not in table


def test_a_control_that_was_scored_by_the_whole_reward_is_scored_again_like_the_result():
    start = line(0, 1.4, 1.6) | {"scored_by": [], "rewards": {"f": 0.2, "g": 0.8}}
    last = line(9, 0.7, 0.7) | {"scored_by": ["f", "g"], "score_weights": {"f": 3, "g": 1}}
    [table] = results_by_set([start, last], untouched=None)
    assert re.search(r"the untouched model +0.350\n", table)
    assert "leniently" not in table
