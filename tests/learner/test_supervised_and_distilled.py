"""The gradients of the warm start, of distillation and of several temperatures, against the naive reference."""

import json
from dataclasses import replace

import pytest
import torch

from grpo import InputError
from grpo.config import DataConfig, LearnerConfig, LoraConfig, WarmStartConfig
from grpo.data.demonstrations import Demonstrations
from grpo.data.rendering import Encoder
from grpo.learner.distillation import open_teacher
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.policy import LearnerSettings
from grpo.learner.supervised_trainer import SupervisedTrainer
from grpo.model.source import Source
from tests.learner.test_gradient import TEMPERATURE, Trained, assert_same_gradient, make_groups, make_learner
from tests.support import naive, tiny
from tests.support.world import HERMES, STOPS, hermes, template

CALL = {"type": "function", "function": {"name": "look", "arguments": '{"key": "k"}'}}
CHAT = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "found"},
    {"role": "assistant", "content": "<think>T</think>A"},
    {"role": "user", "content": "R"},
    {"role": "assistant", "content": "B"},
]


def learner_with(folder, lora=None, config=None, **settings):
    settings = LearnerSettings(LearnerConfig(**config or {}), 512, 512, TEMPERATURE, lora, **settings)
    return Trained(Learner(Source.open(str(folder)), settings, torch.device("cpu"), torch.float32, Ranks()))


def samples_of(tmp_path, row, chat=HERMES, **settings):
    (file := tmp_path / "demos.jsonl").write_text(json.dumps(row))
    return Demonstrations(str(file)).samples(0, Encoder(tiny.tokenizer(chat), STOPS), DataConfig(**settings))


def marked(samples):
    tokens = [zip(map(tiny.tokenizer().decode, s.token_ids), s.loss_mask, strict=True) for s in samples]
    texts = ("".join(f"[{text}]" if own else text for text, own in row).replace("][", "") for row in tokens)
    return [text.replace("<|end|>", "$").replace("<|assistant|>", "> ").replace("\n", "") for text in texts]


def test_only_the_assistants_turns_of_a_demonstration_have_a_loss(tmp_path):
    row = {"messages": CHAT, "tools": [{"type": "function", "function": {"name": "look"}}]}
    assert marked(samples_of(tmp_path, row, system_prompt="S")) == [
        f"<s>look;system: S$user: Q$> [{hermes('look', key='k')}$]tool: found$> [<think>T</think>A$]user: R$> [B$]"
    ]
    forgetful = template(assistant="{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    assert marked(samples_of(tmp_path, {"messages": CHAT[:1] + CHAT[3:]}, forgetful)) == [
        "<s>user: Q$> [<think>T</think>A$]",
        "<s>user: Q$> A$user: R$> [B$]",
    ]
    mistrals = template().replace("{{ m.role }}:", "{{ 'S ' if loop.last }}{{ m.role }}:")
    assert marked(samples_of(tmp_path, {"prompt": "Q", "completion": "A"}, mistrals)) == ["<s>S user: Q$> [A$]"]


@pytest.mark.parametrize(
    ("row", "chat", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, HERMES, "<s>user: Q$> [A$]"),
        ({"Question": "Q", "Answer": 7}, HERMES, "<s>user: Q$> [7$]"),
        ({"prompt": CHAT[:1], "completion": CHAT[-1:]}, HERMES, "<s>user: Q$> [B$]"),
        ({"instruction": "Q", "input": "I", "output": "A"}, HERMES, "<s>user: QI$> [A$]"),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            HERMES,
            "<s>user: Q$> [A$]",
        ),
        ({"prompt": "Q", "completion": " A"}, None, "<s>Q[ A</s>]"),
    ],
)
def test_demonstrations_are_read_in_the_usual_layouts(tmp_path, row, chat, expected):
    assert marked(samples_of(tmp_path, row, chat)) == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q"}, "has text.*`messages`"),
        ({"prompt": "Q", "completion": ""}, "line 1: `completion` is empty"),
        ({"messages": CHAT[:1]}, "line 1: .*no turn"),
        ({"messages": [1]}, "line 1: `messages` has 1"),
        ({"messages": CHAT}, "line 1: calls a tool.*chat template"),
    ],
)
def test_a_bad_demonstration_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        samples_of(tmp_path, row, tiny.TEMPLATE)


def test_the_supervised_gradient_is_that_of_the_cross_entropy_of_each_turn(tiny_model, tmp_path):
    tokenizer, turns = tiny.tokenizer(HERMES), []
    for context, turn in [("user: Q<|end|>\n", "A"), ("user: Q<|end|>\n<|assistant|>A<|end|>\nuser: R<|end|>\n", "B")]:
        turns.append((tokenizer.encode(f"{context}<|assistant|>"), tokenizer.encode(f"{turn}<|end|>")[1:]))
    samples = samples_of(tmp_path, {"messages": [CHAT[0], {"role": "assistant", "content": "A"}, *CHAT[4:]]})
    learner, model = learner_with(tiny_model, config={"kl_coef": 0.1}), naive.load(tiny_model)
    (expected := naive.cross_entropy(model, turns)).backward()
    assert SupervisedTrainer(learner, WarmStartConfig(data="d"), 1e-3).backward([samples])["loss"] == pytest.approx(
        expected.item(), rel=1e-5
    )
    assert_same_gradient(learner, model)


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)])
def test_the_warmed_model_is_the_reference(tiny_model, tmp_path, lora):
    learner = learner_with(tiny_model, lora, {"kl_coef": 0.1, "lr": 1e-2}, is_warm_started=True)
    groups = make_groups(naive.load(tiny_model))
    warm_start = SupervisedTrainer(learner, WarmStartConfig(data="d"), 1e-2)
    warm_start.backward([samples_of(tmp_path, {"prompt": "Q", "completion": "A"})])
    warm_start.update()
    assert learner.backward(groups)["kl"] > 1e-3
    learner.start_anew()
    assert learner.backward(groups)["kl"] < 1e-8
    learner.update()
    assert learner.backward(groups)["kl"] > 1e-3


def test_the_distilled_gradient_with_a_teacher_of_another_kind(tiny_model, tmp_path):
    folder, model = tiny.save(tmp_path / "teacher", "qwen3", seed=1, num_hidden_layers=3), naive.load(tiny_model)
    teacher = open_teacher(str(folder), Source.open(str(tiny_model)), 512)
    naive.distillation_loss(model, naive.load(folder), make_groups(model), TEMPERATURE, 0.5).backward()
    learner = learner_with(tiny_model, config={"micro_batch_tokens": 40}, teacher=teacher, teacher_weight=0.5)
    assert learner.backward(make_groups(model))["teacher_kl"] != 0
    assert_same_gradient(learner, model)


def test_a_teacher_with_another_vocabulary_is_refused_by_name(tiny_model, smol_model):
    with pytest.raises(InputError, match=f"teacher.name: {smol_model} has another vocabulary than {tiny_model}"):
        open_teacher(smol_model, Source.open(str(tiny_model)), 64)


def test_each_group_is_trained_at_the_temperature_of_its_task(tiny_model):
    model, learner = naive.load(tiny_model), make_learner(tiny_model)
    cool, *others = make_groups(model)
    counts = [sum(sum(s.loss_mask) for group in part for s in group) for part in ([cool], others)]
    losses = naive.dapo_loss(model, [cool], 0.6), naive.dapo_loss(model, others, TEMPERATURE)
    (sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)).backward()
    learner.backward([[replace(sample, temperature=0.6) for sample in cool], *others])
    assert_same_gradient(learner, model)
