"""Samples some groups of a task with the starting model, and times the sampling."""

import random
import time
from dataclasses import dataclass, replace
from statistics import fmean

from grpo.config.root import Config
from grpo.generator.protocol import Generator
from grpo.rollout.task import RolloutRequest, Task
from grpo.supervisor import Supervisor
from grpo.types import EVALUATION_EPOCH, Episode, Group, PromptRef

FIRST_GROUPS = 4
SECONDS_FOR_A_TASK = 60  # a round that has begun is finished all the same
_ENOUGH_GROUPS = 32
_ENOUGH_ROUNDS = 3


@dataclass(frozen=True)
class Round:
    """Says how many groups were sampled at once, and how long that took."""

    width: int
    seconds: float


@dataclass(frozen=True)
class Sample:
    """Holds the scored groups that were sampled for one task."""

    task: Task
    groups: list[Group]
    rounds: list[Round]

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]

    @property
    def signal(self) -> float:
        """Returns the share of the groups in which some episode has an advantage."""
        return fmean(any(episode.advantage for episode in group.episodes) for group in self.groups)

    @property
    def sampling_seconds(self) -> list[float]:
        """Returns the time for a group in each of the widest rounds."""
        rounds = self.rounds[1:] or self.rounds  # the first round also warms the generator up
        widest = max(one.width for one in rounds)
        return [one.seconds / one.width for one in rounds if one.width == widest]


async def take_sample(task: Task, generator: Generator, config: Config, supervisor: Supervisor) -> Sample:
    """Samples in rounds, each as wide as the run's own if the time allows.

    Before a warm start every episode may fail, so it then samples as the run's evaluation of that model does.
    """
    is_before_a_warm_start = config.warm_start is not None
    most_at_once = config.max_groups_in_flight
    usable_ids = task.prompts.usable_ids
    prompt_ids = random.Random(0).sample(usable_ids, min(len(usable_ids), _ENOUGH_GROUPS + 2 * most_at_once))
    groups: list[Group] = []
    rounds: list[Round] = []
    width = min(FIRST_GROUPS, most_at_once)
    while width:
        began = time.monotonic()
        numbers = range(len(groups), len(groups) + width)
        requests = [_request(task, prompt_ids, number, is_before_a_warm_start) for number in numbers]
        groups += await _roll_out(task, requests, generator, supervisor)
        rounds.append(Round(width, time.monotonic() - began))
        width = _next_width(rounds, most_at_once)
    if not is_before_a_warm_start:
        task.scorer.check_each_has_worked()
    return Sample(task, groups, rounds)


def _request(task: Task, prompt_ids: list[int], number: int, as_an_evaluation: bool) -> RolloutRequest:
    epoch, index = divmod(number, len(prompt_ids))
    ref = PromptRef(epoch, prompt_ids[index], task=task.name)
    if as_an_evaluation:  # the attempt gives a prompt that comes again another seed
        ref = replace(ref, epoch=EVALUATION_EPOCH, attempt=epoch)
    return RolloutRequest(number, ref, 0)


async def _roll_out(
    task: Task, requests: list[RolloutRequest], generator: Generator, supervisor: Supervisor
) -> list[Group]:
    prompts = await task.tokenize(requests)
    rollouts = [
        supervisor.spawn("rollout", task.roll_out(request, prompt, generator=generator))
        for request, prompt in zip(requests, prompts, strict=True)
    ]
    groups = []
    for rollout in rollouts:
        group = await rollout
        await task.compute_advantages(group)
        supervisor.watch.progress()
        groups.append(group)
    return groups


def _next_width(rounds: list[Round], most_at_once: int) -> int:
    """Returns how many groups the next round has, or 0 if the sample is large enough or the time is up."""
    last = rounds[-1]
    seconds_left = SECONDS_FOR_A_TASK - sum(one.seconds for one in rounds)
    is_enough = sum(one.width for one in rounds) >= _ENOUGH_GROUPS and len(rounds) >= _ENOUGH_ROUNDS
    if is_enough or seconds_left < last.seconds:
        return 0
    return min(most_at_once, int(last.width * seconds_left / last.seconds))
