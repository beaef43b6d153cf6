"""Each objective against its paper's formula, in value and gradient."""

from functools import partial

import pytest
import torch

from grpo import InputError
from grpo.learner import objective
from grpo.rollout.advantages import advantages
from tests.learner.test_gradient import TEMPERATURE, assert_same_gradient, make_groups, make_learner, sample
from tests.support import naive


def decoupled(**bounds):
    return lambda model, *rest: naive.decoupled_loss(model, model, *rest, **bounds)


CASES = {
    "grpo": ({"loss": "grpo"}, naive.grpo_loss),
    "dapo": ({"loss": "dapo"}, naive.dapo_loss),
    "dapo without the dual clip": ({"dual_clip": None}, partial(naive.dapo_loss, dual_clip=None)),
    "dapo with a tight dual clip": ({"dual_clip": 1.5}, partial(naive.dapo_loss, dual_clip=1.5)),
    "dr_grpo": ({"loss": "dr_grpo"}, naive.dr_grpo_loss),
    "gspo": ({"loss": "gspo"}, naive.gspo_loss),
    "cispo": ({"loss": "cispo"}, naive.cispo_loss),
    "truncated importance sampling": ({"importance_cap": 2}, partial(naive.truncated_importance_loss, cap=2)),
    "masked importance sampling": ({"importance_mask": [0.5, 5]}, decoupled(mask=(0.5, 5))),
    "masked and truncated": ({"importance_mask": [0.5, 5], "importance_cap": 2}, decoupled(mask=(0.5, 5), cap=2)),
}


@pytest.mark.parametrize("micro_batch_tokens", [25, 4096])
@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_are_the_papers(tiny_model, case, micro_batch_tokens):
    settings, formula = CASES[case]
    model = naive.load(tiny_model)
    groups = make_groups(model, noise=1.2)
    learner = make_learner(tiny_model, micro_batch_tokens=micro_batch_tokens, **settings)
    metrics = learner.backward(groups)
    (loss := formula(model, groups, TEMPERATURE)).backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    shares = [metrics[name] for name in ("capped_share", "masked_share") if name in metrics]
    assert all(0 < share < 1 for share in shares or [metrics["clip_share"]])  # so both sides of a bound were compared
    assert_same_gradient(learner, model)


def test_unscaled_advantages():
    assert advantages([0, 0, 0, 2], scaled=False) == [-0.5, -0.5, -0.5, 1.5]


def test_an_objective_from_a_file_sees_every_token_and_reports_its_metrics(tiny_model, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def loss(tokens):\n"
        "    return -(tokens.advantages + 1) * tokens.logprobs, {'reward': tokens.episode_mean(tokens.advantages)}\n"
    )
    model = naive.load(tiny_model)
    groups, learner = make_groups(model), make_learner(tiny_model, loss=f"{file}:loss", normalization="episode")
    metrics = learner.backward(groups)
    episodes = list(naive._episodes(model, groups, TEMPERATURE))
    (sum(-(advantage + 1) * now.mean() for now, _, advantage, *_ in episodes) / len(episodes)).backward()
    assert_same_gradient(learner, model)
    mean = sum(advantage * len(now) for now, _, advantage, *_ in episodes) / metrics["trained_tokens"]
    assert metrics["loss_reward"] == pytest.approx(mean, abs=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tokens.logprobs.sum()", "a loss for each token"),
        ("tokens.advantages", "computed from tokens.logprobs"),
        ("tokens.logprob", "raised AttributeError"),
    ],
)
def test_a_mistake_in_an_objective_shows_at_once(tmp_path, body, message):
    (file := tmp_path / "mine.py").write_text(f"def loss(tokens): return {body}")
    with pytest.raises(InputError, match=f"learner.loss: .*{message}"):
        objective.find(f"{file}:loss")


def sampled_in_bfloat16(folder, policy_version, shift=0.0):
    """The generator rounds otherwise than the learner does: it has another attention kernel, and no packs."""
    model, chance = naive.load(folder, torch.bfloat16), torch.Generator().manual_seed(policy_version)
    rows = torch.randint(4, 260, (16, 40), generator=chance).tolist()
    logprobs = [(naive.logprobs(model, row[:8], row[8:], TEMPERATURE) - shift).tolist() for row in rows]
    return [
        [sample(r[:8], r[8:], p, (-1) ** n, None, policy_version)]
        for n, (r, p) in enumerate(zip(rows, logprobs, strict=True))
    ]


def test_gspo_clips_the_policys_change_and_not_rounding(tiny_model):
    learner = make_learner(tiny_model, torch.bfloat16, loss="gspo", lr=1e-12)
    on_policy = learner.backward(sampled_in_bfloat16(tiny_model, 0))
    assert on_policy["logprob_gap"] > 10 * 4e-4  # the clip's range
    assert on_policy["clip_share"] == 0
    learner.update()  # which changes nothing at this rate
    assert learner.backward(sampled_in_bfloat16(tiny_model, 0))["clip_share"] == 0
    assert learner.backward(sampled_in_bfloat16(tiny_model, 0, shift=0.05))["clip_share"] == 0.5
