"""FSDP2 on real gloo ranks, against the naive reference and against one rank."""

import os
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from hypothesis import given, strategies

from grpo.learner import packing
from grpo.learner.distributed.ranks import Ranks
from tests.learner.test_gradient import TEMPERATURE, make_groups, make_learner, sample, weights_of
from tests.learner.test_stale_data import episodes_of_several_rows
from tests.support import families, naive, tiny
from tests.support.forked import CONTEXT, rank_environments

KL_STEPS = {"kl_coef": 0.3, "lr": 2e-3, "max_grad_norm": 0.5}


def flat(tensors):
    return torch.cat([tensor.flatten().float() for tensor in tensors.values()])


def whole(tensors):
    return {name: (t.full_tensor() if hasattr(t, "full_tensor") else t).detach() for name, t in tensors.items()}


def as_rank(environment, folder, settings, work):
    os.environ.update(environment)
    ranks = Ranks.join(100)[0] if environment else Ranks()
    return serve(make_learner(folder, ranks=ranks, context=1100, **settings), work)


def serve(learner, work):
    """Rank 0 calls the first of `work` with the learner and the rest, and the others follow until that returns."""
    ranks = learner.ranks

    def gradients():
        return whole({name: weight.gradient for name, weight in learner.policy.trained.items()})

    def weights():
        return whole({name: weight.master for name, weight in learner.policy.trained.items()})

    learner.gradients, learner.weights = gradients, weights
    left = []

    def leave():
        left.append(True)

    ranks.register(gradients, weights, leave)
    if not ranks.rank:
        try:
            return work[0](learner, *work[1:])
        finally:
            ranks.all(leave)
    while not left:
        ranks.run_next_command("learner")
    return None


def on_ranks(size, folder, settings, *work, per_node=None):
    if size == 1:
        return as_rank({}, folder, settings, work)
    with rank_environments(size, per_node) as environments, ProcessPoolExecutor(size, CONTEXT) as pool:
        results = [pool.submit(as_rank, environment, folder, settings, work) for environment in environments]
        first, *_ = (result.result(150) for result in results)
    return first


def gradients_of(learner, batches):
    return [(learner.backward(groups), learner.ranks.all(learner.gradients)) for groups in batches]


def with_lengths(model, lengths):
    chance, episodes = random.Random(1), []
    for length in lengths:
        tokens = chance.choices(range(tiny.VOCABULARY), k=length)
        sampled = naive.logprobs(model, [5, 6, 7], tokens, TEMPERATURE).tolist()
        episodes.append(sample([5, 6, 7], tokens, sampled, advantage=chance.gauss(0, 1)))
    return [episodes]


@pytest.mark.parametrize(
    ("size", "per_node", "kind", "settings"),
    [
        (1, 1, "llama", {}),
        (2, 2, "llama", {"activation_checkpointing": True}),
        (3, 3, "llama", {"offload_activations": True}),
        (3, 3, "qwen3_moe", {}),  # the last rank gets none of its four experts
        (4, 2, "llama", {"activation_checkpointing": True, "offload_activations": True}),
        (2, 1, "llama4_text", {"loss": "gspo"}),  # it takes the padded layout
        (2, 2, "falcon_h1", {"activation_checkpointing": True}),
        (2, 2, "gemma4", {}),  # its vision tower is frozen, and its layers share keys
    ],
)
def test_any_number_of_ranks_gives_the_naive_gradient(tmp_path, size, per_node, kind, settings):
    model = naive.load(families.save(tmp_path, kind, max_position_embeddings=1100))
    # The last leaves all ranks but one with nothing to train on.
    batches = [make_groups(model), with_lengths(model, [1000, 10, 10, 10]), with_lengths(model, [7])]
    results = on_ranks(size, tmp_path, settings | {"micro_batch_tokens": 25}, gradients_of, batches, per_node=per_node)
    for groups, (metrics, gradients) in zip(batches, results, strict=True):
        model.zero_grad()
        (loss := getattr(naive, f"{settings.get('loss', 'dapo')}_loss")(model, groups, TEMPERATURE)).backward()
        expected = naive.gradients(model)
        assert list(gradients) == list(expected)  # so the embeddings are still tied
        theirs = flat(expected)
        assert (flat(gradients) - theirs).norm() < 5e-5 * theirs.norm()
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), theirs.norm().item()), rel=1e-4)


def test_gspo_has_one_ratio_for_an_episode_whose_rows_are_on_several_ranks(tiny_model):
    model = naive.load(tiny_model)
    episodes = episodes_of_several_rows(model)
    groups = [episodes[0] + episodes[1], episodes[2] + episodes[3]]
    settings = {"loss": "gspo", "clip_low": 0.1, "clip_high": 0.1, "micro_batch_tokens": 1}
    [(metrics, gradients)] = on_ranks(3, tiny_model, settings, gradients_of, [groups])
    naive.gspo_loss_of_episodes(model, episodes, TEMPERATURE, 0.9, 1.1).backward()
    expected = flat(naive.gradients(model))
    assert (flat(gradients) - expected).norm() < 5e-5 * expected.norm()
    largest = max((now - old).exp().max().item() for now, old, *_ in naive._episodes(model, groups, TEMPERATURE))
    assert metrics["ratio_max"] == pytest.approx(largest, rel=1e-4)


def three_steps(learner, groups):
    for _ in range(3):
        metrics = learner.backward(groups)
        learner.update()
    weights = weights_of(learner)
    return metrics, weights, torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 2}}, {"offload_optimizer": True}])
def test_sharded_steps_with_a_kl_term_end_where_one_ranks_do(tiny_model, settings):
    start = naive.load(tiny_model)
    groups, settings = make_groups(start), KL_STEPS | settings
    (expected, alone, _), (metrics, sharded, tied) = (
        on_ranks(n, tiny_model, settings, three_steps, groups) for n in (1, 3)
    )
    assert tied
    assert 0.001 < metrics["kl"] == pytest.approx(expected["kl"], rel=2e-3)
    alone, sharded, start = (flat(dict(sorted(named.items()))) for named in (alone, sharded, start.state_dict()))
    assert (sharded - alone).norm() < 2e-3 * (alone - start).norm()


def step_of_three_updates(learner, groups):
    learner.backward(groups)
    learner.abandon()  # too late: the step is taken whole
    return learner.update(), weights_of(learner), learner.step


@pytest.mark.parametrize(("size", "cap"), [(1, None), (1, 2), (3, 2)])
def test_several_updates_a_step_equal_naive_ppo_on_each_part_in_turn(tiny_model, size, cap):
    model, start = naive.load(tiny_model), naive.load(tiny_model).requires_grad_(False)
    groups, optimizer = make_groups(model), torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0)
    settings = {"updates_per_step": 3, "importance_cap": cap, "lr": 3e-3, "micro_batch_tokens": 25}
    metrics, weights, step = on_ranks(size, tiny_model, settings, step_of_three_updates, groups)
    losses, norms = [], []
    for part in ([group] for group in groups):
        loss = (
            naive.decoupled_loss(model, start, part, TEMPERATURE, cap)
            if cap
            else naive.dapo_loss(model, part, TEMPERATURE)
        )
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        optimizer.step()
        optimizer.zero_grad()
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((sum(losses) / 3, sum(norms) / 3), rel=1e-3)
    assert (step, metrics["clip_share"] > 0) == (1, True)  # with the cap, only a later update can be clipped
    ours, theirs, before = (flat(dict(sorted(w.items()))) for w in (weights, model.state_dict(), start.state_dict()))
    assert (ours - theirs).norm() < 5e-3 * (theirs - before).norm()


def third_gradient(learner, folder):
    """Of episodes that are on-policy after two steps. Also gives those episodes, the policy and its masters."""
    model = naive.load(folder)
    for step in range(3):
        if step:
            learner.update()
        model.load_state_dict(weights_of(learner))
        learner.backward(groups := make_groups(model, noise=0))
    return learner.ranks.all(learner.gradients), groups, model, learner.ranks.all(learner.weights)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("lora", [None, {"rank": 16, "alpha": 32}])
def test_in_bfloat16_a_later_gradient_is_that_of_float32_at_the_same_weights(tiny_model, size, lora):
    """Two runs' weights can't be compared in bfloat16. AdamW turns the rounding of a small gradient into a whole
    step, and a token may then fall on the other side of the clip: even one rank's runs drift apart that way."""
    settings = KL_STEPS | {"dtype": torch.bfloat16, "lora": lora}
    ours, groups, model, masters = on_ranks(size, tiny_model, settings, third_gradient, tiny_model)
    reference = naive.load(tiny_model, torch.bfloat16).float().requires_grad_(False)
    assert (flat(model.state_dict()) - flat(reference.state_dict())).norm() > 0.1

    def gradient_in(dtype):
        copy, frozen = (naive.load(tiny_model, dtype) for _ in range(2))
        copy.load_state_dict(model.state_dict())
        frozen.load_state_dict(reference.state_dict())
        naive.dapo_loss(copy, groups, TEMPERATURE, frozen.requires_grad_(False), KL_STEPS["kl_coef"]).backward()
        return flat({name: of_trained_weight(copy, name) for name in ours})

    def of_trained_weight(copy, name):
        if not lora:
            return copy.get_parameter(name).grad
        layer, _, part = name.partition(".lora_")  # the chain rule, for weight + 2 B A
        merged = copy.get_parameter(f"{layer}.weight").grad.float()
        down, up = (masters[f"{layer}.lora_{letter}.default.weight"] for letter in "AB")
        return 2 * (up.T @ merged if part.startswith("A") else merged @ down.T)

    # How much bfloat16 rounds depends on the CPU, so the measure is what it does to transformers' own gradient.
    exact = gradient_in(torch.float32)
    rounding = (gradient_in(torch.bfloat16) - exact).norm()
    assert rounding < 0.1 * exact.norm()
    assert (flat(ours) - exact).norm() < 2 * rounding


def inputs_in_a_tree(samples):
    return len({tuple(s.token_ids[:end]) for s in samples for end in range(1, len(s.token_ids))})


@given(
    strategies.lists(
        strategies.lists(strategies.lists(strategies.integers(1, 2), min_size=1, max_size=12), min_size=1, max_size=8),
        min_size=1,
        max_size=8,
    ),
    strategies.integers(1, 60),
    strategies.integers(1, 5),
    strategies.sampled_from([packing.Packed, packing.Padded]),
)
def test_a_plan_has_each_sample_once_and_as_many_micro_batches_for_each_rank(rows, limit, ranks, layout):
    groups = [[sample([1] * 5, tokens, [0.0] * len(tokens), 1) for tokens in group] for group in rows]
    packer = layout(torch.device("cpu"), torch.float32)
    plan = packer.plan(groups, limit, ranks)
    assert len(plan) % ranks == 0
    assert sorted(id(s) for batch in plan for s in batch) == sorted(id(s) for group in groups for s in group)
    for batch in filter(None, plan):
        tokens = packer.micro_batch(batch).layout.tokens
        assert tokens == packer.size(batch)
        assert tokens == inputs_in_a_tree(batch) or layout is packing.Padded
        assert tokens <= limit or len(batch) == 1


def test_ranks_get_like_shares_of_the_tokens():
    lengths = enumerate((400, 100, 100, 100, 100))
    groups = [[sample([g] * 10, [e] * n, [0.0] * n, 1) for e in range(4)] for g, n in lengths]
    plan = packing.Packed(torch.device("meta"), torch.float32).plan(groups, 10_000, 2)
    first, second = (sum(sum(s.loss_mask) for s in batch) for batch in plan)
    assert first == second


def test_a_system_prompt_that_all_groups_have_counts_once_in_a_micro_batch():
    groups = [[sample([1] * 1000 + [g], [e] * 10, [0.0] * 10, 1) for e in range(4)] for g in range(20)]
    [batch] = packing.Packed(torch.device("cpu"), torch.float32).plan(groups, 1740, 1)
    assert inputs_in_a_tree(batch) == 1740


@pytest.mark.parametrize(
    ("device", "completion", "sizes"), [("cpu", 60, [16, 16]), ("cpu", 250, [8] * 4), ("meta", 60, [32])]
)
def test_a_cpu_joins_groups_only_while_that_is_faster_and_keeps_each_whole(device, completion, sizes):
    groups = [[sample([g] * 100, [e] * completion, [0.0] * completion, 1) for e in range(8)] for g in range(4)]
    plan = packing.Packed(torch.device(device), torch.float32).plan(groups, 4096, 1)
    assert list(map(len, plan)) == sizes
