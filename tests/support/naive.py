"""The maths, one sequence at a time, on transformers' plain attention. It shares no code with the product."""

import math

import torch
import transformers


def load(folder, dtype=torch.float32):
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def distributions(model, prompt, completion, temperature=1.0):
    logits = model(torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits.float() / temperature, dim=-1)


def logprobs(model, prompt, completion, temperature=1.0):
    return distributions(model, prompt, completion, temperature)[range(len(completion)), completion]


def logprobs_among(model, prompt, completion, allowed, temperature=1.0):
    rows = distributions(model, prompt, completion, temperature)
    places = zip(rows, completion, allowed, strict=True)
    return torch.stack([row[token] - row[sorted(tokens)].exp().sum().log() for row, token, tokens in places])


def likeliest(probabilities, among, top_k, top_p):
    """Holtzman et al., 2020: of the top k tokens, the fewest that have top_p of their probability."""
    ranked = sorted(among, key=lambda token: -probabilities[token])[:top_k]
    wanted = top_p * sum(probabilities[token] for token in ranked)
    kept = set()
    for token in ranked:
        if top_p == 1 or sum(probabilities[one] for one in kept) < wanted:
            kept.add(token)
    return kept


@torch.no_grad()
def gap(model, prompt, episodes, temperature=1.0):
    gaps = [(logprobs(model, prompt, e.token_ids, temperature) - torch.tensor(e.logprobs)).abs() for e in episodes]
    return torch.cat(gaps).mean().item()


def dapo_loss(model, groups, temperature=1.0, reference=None, kl_coef=0.0, dual_clip=3.0):
    terms = []
    for now, old, advantage, sample in _episodes(model, groups, temperature):
        objective = _clipped(torch.exp(now - old), advantage, 0.8, 1.28, dual_clip)
        if reference:
            quotient = torch.exp(_trained_logprobs(reference, sample, temperature) - now)
            objective = objective - kl_coef * torch.exp(now - old) * (quotient - torch.log(quotient) - 1)
        terms.append(objective)
    return -torch.cat(terms).mean()


def grpo_loss(model, groups, temperature):
    """Shao et al., 2024: the mean over each output's tokens, then over the outputs."""
    episodes = _episodes(model, groups, temperature)
    return -torch.stack([_clipped(torch.exp(now - old), a, 0.8, 1.2).mean() for now, old, a, *_ in episodes]).mean()


def dr_grpo_loss(model, groups, temperature, max_tokens=512):
    """Liu et al., 2025: a constant in place of each output's length."""
    episodes = _episodes(model, groups, temperature)
    sums = [_clipped(torch.exp(now - old), a, 0.8, 1.2).sum() for now, old, a, *_ in episodes]
    return -torch.stack(sums).mean() / max_tokens


def gspo_loss(model, groups, temperature):
    return gspo_loss_of_episodes(model, [[sample] for samples in groups for sample in samples], temperature)


def gspo_loss_of_episodes(model, episodes, temperature, low=1 - 3e-4, high=1 + 4e-4):
    """Zheng et al., 2025: the ratio of the whole output's likelihood, to the power of 1 over its length."""
    terms = []
    for rows in episodes:
        nows, olds, advantages, _ = zip(*_episodes(model, [rows], temperature), strict=True)
        now, old = torch.cat(nows), torch.cat(olds)
        terms.append(_clipped(torch.exp(now.sum() - old.sum()) ** (1 / len(now)), advantages[0], low, high))
    return -torch.stack(terms).mean()


def cispo_loss(model, groups, temperature, most=5.0):
    """MiniMax, 2025: REINFORCE, with a clipped ratio that passes no gradient."""
    episodes = _episodes(model, groups, temperature)
    return -torch.cat([torch.exp(now - old).clamp(max=most).detach() * a * now for now, old, a, *_ in episodes]).mean()


def truncated_importance_loss(model, groups, temperature, cap):
    """Yao et al., 2025: PPO against the learner's own old policy, times its capped ratio to the sampler's."""
    terms = [
        torch.exp(now.detach() - sampled).clamp(max=cap) * _clipped(torch.exp(now - now.detach()), a, 0.8, 1.28)
        for now, sampled, a, *_ in _episodes(model, groups, temperature)
    ]
    return -torch.cat(terms).mean()


def decoupled_loss(model, proximal, groups, temperature, cap=math.inf, mask=(0, math.inf)):
    """Hilton et al., 2021, and AReaL: PPO against the proximal policy, weighted by its ratio to the sampler's.

    IcePop (Ling Team, 2025) gives a token no weight if that ratio is outside of a range.
    """
    terms = []
    for now, sampled, advantage, sample in _episodes(model, groups, temperature):
        start = _trained_logprobs(proximal, sample, temperature).detach()
        weights = [min(r, cap) if mask[0] <= r <= mask[1] else 0.0 for r in torch.exp(start - sampled).tolist()]
        terms.append(torch.tensor(weights) * _clipped(torch.exp(now - start), advantage, 0.8, 1.28))
    return -torch.cat(terms).mean()


def cross_entropy(model, turns):
    """Each turn is a context and the tokens that follow it."""
    return -torch.cat([logprobs(model, context, tokens) for context, tokens in turns]).mean()


def distillation_loss(model, teacher, groups, temperature, weight):
    """Lu and Thinking Machines Lab, 2025: each token's advantage gains the negative of its reverse KL estimate."""
    terms = []
    for now, old, advantage, sample in _episodes(model, groups, temperature):
        advantages = advantage + weight * (_trained_logprobs(teacher, sample, temperature).detach() - old)
        terms.append(_clipped(torch.exp(now - old), advantages, 0.8, 1.28))
    return -torch.cat(terms).mean()


def _clipped(ratio, advantage, low, high, dual_clip=3.0):
    """PPO's objective. Ye et al., 2020, keep it above `dual_clip` times a negative advantage."""
    advantage = torch.as_tensor(advantage)
    ppo = torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)
    return torch.where(advantage < 0, torch.maximum(ppo, dual_clip * advantage), ppo) if dual_clip else ppo


def _trained_logprobs(model, sample, temperature):
    return logprobs(model, sample.token_ids[:1], sample.token_ids[1:], temperature)[torch.tensor(sample.loss_mask[1:])]


def _episodes(model, groups, temperature):
    """Each sample is a whole episode, with one advantage."""
    for samples in groups:
        for sample in samples:
            old = torch.tensor(sample.arrays["logprobs"])[torch.tensor(sample.loss_mask)]
            yield _trained_logprobs(model, sample, temperature), old, sample.arrays["advantages"][-1], sample
