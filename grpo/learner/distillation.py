"""Turns a teacher's log-probabilities into advantages. This is on-policy distillation (Agarwal et al., 2024).

A token's advantage is the teacher's log-probability less the policy's. In expectation, following that lowers the
reverse KL divergence from the teacher at each place that the policy visits.
"""

import math

from grpo.errors import InputError
from grpo.model.source import Source
from grpo.types import TrainingSample


def open_teacher(name: str, policy: Source, context: int) -> Source:
    try:
        teacher = Source.open(name, vision=policy.vision.settings.model_copy(update={"train": False}))
        teacher.vision.is_expected = False
        if policy.vision.is_expected:
            teacher.expect_images()
        teacher.check_context(context)
    except InputError as error:
        raise InputError(str(error).replace("model.name:", "teacher.name:", 1)) from error
    theirs = teacher.tokenizer.get_vocab()
    if different := [
        (number, text) for text, number in policy.tokenizer.get_vocab().items() if theirs.get(text) != number
    ]:
        number, text = min(different)
        raise InputError(
            f"teacher.name: {name} has another vocabulary than {policy.name}: {len(different):,} tokens differ, "
            f"such as {text!r}, which is not its token {number}. Name a model of the policy's family."
        )
    if teacher.context and teacher.context < context:
        raise InputError(
            f"teacher.name: {name} takes {teacher.context:,} tokens, and an episode may have {context:,}. "
            "Set data.max_prompt_tokens and rollout.max_new_tokens to less."
        )
    return teacher


def add_advantages(samples: list[TrainingSample], weight: float) -> float:
    """Adds the teacher's term to each sampled token's advantage. Returns the mean estimate of the divergence."""
    gaps = []
    for sample in samples:
        places = [place for place, is_sampled in enumerate(sample.loss_mask) if is_sampled]
        for place, logprob in zip(places, sample.teacher_logprobs, strict=True):
            gaps.append(sample.logprobs[place] - logprob)
            sample.advantages[place] -= weight * gaps[-1]
    return math.fsum(gaps) / len(gaps)
