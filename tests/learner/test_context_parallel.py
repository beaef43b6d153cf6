"""Ranks that share each micro-batch, against the naive reference and against one rank."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from benchmarks import context_memory
from grpo.config import LoraConfig, VisionConfig, WarmStartConfig
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.out_of_memory import MemorySettings
from grpo.learner.supervised_trainer import SupervisedTrainer
from grpo.model.source import Source
from grpo.types import TrainingSample
from tests.images.test_gradient import prompts_of
from tests.learner.test_allowed_tokens import Played
from tests.learner.test_gradient import TEMPERATURE, Trained, make_groups, sample, weights_of
from tests.learner.test_out_of_memory import FailingProduct
from tests.learner.test_sharding import KL_STEPS, flat, gradients_of, serve, with_lengths
from tests.learner.test_stale_data import episodes_of_several_rows
from tests.learner.test_teams import assert_close, settings_of
from tests.support import families, naive, tiny, vision
from tests.support.standing_ranks import standing_ranks

pytestmark = pytest.mark.xdist_group("context parallelism")  # so that the ranks start once

LEAN = {"activation_checkpointing": True, "offload_activations": True}


class FaultyRank:
    """Has one matrix product of this rank run out of memory, on rank 0's command."""

    def fail_at(self, product):
        self._failing = FailingProduct(product).__enter__()

    def has_failed(self, ranks):
        self._failing.__exit__(None, None, None)
        return any(ranks.gather(self._failing.left < 0))


def on_a_rank(ranks, source, settings, work):
    learner = Trained(Learner(source, settings, torch.device("cpu"), torch.float32, ranks))
    faulty = FaultyRank()

    def has_failed():
        return faulty.has_failed(ranks)

    learner.fail_at, learner.has_failed = faulty.fail_at, has_failed
    ranks.register(faulty.fail_at, has_failed)
    return serve(learner, work)


def alone(folder, settings, *work, vision=None):
    return on_a_rank(Ranks(), Source.open(str(folder), vision=vision), settings_of(**settings), work)


def in_teams(run, folder, settings, *work, vision=None):
    settings = settings_of(**{"context_parallel": 2} | settings)
    return run(on_a_rank, Source.open(str(folder), vision=vision), settings, work)[0]


@pytest.fixture(scope="module")
def two():
    with standing_ranks(2) as run:
        yield run


@pytest.fixture(scope="module")
def four():
    with standing_ranks(4, per_node=2) as run:
        yield run


@pytest.mark.parametrize(
    ("ranks", "kind", "changes", "settings"),
    [
        ("two", "llama", {"num_attention_heads": 4, "num_key_value_heads": 2}, {"micro_batch_tokens": 4096}),
        ("two", "qwen3_moe", {}, LEAN | {"loss": "grpo"}),
        ("four", "llama", {}, {"sharding": "full", "loss": "gspo"}),
        ("four", "qwen3_moe", {}, {"sharding": "hybrid"}),
        ("four", "llama", {"num_attention_heads": 4}, LEAN | {"sharding": "hybrid", "context_parallel": 4}),
    ],
)
def test_the_loss_and_the_gradient_are_the_naive_ones_and_the_metrics_one_ranks(
    request, tmp_path, ranks, kind, changes, settings
):
    model = naive.load(families.save(tmp_path, kind, **changes))
    one_token = [[sample([5], [6], naive.logprobs(model, [5], [6], TEMPERATURE).tolist(), advantage=1)]]
    batches = [make_groups(model) + with_lengths(model, [101, 1]), one_token]
    settings = {"micro_batch_tokens": 60} | settings
    results = in_teams(request.getfixturevalue(ranks), tmp_path, settings, gradients_of, batches)
    of_one_rank = alone(tmp_path, settings, gradients_of, batches)
    for groups, (metrics, gradients), (expected, _) in zip(batches, results, of_one_rank, strict=True):
        model.zero_grad()
        loss = getattr(naive, f"{settings.get('loss', 'dapo')}_loss")(model, groups, TEMPERATURE)
        loss.backward()
        assert_close(gradients, naive.gradients(model))
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
        if ranks == "four":  # two teams make other micro-batches, which share fewer prefixes
            del metrics["flops"], expected["flops"]
        assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_long_episode_with_sinks_and_a_window_attends_in_strips(two, tmp_path):
    """The sinks are weights that FSDP gathers, and that a strip needs again in the backward pass."""
    model = naive.load(families.save(tmp_path, "gpt_oss", max_position_embeddings=2048))
    groups = with_lengths(model, [1151, 10])
    [(_, gradients)] = in_teams(two, tmp_path, LEAN, gradients_of, [groups])
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_close(gradients, naive.gradients(model))


def test_gspo_has_one_ratio_for_an_episode_whose_rows_are_in_several_teams(four, tiny_model):
    model = naive.load(tiny_model)
    episodes = episodes_of_several_rows(model)
    groups = [episodes[0] + episodes[1], episodes[2] + episodes[3]]
    settings = {"loss": "gspo", "clip_low": 0.1, "clip_high": 0.1, "micro_batch_tokens": 1, "sharding": "full"}
    [(_, gradients)] = in_teams(four, tiny_model, settings, gradients_of, [groups])
    naive.gspo_loss_of_episodes(model, episodes, TEMPERATURE, 0.9, 1.1).backward()
    assert_close(gradients, naive.gradients(model))


def test_only_the_allowed_tokens_count(two, tiny_model):
    model = naive.load(tiny_model)
    played = Played(model)
    [(metrics, gradients)] = in_teams(two, tiny_model, {}, gradients_of, [played.groups])
    played.loss(model).backward()
    assert_close(gradients, naive.gradients(model))
    assert metrics["entropy"] == pytest.approx(played.entropy(model), rel=1e-4)


def two_steps(learner, groups):
    for _ in range(2):
        learner.backward(groups)
        metrics = learner.update()
    return metrics


OWN_OBJECTIVE = """
def by_neighbours(tokens):
    return -tokens.advantages * tokens.logprobs * tokens.logprobs.roll(1), {"first": tokens.episodes == 0}
"""


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)])
def test_a_reference_a_teacher_and_a_users_objective_give_one_ranks_steps(two, tiny_model, tmp_path, lora):
    """`drift` is the check of the update."""
    (tmp_path / "own.py").write_text(OWN_OBJECTIVE)
    teacher = tiny.save(tmp_path / "teacher", seed=1, num_attention_heads=4)
    settings = KL_STEPS | {"teacher": teacher, "lora": lora, "loss": f"{tmp_path / 'own.py'}:by_neighbours"}
    groups = make_groups(naive.load(tiny_model))
    expected = alone(tiny_model, settings, two_steps, groups)
    assert {"kl", "teacher_kl", "drift", "loss_first"} < expected.keys()
    assert in_teams(two, tiny_model, settings, two_steps, groups) == pytest.approx(expected, rel=2e-3, abs=1e-5)


def warm_step(learner, groups):
    trainer = SupervisedTrainer(learner.learner, WarmStartConfig(from_answers=True), peak_lr=1e-3)
    return trainer.backward(groups), learner.ranks.all(learner.gradients)


def test_a_warm_start_has_the_naive_gradient(two, tiny_model):
    model = naive.load(tiny_model)
    turns = [([5, 6, 7], [8, 9]), ([5, 6], [3, 4, 5, 6])]
    rows = [
        TrainingSample(seen + said, [False] * len(seen) + [True] * len(said), temperature=1.0) for seen, said in turns
    ]
    metrics, gradients = in_teams(two, tiny_model, {}, warm_step, [rows])
    loss = naive.cross_entropy(model, turns)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_close(gradients, naive.gradients(model))


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_images_and_a_trained_tower_give_one_ranks_gradient(two, tmp_path, kind):
    folder = vision.save(tmp_path / "model", kind)
    _, prompts = prompts_of(folder, tmp_path)
    groups = [[sample(prompt.token_ids, [20, 30 + n, 40], [-8.0] * 3, 1 - n) for n in (0, 2)] for prompt in prompts]
    groups = [
        [replace(one, media=prompt.media) for one in group] for group, prompt in zip(groups, prompts, strict=True)
    ]
    work = folder, {"loss": "cispo"}, gradients_of, [groups]
    [(_, expected)] = alone(*work, vision=VisionConfig(train=True))
    [(_, gradients)] = in_teams(two, *work, vision=VisionConfig(train=True))
    assert_close(gradients, expected, 1e-4)


def step_between_checkpoints(learner, groups, start, end):
    if start:
        learner.restore(start)
    learner.backward(groups)
    learner.update()
    learner.ranks.all(learner.learner._save_on_rank, end, False)  # these ranks have no thread for the disk
    return weights_of(learner)


def test_a_checkpoint_resumes_under_other_layouts(two, four, tiny_model, tmp_path):
    model = naive.load(tiny_model)
    groups = make_groups(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    layouts = [partial(in_teams, four), alone, partial(in_teams, two)]
    for step, train in enumerate(layouts):
        folders = (tmp_path / str(step) if step else None, tmp_path / str(step + 1))
        weights = train(tiny_model, {"lr": 1e-3, "sharding": "full"}, step_between_checkpoints, groups, *folders)
        naive.dapo_loss(model, groups, TEMPERATURE).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    ours, theirs, start = (
        flat(dict(sorted(named.items())))
        for named in (weights, model.state_dict(), naive.load(tiny_model).state_dict())
    )
    assert (ours - theirs).norm() < 5e-3 * (theirs - start).norm()


def steps_that_run_out(learner, groups, products_by_rank):
    results = []
    for products in products_by_rank:
        learner._passes.memory = MemorySettings(40, learner.settings.config.activation_checkpointing)
        learner.ranks.each(learner.fail_at, [(product,) for product in products])
        learner.backward(groups)
        results.append((learner.ranks.all(learner.has_failed), learner.ranks.all(learner.gradients)))
    return results


NEVER = 10**6


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="this torch can't repeat a sharded step")
@pytest.mark.parametrize(
    ("ranks", "settings", "products"),
    [
        ("two", {"kl_coef": 0.1}, [(5, NEVER), (NEVER, 15), (36, 36), (NEVER, 50), (66, 41)]),
        (
            "four",
            {"activation_checkpointing": True, "sharding": "hybrid"},
            [(NEVER, 9, 30, NEVER), (100, *[NEVER] * 3)],
        ),
    ],
)
def test_the_ranks_agree_wherever_some_of_them_run_out_of_memory(request, tiny_model, ranks, settings, products):
    model = naive.load(tiny_model)
    groups = with_lengths(model, [15, 14, 13, 12] * len(products[0][::2]))
    results = in_teams(request.getfixturevalue(ranks), tiny_model, settings, steps_that_run_out, groups, products)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()  # at the start, the KL term has no gradient
    for has_failed, gradients in results:
        assert has_failed
        assert_close(gradients, naive.gradients(model))


def test_the_activations_fall_by_two_fifths_or_more_as_the_estimate_says(two, tmp_path):
    families.save(tmp_path, "llama", num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=2048)
    whole, shared = (context_memory.measure(two, str(tmp_path), 1200, 1, False, team) for team in (1, 2))
    assert shared["activations"] < 0.6 * whole["activations"]
    assert shared["estimated activations"] == pytest.approx(shared["activations"], rel=0.15)
