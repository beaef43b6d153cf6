"""The learner replays given experts: its gradient is that of a plain model which is forced to the same ones."""

import random
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from grpo.learner.packing import Packed
from grpo.media import Attachment
from grpo.model.expert_choices import EXPERTS, RoutingShape
from grpo.types import TrainingSample
from tests.learner.test_gradient import TEMPERATURE, assert_same_gradient, make_groups, make_learner
from tests.learner.test_sharding import flat, gradients_of, on_ranks
from tests.support import families, naive, routed, tiny


def with_random_experts(groups, config):
    """A group's samples have the same for its prompt, but one has others from the fifth token on, and one has none."""
    shape = RoutingShape.of(config)
    chance = random.Random(0)

    def drawn(count):
        choices = ([chance.sample(range(shape.experts), shape.used) for _ in range(shape.layers)] for _ in range(count))
        return [routed.entry(choice) for choice in choices]

    result = []
    for group in groups:
        prompt = [b"", *drawn(group[0].loss_mask.index(True))]
        rows = [prompt + drawn(len(sample.token_ids) - len(prompt)) for sample in group]
        result.append([replace(sample, input_arrays={EXPERTS: row}) for sample, row in zip(group, rows, strict=True)])
    result[0][0].input_arrays[EXPERTS][5:9] = drawn(4)
    result[0][3].input_arrays[EXPERTS][15:20] = [b""] * 5
    result[2][0] = groups[2][0]
    return result


def made(folder, name, **changes):
    """Returns a plain model, samples with experts, and the model as it is forced to those."""
    model = naive.load(families.save(folder, name, **changes))
    groups = with_random_experts(make_groups(model), model.config)
    return model, groups, routed.Forced(model, groups)


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}, {}),
        ("qwen3_moe", {}, {"micro_batch_tokens": 25, "activation_checkpointing": True, "offload_activations": True}),
        ("deepseek_v2", routed.GROUPED | {"topk_method": "group_limited_greedy", "kv_lora_rank": 32}, {}),
        ("glm4_moe", routed.GROUPED, {}),  # a sigmoid, a bias, groups, and a dense first layer
        ("granitemoe", {}, {}),
        ("gpt_oss", {}, {}),
        ("llama4_text", {}, {"activation_checkpointing": True}),  # one expert for a token, in padded batches
        pytest.param("qwen3_moe", {}, {"device": "cuda", "activation_checkpointing": True}, marks=pytest.mark.cuda),
    ],
)
def test_the_gradient_is_that_of_a_model_forced_to_the_same_experts(tmp_path, name, changes, settings):
    model, groups, forced = made(tmp_path, name, **changes)
    learner = make_learner(tmp_path, **settings)
    metrics = learner.backward(groups)
    naive.dapo_loss(forced, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model, tolerance=1e-3 if "device" in settings else 2e-5)
    assert all(router.weight.grad.norm() > 0 for router in routed.routers(model).values())

    useful = [sample for group in groups for sample in group if any(sample.arrays["advantages"])]
    mismatches = [share for sample in useful for share in forced.mismatches[id(sample)]]
    assert fmean(mismatches) > 0.5
    assert metrics["expert_mismatch"] == pytest.approx(fmean(mismatches))
    assert metrics["replayed_share"] == pytest.approx(len(mismatches) / sum(s.trained_tokens for s in useful))


def test_compiled_layers_replay_and_share_their_graphs(tmp_path):
    model, groups, forced = made(tmp_path, "qwen3_moe", num_hidden_layers=4)
    learner = make_learner(tmp_path, compile=True)
    torch.compiler.reset()
    with (
        torch.compiler.set_stance(force_backend="eager"),
        torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True),
    ):
        learner.backward(groups)
    naive.dapo_loss(forced, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model)


def test_the_reference_chooses_its_own_experts(tmp_path):
    model, groups, forced = made(tmp_path, "qwen3_moe")
    learner = make_learner(tmp_path, kl_coef=0.5)
    assert learner.backward(groups)["kl"] > 1e-4
    naive.dapo_loss(forced, groups, TEMPERATURE, naive.load(tmp_path).requires_grad_(False), kl_coef=0.5).backward()
    assert_same_gradient(learner, model)


def test_the_setting_turns_replay_off(tmp_path):
    model, groups, _ = made(tmp_path, "qwen3_moe")
    learner = make_learner(tmp_path, replay_experts=False)
    assert learner.backward(groups).keys().isdisjoint({"expert_mismatch", "replayed_share"})
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model)


def test_a_family_that_routes_in_another_way_is_named_and_chooses_its_own_experts(tmp_path, caplog):
    model = naive.load(tiny.save(tmp_path, "phimoe", num_local_experts=4))
    groups = with_random_experts(make_groups(model), model.config)
    learner = make_learner(tmp_path)
    assert "phimoe" in caplog.text
    assert "learner.replay_experts" in caplog.text
    learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model)


def test_over_256_experts(tmp_path):
    model = naive.load(families.save(tmp_path, "qwen3_moe", num_experts=300, moe_intermediate_size=8))
    [[sample, *_], *_] = make_groups(model, noise=0)
    with routed.forced(model, []) as own:
        model(torch.tensor([sample.token_ids[:-1]]))
    chosen = torch.tensor(list(own.values())).transpose(0, 1)
    entries = RoutingShape.of(model.config).entries(chosen.numpy())
    assert chosen.max() > 255
    assert entries == [routed.entry(token, id_bytes=2) for token in chosen.tolist()]
    metrics = make_learner(tmp_path).backward([[replace(sample, input_arrays={EXPERTS: [b"", *entries]})]])
    assert (metrics["replayed_share"], metrics["expert_mismatch"]) == (1, 0)


def test_shards_and_context_parallelism_replay_too(tmp_path):
    model, groups, forced = made(tmp_path, "qwen3_moe")
    settings = {"context_parallel": 2, "activation_checkpointing": True, "micro_batch_tokens": 40}
    [(metrics, gradients)] = on_ranks(2, tmp_path, settings, gradients_of, [groups])
    naive.dapo_loss(forced, groups, TEMPERATURE).backward()
    expected = flat(naive.gradients(model))
    assert (flat(gradients) - expected).norm() < 5e-5 * expected.norm()
    assert metrics["expert_mismatch"] == pytest.approx(make_learner(tmp_path).backward(groups)["expert_mismatch"])


@pytest.mark.parametrize(("media", "shared"), [((), 3), ((Attachment(7, (2, 3, 4), None),), 2)])
def test_samples_share_their_start_as_far_as_their_experts_agree_and_an_image_only_whole(media, shared):
    def sample(last):
        entries = [b"", b"a", b"a", b"a", last, b"a", b"a"]
        return TrainingSample([9] * 7, [False] * 6 + [True], media=media, input_arrays={EXPERTS: entries})

    packer = Packed(torch.device("cpu"), torch.float32)
    assert packer.micro_batch([sample(b"a"), sample(b"a")]).layout.tokens == 6
    assert packer.micro_batch([sample(b"a"), sample(b"b")]).layout.tokens == 12 - shared
