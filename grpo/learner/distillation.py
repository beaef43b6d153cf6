"""Turns a teacher's log-probabilities into advantages. This is on-policy distillation (Agarwal et al., 2024).

A token's advantage is the teacher's log-probability less the policy's. In expectation, following that lowers the
reverse KL divergence from the teacher at each place that the policy visits.
"""

from dataclasses import replace
from statistics import fmean

from grpo.errors import InputError
from grpo.learner.learner import Learner
from grpo.learner.packing import Samples
from grpo.model.source import Source
from grpo.types import TrainingSample


def open_teacher(name: str, policy: Source, context: int) -> Source:
    """Reads the teacher's config and tokenizer, and refuses one that could not score the policy's samples."""
    try:
        teacher = policy.open_teacher(name)
        teacher.check_context(context)
    except InputError as error:
        raise InputError(str(error).replace("model.name:", "teacher.name:", 1)) from error
    theirs = teacher.tokenizer.get_vocab()
    different = [(number, text) for text, number in policy.tokenizer.get_vocab().items() if theirs.get(text) != number]
    if different:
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


def with_teacher_logprobs(groups: list[Samples], learner: Learner) -> list[Samples]:
    """Has the local teacher score the samples. It does so at temperature 1, as a served teacher would."""
    at_one = [[replace(sample, temperature=1.0) for sample in group] for group in groups]
    scored = learner.score(at_one, "teacher_logprobs", model="teacher")
    return [
        [replace(sample, arrays=scored_sample.arrays) for sample, scored_sample in zip(group, of_group, strict=True)]
        for group, of_group in zip(groups, scored, strict=True)
    ]


def with_advantages(groups: list[Samples], weight: float) -> list[Samples]:
    """Adds the teacher's term to each trained token's advantage."""

    def with_term(sample: TrainingSample) -> TrainingSample:
        pairs = zip(sample.trained("advantages"), _gaps(sample), strict=True)
        return sample.with_array("advantages", [advantage - weight * gap for advantage, gap in pairs])

    return [[with_term(sample) for sample in group] for group in groups]


def divergence(groups: list[Samples]) -> float:
    """Returns the mean estimate of the reverse KL divergence from the teacher."""
    return fmean(gap for group in groups for sample in group for gap in _gaps(sample))


def _gaps(sample: TrainingSample) -> list[float]:
    pairs = zip(sample.trained("logprobs"), sample.trained("teacher_logprobs"), strict=True)
    return [of_the_policy - of_the_teacher for of_the_policy, of_the_teacher in pairs]
