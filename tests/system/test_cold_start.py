"""A model that never gives the right form still learns, and the result comes with its controls."""

import json

import pytest
import transformers

import grpo
from grpo.data.gold_replies import GoldReplies
from grpo.model.source import Source
from grpo.orchestrator.inputs import read_inputs
from grpo.orchestrator.tasks import read_prompts
from grpo.rollout.baselines import Baselines
from grpo.types import Episode, Group, Prompt, PromptRef
from tests.support import naive, templates, tiny
from tests.support.project import read_lines

SYSTEM = 'Say {{ "it" }} %} \\ é\n.'
WARM = {"from_answers": True, "steps": 60, "lr": 1e-2, "warmup_steps": 5, "schedule": "linear"}


@pytest.fixture
def labelled(project):
    """Two rows in three are `up`, and a row's letter tells which."""
    rows = [{"prompt": f"{n} {'xxo'[n % 3] * 12}", "answer": ["up", "up", "down"][n % 3]} for n in range(90)]
    (project.folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    project.settings |= {"rewards": [{"use": "exact_match", "workers": 1}], "data.holdout": 18, "learner.steps": 1}
    return project


def test_gold_values_teach_a_random_model_its_labels_and_the_export_needs_no_system_prompt(labelled, capsys):
    settings = {"warm_start": WARM, "data.system_prompt": SYSTEM, "eval.temperature": 0.01, "learner.lr": 1e-6}
    result = labelled.train(settings | {"rollout.drop_flat_groups": False})
    [untouched] = read_lines(labelled.run_dir / "untouched.jsonl")
    held_out = read_lines(labelled.run_dir / "evaluations" / "untouched-holdout.jsonl")
    assert (untouched["score"], [line["score"] for line in labelled.evaluations]) == (0, [1, 1])
    assert untouched["commonest_score"] == pytest.approx(sum(line["prompt_id"] % 3 < 2 for line in held_out) / 18)
    said = capsys.readouterr().out
    assert all(row in said for row in ("always 'up'", "the untouched model  ", "after the warm start", "after step 1"))
    rates = [line["lr"] for line in read_lines(labelled.run_dir / "warm_start.jsonl")]
    assert (rates[0], rates[5], rates[-1]) == pytest.approx((2e-3, 1e-2, 1e-2 / 55))

    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model_dir)
    question, other = {"role": "user", "content": "7 " + "o" * 12}, {"role": "system", "content": "Other."}
    for given, meant in [([question], [other | {"content": SYSTEM}, question]), ([other, question], [other, question])]:
        assert tokenizer.apply_chat_template(given, tokenize=False) == tiny.tokenizer().apply_chat_template(
            meant, tokenize=False
        )
    inputs = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    output = naive.load(result.model_dir).generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=9)
    assert tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]) == "down<|end|>"


def test_only_the_gold_values_of_training_rows_are_learned(labelled):
    with (labelled.folder / "train.jsonl").open("a") as file:
        file.write('\n{"prompt": "No gold value."}')
    config = labelled.config({"data.template": "Q: {prompt}"})
    data, source = read_inputs(config).by_task["train"], Source.of(config.model)
    prompts = read_prompts(config.by_task["train"], source, config.data, data.train)
    replies = GoldReplies(prompts, source.tokenizer, tiny.END_OF_TURN)
    learned = {}
    for sample in (sample for row in range(len(replies)) for sample in replies.samples(row)):
        start = sample.loss_mask.index(True)
        learned[source.tokenizer.decode(sample.token_ids[:start])] = source.tokenizer.decode(sample.token_ids[start:])
    rows = [row for row in data.train if row.columns["answer"]]
    assert learned == {f"<s>user: {row.content}<|end|><|assistant|>": f"{row.columns['answer']}<|end|>" for row in rows}
    assert not any(row.content in prompt for row in data.evals["holdout"] for prompt in learned)


def test_a_model_that_thinks_is_not_taught_to_skip_that(labelled, tmp_path):
    tokenizer = templates.tokenizer("qwen3")
    tokenizer.save_pretrained(folder := tiny.save(tmp_path / "thinker", vocab_size=len(tokenizer)))
    settings = {"model.name": str(folder), "warm_start": WARM | {"steps": 1}, "rollout.drop_flat_groups": False}
    with pytest.raises(grpo.InputError, match="would teach it to skip"):
        labelled.train(settings)
    assert labelled.train({"data.chat_template_args": {"enable_thinking": False}}).state == "finished"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"warm_start": {"steps": 2}}, "needs either `data`"),
        ({"warm_start": WARM, "environment.tools": ["math:sqrt"]}, "Give demonstrations in warm_start.data"),
    ],
)
def test_a_warm_start_that_cannot_work_is_refused(labelled, settings, message):
    with pytest.raises(grpo.InputError, match=message):
        labelled.config(settings)


def test_a_run_with_no_signal_ends_at_once_with_the_cure(labelled):
    with pytest.raises(grpo.RunError) as failure:
        labelled.train()
    cause, cures = str(failure.value).split("\nWhat to try:\n")
    assert "were flat" in cause.splitlines()[0]
    assert "No completion gives the gold value" in cause
    assert "warm_start.from_answers=true" in cures.splitlines()[0]
    assert all(cure.startswith("- ") and len(cure) < 100 for cure in cures.splitlines())
    assert "grpo export" not in cures
    assert labelled.metrics == []


def test_a_listed_task_with_no_signal_is_not_told_a_cure_that_the_config_refuses(labelled):
    del labelled.settings["data.train"], labelled.settings["data.holdout"]
    with pytest.raises(grpo.RunError) as failure:
        labelled.train({"tasks": {"only": {"data": {"train": "train.jsonl"}}}})
    assert "warm_start.data" in str(failure.value)
    assert "from_answers" not in str(failure.value)


def test_the_lenient_score_counts_a_right_answer_in_another_form(project):
    """A random model's six bytes often hold the letter e as a word, and never only that."""
    (project.folder / "train.jsonl").write_text("\n".join(f'{{"prompt": "{n}", "answer": "e"}}' for n in range(20)))
    settings = {
        "rewards": [{"use": "exact_match", "workers": 1}, {"use": "stated_answer", "weight": 0.5, "workers": 1}]
    }
    project.train(settings | {"data.holdout": 10, "eval.samples": 64, "rollout.drop_flat_groups": False})
    first = project.evaluations[0]
    assert first["scored_by"] == ["exact_match"]
    assert first["score"] <= first["rewards"]["stated_answer"] < first["lenient_score"] < 0.2


def test_the_two_commands_train_on_a_plain_file(project):
    lines = [f"Text {n} {'xo'[n % 2] * 9},{['up', 'down'][n % 2]}" for n in range(40)]
    (project.folder / "plain.csv").write_text("\n".join(["text,intent", *lines]))
    project.grpo("init", "plain.csv", f"model.name={project.settings['model.name']}")
    project.expect(0, "for 2 labels")
    project.grpo("check", "--config", "task.yaml")
    project.expect(0, "<|assistant|>⟦")
    project.grpo("train", "--config", "task.yaml", "learner.steps=2", "warm_start.lr=1e-2", "warm_start.steps=30")
    project.expect(0, "the commonest answer", "read leniently", "after the warm start")
    assert "by score, with standard errors" in project.output  # and not by the partial credit


def test_the_check_does_not_pass_a_placeholder(project):
    (project.folder / "plain.csv").write_text("\n".join(["prompt", *(f"Text {n}" for n in range(40))]))
    project.grpo("init", "plain.csv", f"model.name={project.settings['model.name']}")
    project.expect(0, "It is a placeholder")
    project.grpo("check", "--config", "task.yaml")
    project.expect(2, "1 problem:", "rewards.score", "still a placeholder")


def test_the_lenient_reader_takes_a_sum_that_repeats_its_terms_for_right():
    baselines = Baselines.of([a + b for a in range(10) for b in range(10)])
    group = Group(0, PromptRef(0, 0), Prompt("", [], {"answer": 12}), 0)
    assert [baselines.is_right_in_any_form(group, Episode(text=t)) for t in ("7 + 5 = 12", "12 or 13")] == [True, False]
