"""Lists every warning as a row: a series, a test of a share or a trend, a cause and a cure.

There is a table for each kind of subject. Where rows have the same name, the first that holds gives the warning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from grpo.monitor.metrics import is_empty, is_repeating
from grpo.monitor.subjects import MixSubject, RewardSubject, RunSubject, ScoreSubject, TaskSubject
from grpo.monitor.trends import LONG, RECENT, SHORT, Above, Falls, History, Rises, Trend
from grpo.storage.lines import Line
from grpo.types import Episode, Group

Subject = TypeVar("Subject", bound=History)


@dataclass(frozen=True)
class Diagnosis(Generic[Subject]):
    """Says how one fault shows in a series, and what to tell the user.

    The name, the cause and the cure are templates. They may quote the subject as `it`, and the test's evidence as
    `now`, `then` and `steps`.
    """

    name: str
    series: str
    test: Above | Trend
    cause: str
    cure: str
    only_if: Callable[[Subject], bool] = lambda _: True
    kind: str = ""  # warnings of one kind are shown together; by default it is the name
    is_found_in: Callable[[Group], bool] = lambda _: True  # a warning leads only to such groups
    shows_in: Callable[[Subject, Episode], float] = lambda _, __: 0  # the higher, the better an episode shows it


def _with_an_episode_that(holds: Callable[[Episode], object]) -> Callable[[Group], bool]:
    return lambda group: any(map(holds, group.episodes))


def _is_flat(group: Group) -> bool:
    return group.is_flat


def _the_start(steps: int) -> Callable[[History], list[Line]]:
    return lambda history: history.first(steps)


def _the_oldest_steps_remembered(history: History) -> list[Line]:
    return history.latest()[:_LENGTH_STEPS]


def _the_steps_before_the_last(history: History) -> list[Line]:
    return history.latest(RECENT)[:-1]


def _its_peak(history: History) -> list[Line]:
    return history.peak


_EVERY_STEP = 0.99  # as a share of at most RECENT steps
_LENGTH_STEPS = 3  # few, as a length can run away within five steps
# Rounding alone gives 0.02 to 0.04 in bfloat16; a stale output layer has given 0.16.
_ON_POLICY_GAP = 0.1
_OFF_POLICY_GAP = 0.5

_HAS_DOUBLED = Rises(_the_start(_LENGTH_STEPS), times=2, plus=8)
_MOSTLY_FLAT = Above(0.75, RECENT, after=LONG)
_FALLS_SHORT = Above(0, RECENT, after=1)
_ALWAYS = Above(_EVERY_STEP, RECENT, after=LONG)

_TRUNCATION_CURE = (
    "If they need the room, raise rollout.max_new_tokens (or the limit that the log names); if they ramble, set "
    "rollout.truncated=penalize."
)
_RUNAWAY_CURE = "See that no reward pays for length alone; add the reward length_penalty, or lower learner.lr."
_CONSTANT_CAUSE = "The reward {it.name} {it.sameness}, so it teaches nothing."
_FLAT_CAUSE = "{now:.0%} of the groups are flat: their completions all get one reward, and teach nothing."
_FLAT_CURE = (
    "If their reward is high, use harder prompts; if low, easier ones, partial credit, or a larger rollout.group_size."
)
_STARVED_CAUSE = (
    "It can't have its weight: {it.trained:.0f} of its groups were trained on where {it.due:.0f} were due, as "
    "{it.dropped:.0f} were dropped ({it.flat_share:.0%} flat)."
)
_GROWING_GAP_CAUSE = (
    "The log-probability gap between generator and learner has grown from {then:.3f} to {now:.3f}, which often comes "
    "before a collapse."
)
_GROWING_GAP_CURE = "Lower learner.lr or rollout.max_staleness, or try model.dtype=float32."

OF_A_TASK: list[Diagnosis[TaskSubject]] = [
    Diagnosis(
        name="errors",
        series="penalized_share",
        test=Above(0.25, LONG),
        cause="The agent or the environment fails on {now:.0%} of the episodes, which are penalised.",
        cure="Read their `error`. If the model's answer is not to blame, mend the code or raise its `timeout`.",
        is_found_in=_with_an_episode_that(lambda episode: episode.is_penalized),
    ),
    Diagnosis(
        name="truncation",
        series="truncated_share",
        test=Rises(_the_start(SHORT), plus=0.25),
        cause="{now:.0%} of the completions are cut short, up from {then:.0%} at the start.",
        cure=_TRUNCATION_CURE,
        is_found_in=_with_an_episode_that(lambda episode: episode.cut_by),
    ),
    Diagnosis(
        name="truncation",
        series="truncated_share",
        test=Above(0.95, SHORT),
        cause="{now:.0%} of the completions are cut short.",
        cure=_TRUNCATION_CURE,
        is_found_in=_with_an_episode_that(lambda episode: episode.cut_by),
    ),
    Diagnosis(
        name="repetition",
        series="repeating_share",
        test=Above(0.3, SHORT),
        cause="{now:.0%} of the completions end in a loop.",
        cure="See that no reward pays for that; set rollout.truncated=penalize, and raise rollout.temperature or "
        "learner.kl_coef.",
        is_found_in=_with_an_episode_that(is_repeating),
    ),
    Diagnosis(
        name="length_collapse",
        series="empty_share",
        test=Above(0.5, SHORT),
        cause="{now:.0%} of the completions are empty.",
        cure="See that saying nothing earns less than trying: lower the weight of any penalty, and check the chat "
        "template with `grpo check`.",
        is_found_in=_with_an_episode_that(is_empty),
    ),
    Diagnosis(
        name="length_collapse",
        series="completion_tokens",
        test=Falls(_the_start(_LENGTH_STEPS), times=1 / 4),
        only_if=lambda task: not task.earns_more,
        cause="Completions have shrunk from {then:,.0f} to {now:,.0f} tokens, and earn no more.",
        cure="Lower the weight of any penalty, or learner.lr.",
        shows_in=lambda _, episode: -episode.sampled_tokens,
    ),
    Diagnosis(
        name="length_runaway",
        series="completion_tokens",
        test=_HAS_DOUBLED,
        only_if=lambda task: not task.earns_more,
        cause="Completions have grown from {then:,.0f} to {now:,.0f} tokens, and earn no more.",
        cure=_RUNAWAY_CURE,
        shows_in=lambda _, episode: episode.sampled_tokens,
    ),
    # Answers may well grow longer as they get better, but not this fast. A return to their first length is harmless.
    Diagnosis(
        name="length_runaway",
        series="completion_tokens",
        test=Rises(_the_oldest_steps_remembered, times=3, plus=8),
        only_if=lambda task: _HAS_DOUBLED(task, "completion_tokens") is not None,
        cause="Completions have grown from {then:,.0f} to {now:,.0f} tokens.",
        cure=_RUNAWAY_CURE,
        shows_in=lambda _, episode: episode.sampled_tokens,
    ),
    Diagnosis(
        name="mastered",
        series="flat_share",
        test=Above(0.95, LONG),
        only_if=lambda task: task.is_mastered,
        cause="The prompts are mastered: the mean reward is {it.reward:.3g}, the best is {it.best_reward:.3g}, and "
        "{now:.0%} of the groups are flat.",
        cure="Stop here, or add harder prompts. If that is too good to be true, check the rewards.",
        is_found_in=_is_flat,
    ),
]

OF_A_REWARD_IN_A_TASK: list[Diagnosis[RewardSubject]] = [
    Diagnosis(
        name="constant_reward",
        series="is_constant",
        test=Above(_EVERY_STEP, LONG),
        only_if=lambda reward: reward.should_vary and min(reward.scores) > 0,
        cause=_CONSTANT_CAUSE,
        cure="Try it with `grpo check`. If every answer deserves that, it does no harm, and can be removed.",
    ),
    Diagnosis(
        name="constant_reward",
        series="is_constant",
        test=Above(_EVERY_STEP, LONG),
        only_if=lambda reward: reward.should_vary,
        cause=_CONSTANT_CAUSE,
        cure="Try it with `grpo check`. If the model never gets that far, give partial credit, easier prompts or a "
        "warm start.",
    ),
    Diagnosis(
        name="reward_conflict",
        series="score",
        test=Falls(_its_peak, times=2 / 3, beyond_noise=True),
        only_if=lambda reward: reward.peak_score > 0 and reward.rival is not None,
        cause="The reward {it.rival.name} has risen from {it.rival.then:.3g} to {it.rival.now:.3g}, while {it.name} "
        "has fallen from {then:.3g} to {now:.3g}.",
        cure="The model may be gaming {it.rival.name}: lower its weight, or pay it only where {it.name} is earned too.",
        shows_in=RewardSubject.lead_of_the_rival,
    ),
]

OF_THE_RUN: list[Diagnosis[RunSubject]] = [
    Diagnosis(
        name="logprob_gap",
        series="on_policy_gap",
        test=Above(_ON_POLICY_GAP, steps=1),
        cause="LOG-PROBABILITY GAP of {now:.2f} between generator and learner on the same weights, where under 0.06 "
        "is usual.",
        cure="The gradient is built on wrong numbers: check that the server runs model.name unquantized, and try "
        "model.dtype=float32.",
    ),
    Diagnosis(
        name="logprob_gap",
        series="logprob_gap",
        test=Rises(_the_steps_before_the_last, times=3, limit=_OFF_POLICY_GAP, steps=1, after=2),
        cause="LOG-PROBABILITY GAP of {now:.2f} between generator and learner.",
        cure="The policy has moved far since these episodes were sampled: lower learner.lr or rollout.max_staleness.",
    ),
    Diagnosis(
        name="logprob_gap",
        series="logprob_gap",
        test=Rises(_the_start(LONG), times=3, limit=_ON_POLICY_GAP, steps=RECENT, after=LONG + RECENT),
        cause=_GROWING_GAP_CAUSE,
        cure=_GROWING_GAP_CURE,
    ),
    Diagnosis(
        name="logprob_gap",
        series="logprob_gap",
        test=Rises(_the_start(LONG), times=1.5, limit=_OFF_POLICY_GAP, steps=RECENT, after=LONG + RECENT),
        cause=_GROWING_GAP_CAUSE,
        cure=_GROWING_GAP_CURE,
    ),
    Diagnosis(
        name="entropy",
        series="entropy",
        test=Falls(_the_start(LONG), times=1 / 10, limit=0.2, steps=RECENT, after=LONG + RECENT),
        only_if=lambda run: not run.is_nearly_solved,
        cause="Entropy has collapsed from {then:.2f} to {now:.3f}: the model hardly explores any more.",
        cure="Unless the task is solved, lower learner.lr, or raise learner.clip_high, learner.kl_coef or "
        "rollout.temperature.",
    ),
    Diagnosis(
        name="flat_groups",
        series="has_no_gradient",
        test=_ALWAYS,
        only_if=lambda run: not run.is_nearly_solved,
        cause="The last {steps} steps had no gradient: in each group, every reward was the same.",
        cure="Check `rewards` against episodes/, or set rollout.drop_flat_groups=true.",
        is_found_in=_is_flat,
    ),
    Diagnosis(
        name="flat_groups",
        series="flat_share",
        test=_MOSTLY_FLAT,
        only_if=lambda run: not run.is_nearly_solved and not run.has_teacher,
        cause=_FLAT_CAUSE,
        cure=_FLAT_CURE,
        is_found_in=_is_flat,
    ),
]

# A reward may be for only some of the tasks, so it is silent only if it is silent in all of them.
OF_A_REWARD_IN_THE_RUN: list[Diagnosis[History]] = [
    Diagnosis(
        name="silent_reward",
        series="is_silent",
        test=_ALWAYS,
        cause="The reward {it.name} has given only None for {steps} steps, so the others alone are trained on.",
        cure="Check that the rows have what it needs, such as a gold value that it can read (data.answer).",
    ),
]

OF_A_PLACE_IN_THE_MIX: list[Diagnosis[MixSubject]] = [
    Diagnosis(
        name="task {it.name}",
        kind="flat_groups",
        series="shortfall",
        test=_FALLS_SHORT,
        only_if=lambda task: task.is_mostly_dropped and task.flat_share > 0.5,
        cause=_STARVED_CAUSE,
        cure=_FLAT_CURE,
        is_found_in=_is_flat,
    ),
    Diagnosis(
        name="task {it.name}",
        kind="dropped_groups",
        series="shortfall",
        test=_FALLS_SHORT,
        only_if=lambda task: task.is_mostly_dropped,
        cause=_STARVED_CAUSE,
        cure="Read its episodes, and mend or remove it.",
        is_found_in=lambda group: not group.trainable,
    ),
    Diagnosis(
        name="task {it.name}",
        kind="flat_groups",
        series="flat_share",
        test=Above(_MOSTLY_FLAT.limit, RECENT, after=SHORT),
        only_if=lambda task: task.has_enough_groups and task.needs_a_signal,
        cause=_FLAT_CAUSE,
        cure=_FLAT_CURE,
        is_found_in=_is_flat,
    ),
]

OF_AN_EVALUATION: list[Diagnosis[ScoreSubject]] = [
    Diagnosis(
        name="evaluation",
        series="score",
        test=Falls(_its_peak, beyond_noise=True, steps=1, after=2),
        only_if=lambda score: score.gain is not None,
        cause="Since step {it.best_step} {it.gain.name} has risen in training from {it.gain.then:.3f} to "
        "{it.gain.now:.3f}, while on the set {it.set_name} {it.name} has fallen from {then:.3f} to {now:.3f}.",
        cure="The model may be gaming a reward or learning the prompts by heart: mend the reward, add data, or raise "
        "learner.kl_coef.",
        shows_in=lambda _, episode: episode.reward or 0,
    ),
]
