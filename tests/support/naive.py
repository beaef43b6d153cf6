"""The maths, one sequence at a time, on transformers' plain attention. It shares no code with the product."""

import torch
import transformers


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def distributions(model, prompt, completion, temperature=1.0):
    logits = model(torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits.float() / temperature, dim=-1)


def logprobs(model, prompt, completion, temperature=1.0):
    return distributions(model, prompt, completion, temperature)[range(len(completion)), completion]


@torch.no_grad()
def gap(model, prompt, episodes, temperature=1.0):
    gaps = [(logprobs(model, prompt, e.token_ids, temperature) - torch.tensor(e.logprobs)).abs() for e in episodes]
    return torch.cat(gaps).mean().item()


def dapo_loss(model, groups, temperature=1.0, reference=None, kl_coef=0.0):
    terms = []
    for group in groups:
        for episode in group.trainable:
            now = logprobs(model, group.prompt.token_ids, episode.token_ids, temperature)
            ratio = torch.exp(now - torch.tensor(episode.logprobs))
            objective = torch.minimum(ratio * episode.advantage, ratio.clamp(0.8, 1.28) * episode.advantage)
            if reference:
                quotient = torch.exp(logprobs(reference, group.prompt.token_ids, episode.token_ids, temperature) - now)
                objective = objective - kl_coef * (quotient - torch.log(quotient) - 1)
            terms.append(objective[torch.tensor(episode.mask)])
    return -torch.cat(terms).mean()
