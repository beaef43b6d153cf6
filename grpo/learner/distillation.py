"""Turns a teacher's log-probabilities into advantages. This is on-policy distillation (Agarwal et al., 2024).

A token's advantage is the teacher's log-probability less the policy's. In expectation, following that lowers the
reverse KL divergence from the teacher at each place that the policy visits.
"""

import math
from dataclasses import replace
from statistics import fmean

from grpo.errors import InputError
from grpo.learner.learner import Learner
from grpo.learner.packing import Samples
from grpo.model.source import Source
from grpo.model.vocabulary import impossible_beyond, within
from grpo.types import TrainingSample

_GAP_OF_AN_IMPOSSIBLE_TOKEN = 5.0  # nats: it is discouraged firmly, where the true gap would be infinite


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


def with_teacher_logprobs(groups: list[Samples], learner: Learner, vocabulary: int) -> list[Samples]:
    """Has the local teacher, whose embeddings have this many rows, score each sample at the sample's temperature."""

    def with_scores(sample: TrainingSample, scored: TrainingSample) -> TrainingSample:
        logprobs = impossible_beyond(sample, vocabulary, scored.trained("teacher_logprobs"))
        return sample.with_array("teacher_logprobs", logprobs)

    readable = [[within(sample, vocabulary) for sample in group] for group in groups]
    scored = learner.score(readable, "teacher_logprobs", model="teacher")
    return [list(map(with_scores, group, of_group)) for group, of_group in zip(groups, scored, strict=True)]


def at_sampling_temperature(groups: list[Samples], learner: Learner) -> list[Samples]:
    """Converts a served teacher's log-probabilities, which a server gives only at temperature 1.

    So the policy is scored at temperature 1 too. The two models' difference there, over the temperature, is their
    difference at that temperature, plus a term that is the same for every token at a place. That term is a baseline,
    and leaves the expected gradient as it is.
    """

    def temperature_of(sample: TrainingSample) -> float:
        return sample.temperature or learner.settings.temperature

    def converted(sample: TrainingSample, scored: TrainingSample) -> TrainingSample:
        triples = zip(*map(scored.trained, ("logprobs", "teacher_logprobs", "logprobs_at_one")), strict=True)
        logprobs = [sampled + (teacher - policy) / temperature_of(sample) for sampled, teacher, policy in triples]
        return sample.with_array("teacher_logprobs", logprobs)

    if all(temperature_of(sample) == 1 for group in groups for sample in group):
        return groups
    at_one = [[replace(sample, temperature=1.0) for sample in group] for group in groups]
    scored = learner.score(at_one, "logprobs_at_one")
    return [list(map(converted, group, of_group)) for group, of_group in zip(groups, scored, strict=True)]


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
    gaps = [of_the_policy - of_the_teacher for of_the_policy, of_the_teacher in pairs]
    return [_GAP_OF_AN_IMPOSSIBLE_TOKEN if gap == math.inf else gap for gap in gaps]
