"""A teacher's scores at any temperature, and with embeddings that are padded differently."""

import math
from dataclasses import replace

import pytest
import torch

from grpo.learner.distillation import at_sampling_temperature, open_teacher
from grpo.model.source import Source
from tests.learner.test_gradient import TEMPERATURE, make_groups, sample
from tests.learner.test_supervised_and_distilled import learner_with
from tests.support import naive, tiny


def padded(tiny_model, folder):
    model = naive.load(tiny_model)
    model.resize_token_embeddings(tiny.VOCABULARY + 128, mean_resizing=False)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def student_of(teacher, student):
    source = open_teacher(str(teacher), Source.open(str(student)), 512)
    return learner_with(student, teacher=source, teacher_weight=1.0)


def as_served(model, one):
    logprobs = naive.logprobs(model, one.token_ids[:1], one.token_ids[1:], 1.0)
    return one.with_array("teacher_logprobs", logprobs[torch.tensor(one.loss_mask[1:])].tolist())


def test_a_model_agrees_with_itself_at_the_sampling_temperature_however_its_teacher_is_padded(tiny_model, tmp_path):
    assert TEMPERATURE != 1
    groups = make_groups(naive.load(tiny_model), noise=0)
    for teacher in (tiny_model, padded(tiny_model, tmp_path)):
        assert student_of(teacher, tiny_model).backward(groups)["teacher_kl"] == pytest.approx(0, abs=1e-5)


def test_a_model_agrees_with_itself_as_a_served_teacher(tiny_model):
    model = naive.load(tiny_model)
    groups = [[as_served(model, one) for one in group] for group in make_groups(model, noise=0)]
    metrics = learner_with(tiny_model, teacher_weight=1.0).backward(groups)
    assert metrics["teacher_kl"] == pytest.approx(0, abs=1e-5)


def test_a_served_teacher_differs_from_a_local_one_only_by_a_baseline(tiny_model):
    student = naive.load(tiny_model)
    teacher = tiny.model(seed=1)
    prompt = [5, 6, 7]
    tokens = [10, 20, 30, 40]
    group = [sample(prompt, [t], naive.logprobs(student, prompt, [t], 0.5).tolist(), 0, [True]) for t in tokens]
    group = [replace(as_served(teacher, one), temperature=0.5) for one in group]
    [converted] = at_sampling_temperature([group], learner_with(tiny_model))
    served = [one.trained("teacher_logprobs")[0] for one in converted]
    local = [naive.logprobs(teacher, prompt, [token], 0.5).item() for token in tokens]
    offsets = [ours - theirs for ours, theirs in zip(served, local, strict=True)]
    assert offsets == pytest.approx(offsets[:1] * 4, abs=1e-4)


def test_a_padding_id_that_the_teacher_lacks_is_discouraged(tiny_model, tmp_path):
    student = padded(tiny_model, tmp_path)
    learner = student_of(tiny_model, student)
    prompt = [5, tiny.VOCABULARY + 1]
    tokens = [tiny.VOCABULARY + 100]
    logprobs = naive.logprobs(naive.load(student), prompt, tokens, TEMPERATURE).tolist()
    groups = [[sample(prompt, tokens, logprobs, 0, [True])]]
    metrics = learner.backward(groups)
    assert 0 < metrics["teacher_kl"] < math.inf
    assert learner.update()["drift"] > 0
