"""The update is bounded and right when other weights have sampled the tokens."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from grpo.learner import objective
from tests.learner.test_gradient import TEMPERATURE, assert_same_gradient, make_groups, make_learner, sample
from tests.support import naive


@pytest.mark.parametrize(("settings", "loss", "has_gradient"), [({}, 3, False), ({"dual_clip": None}, math.e**8, True)])
def test_a_token_that_has_become_far_likelier_is_bounded_by_default(tiny_model, settings, loss, has_gradient):
    [logprob] = naive.logprobs(naive.load(tiny_model), [5, 6], [7], TEMPERATURE).tolist()
    metrics = make_learner(tiny_model, **settings).backward([[sample([5, 6], [7], [logprob - 8], advantage=-1)]])
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4)
    assert (metrics["grad_norm"] > 0) == has_gradient
    assert metrics["ratio_max"] == pytest.approx(math.e**8, rel=1e-4)


def test_ratio_max_is_the_largest_of_all_micro_batches_and_updates(tiny_model):
    model = naive.load(tiny_model)
    groups = make_groups(model, noise=1.2)
    learner = make_learner(tiny_model, micro_batch_tokens=25, updates_per_step=3, lr=1e-12)
    learner.backward(groups)
    episodes = naive._episodes(model, groups, TEMPERATURE)
    largest = max((now - old).exp().max().item() for now, old, advantage, _ in episodes if advantage)
    assert learner.update()["ratio_max"] == pytest.approx(largest, rel=1e-4)


@pytest.mark.parametrize("staleness", [0.0, 0.7])
def test_the_kl_term_has_the_value_and_the_gradient_of_the_exact_divergence(staleness):
    """The mean is taken over the whole vocabulary, so nothing is left to chance."""
    logits, reference, change = torch.randn(3, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    policy = logits.requires_grad_().log_softmax(0)
    sampler = (logits.detach() + staleness * change).log_softmax(0)
    reference = reference.log_softmax(0)
    exact = (policy.exp() * (policy - reference)).sum()
    estimated = (sampler.exp() * objective.kl_estimate(policy, sampler, reference)).sum()
    torch.testing.assert_close(estimated, exact)
    torch.testing.assert_close(*(torch.autograd.grad(kl, logits, retain_graph=True) for kl in (estimated, exact)))


def test_the_kl_term_bounds_the_ratio_too():
    logprobs = torch.tensor([-1.0], requires_grad=True)
    objective.kl_estimate(logprobs, sampled_logprobs=torch.tensor([-9.0]), reference=torch.tensor([-2.0])).backward()
    assert logprobs.grad.item() == pytest.approx(20)


def episodes_of_several_rows(model):
    """Returns episodes of 3, 1, 2 and 2 rows, whose rows have ratios on different sides of the clip."""
    rows = itertools.chain(*make_groups(model, noise=0.6))
    episodes = []
    for count, advantage in [(3, 1.0), (1, -0.5), (2, -1.0), (2, 0.7)]:
        own = list(itertools.islice(rows, count))
        tokens = sum(sum(row.loss_mask) for row in own) if count > 1 else 0
        own = [row.with_array("advantages", [advantage] * row.trained_tokens) for row in own]
        episodes.append([replace(row, episode_tokens=tokens) for row in own])
    return episodes


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_gspo_has_one_ratio_for_all_rows_of_an_episode(tiny_model, micro_batch_tokens):
    model = naive.load(tiny_model)
    episodes = episodes_of_several_rows(model)
    learner = make_learner(tiny_model, loss="gspo", clip_low=0.1, clip_high=0.1, micro_batch_tokens=micro_batch_tokens)
    metrics = learner.backward([episodes[0] + episodes[1] + episodes[2], episodes[3]])
    (loss := naive.gspo_loss_of_episodes(model, episodes, TEMPERATURE, 0.9, 1.1)).backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradient(learner, model)
