"""Finds what ails one task, from its part of each step's metrics. `grpo check --sample` asks the same of a sample."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from grpo.monitor.metrics import is_empty, is_repeating
from grpo.storage.lines import Line
from grpo.types import Episode, mean

SHORT, LONG = 5, 10  # steps: for what is plain in every batch, and for what must stand out from their noise
_REMEMBERED = 40
_SIGMAS = 3


@dataclass(frozen=True)
class Symptom:
    name: str
    message: str  # the evidence, and then the cure
    shows_in: Callable[[Episode], float] = lambda _: 0  # the higher, the better an episode shows it


class TaskHistory:
    def __init__(self, penalties: Collection[str] = (), is_sample: bool = False) -> None:
        """Takes the rewards that are meant to stay low. Of a sample, a single line is enough to judge by."""
        self._penalties = penalties
        self._short, self._long = (1, 1) if is_sample else (SHORT, LONG)
        self.first: list[Line] = []
        self._lines: deque[Line] = deque(maxlen=_REMEMBERED)
        self._peaks: dict[str, list[Line]] = {}  # each reward's best run of steps
        self._varied: set[str] = set()  # the rewards that have ever told a group's episodes apart
        self._best, self._best_means = -math.inf, dict[str, float]()  # of an episode's sum; of each reward in a step

    @property
    def latest(self) -> list[Line]:
        return list(self._lines)[-self._long :]

    @property
    def is_nearly_solved(self) -> bool:
        """Says whether its groups are flat because they are right, which needs no warning until all of them are."""
        return self._earns(0.7)

    def _earns(self, share: float) -> bool:
        """Says whether the sum is near its best, and each reward too: a bonus for the format alone is no mastery."""
        now = {name: scores(self.latest, name) for name in self._best_means.keys() - {*self._penalties}}
        each = all(fmean(now[name]) >= share * self._best_means[name] > 0 for name in now if now[name])
        return each and _of(self.latest, "reward") >= share * self._best > 0

    def add(self, line: Line) -> None:
        if line.get("completion_tokens") is None:  # the task had no group in this step
            return
        self._lines.append(line)
        self.first += [line] * (len(self.first) < SHORT)
        self._varied |= {name for name, spread in line.get("spreads", {}).items() if spread}
        self._best = max(self._best, line["reward_max"]) if line.get("reward_max") is not None else self._best
        for name in line["rewards"]:
            for score in scores([line], name):
                self._best_means[name] = max(score, self._best_means.get(name, score))
        if len(earlier := list(self._lines)[-SHORT - LONG : -LONG]) == SHORT:
            for name in line["rewards"]:
                if _mean(scores(earlier, name)) > _mean(scores(self._peaks.get(name, []), name), -math.inf):
                    self._peaks[name] = earlier

    def symptoms(self) -> Iterator[Symptom]:
        if len(self._lines) >= self._short:
            yield from self._in_the_completions(list(self._lines)[-self._short :])
        if len(self._lines) >= self._long:
            yield from [mastered] if (mastered := self._mastered()) else self._without_signal()
        if len(self._lines) >= SHORT + LONG:
            yield from self._trends_of_length()
            yield from self._conflicts()

    def _in_the_completions(self, lines: list[Line]) -> Iterator[Symptom]:
        cut, looping, empty = (_of(lines, key) for key in ("truncated_share", "repeating_share", "empty_share"))
        before = _of(self.first, "truncated_share")
        if cut >= 0.95 or (len(self._lines) >= SHORT + LONG and _of(self.latest, "truncated_share") > before + 0.25):
            was = f", up from {before:.0%} at the start" * (cut > before + 0.1)
            yield Symptom(
                "truncation",
                f"{cut:.0%} of the completions are cut short{was}. If they need the room, raise rollout.max_new_tokens "
                "(or the limit that the log names); if they ramble, set rollout.truncated=penalize.",
                lambda episode: bool(episode.cut_by),
            )
        if looping > 0.3:
            yield Symptom(
                "repetition",
                f"{looping:.0%} of the completions end in a loop. See that no reward pays for that; set "
                "rollout.truncated=penalize, and raise rollout.temperature or learner.kl_coef.",
                is_repeating,
            )
        if empty > 0.5:
            yield Symptom(
                "length_collapse",
                f"{empty:.0%} of the completions are empty. See that saying nothing earns less than trying: lower the "
                "weight of any penalty, and check the chat template with `grpo check`.",
                is_empty,
            )

    def _mastered(self) -> Symptom | None:
        flat, reward = _of(self.latest, "flat_share"), _of(self.latest, "reward")
        if flat >= 0.95 and self._earns(0.95) and (self._varied or self._best >= 1):
            return Symptom(
                "mastered",
                f"The prompts are mastered: the mean reward is {reward:.3g}, the best is {self._best:.3g}, and "
                f"{flat:.0%} of the groups are flat. Stop here, or add harder prompts. If that is too good to be true, "
                "check the rewards.",
            )
        return None

    def _without_signal(self) -> Iterator[Symptom]:
        names = self._lines[-1].get("spreads", {}).keys() - {*self._penalties}
        for name in sorted(names, key=lambda name: (_mean(scores(self.latest, name), 0), name)):
            spreads, now = [line.get("spreads", {}).get(name) for line in self.latest], scores(self.latest, name)
            if any(spreads) or spreads.count(0) < len(spreads) / 2:
                continue
            peak = _mean(scores(self._peaks.get(name, []), name), -math.inf)
            if name not in self._varied or _mean(now) < peak - 0.25 * abs(peak):  # else it may have been learned
                what = f"is always {now[0]:.3g}" if len(set(now)) == 1 else "is the same for all answers to a prompt"
                cure = "If the model never gets that far, give partial credit, easier prompts or a warm start"
                cure = "If every answer deserves that, it does no harm, and can be removed" if min(now) > 0 else cure
                yield Symptom(
                    "constant_reward",
                    f"The reward {name} {what}, so it teaches nothing. Try it with `grpo check`. {cure}.",
                )
                return

    def _trends_of_length(self) -> Iterator[Symptom]:
        windows = self.first[:3], list(self._lines)[:3], self.latest  # few, as a length can run away within five steps
        first, earlier, now = (_of(w, "completion_tokens") for w in windows)
        pays = has_risen(scores(self.first), scores(self.latest))
        # Answers may well grow longer as they get better, but not this fast.
        if now > 2 * first + 8 and (now > 3 * earlier + 8 or not pays):
            yield Symptom(
                "length_runaway",
                f"Completions have grown from {min(first, earlier):,.0f} to {now:,.0f} tokens"
                f"{', and earn no more' * (not pays)}. See that no reward pays for length alone; add the reward "
                "length_penalty, or lower learner.lr.",
                lambda episode: episode.sampled_tokens,
            )
        if now < first / 4 and not pays:
            yield Symptom(
                "length_collapse",
                f"Completions have shrunk from {first:,.0f} to {now:,.0f} tokens, and earn no more. Lower the weight "
                "of any penalty, or learner.lr.",
                lambda episode: -episode.sampled_tokens,
            )

    def _conflicts(self) -> Iterator[Symptom]:
        for fallen, peak in self._peaks.items():
            then, now = scores(peak, fallen), scores(self.latest, fallen)
            if fallen in self._penalties or not (has_risen(now, then) and _mean(now) < _mean(then) * 2 / 3 > 0):
                continue
            for risen in self._peaks.keys() - {fallen}:
                if has_risen(was := scores(peak, risen), has := scores(self.latest, risen)):
                    yield Symptom(
                        "reward_conflict",
                        f"The reward {risen} has risen from {fmean(was):.3g} to {fmean(has):.3g}, while {fallen} has "
                        f"fallen from {fmean(then):.3g} to {fmean(now):.3g}. The model may be gaming {risen}: lower "
                        f"its weight, or pay it only where {fallen} is earned too.",
                        lambda e, a=risen, b=fallen: (e.rewards.get(a) or 0) - (e.rewards.get(b) or 0),  # type: ignore[misc]
                    )
                    return


def scores(lines: Iterable[Line], reward: str | None = None) -> list[float]:
    """Returns one reward's mean in each of the steps, or that of their weighted sum."""
    values = (line["rewards"].get(reward) if reward else line["reward"] for line in lines)
    return [value for value in values if value is not None]


def has_risen(before: Sequence[float], after: Sequence[float]) -> bool:
    """Says whether the mean is higher by more than the steps' own noise explains."""
    if min(len(before), len(after)) < 3 or max(map(abs, (*before, *after))) > 1e100:  # its square would overflow
        return False
    error = math.sqrt(variance(before) / len(before) + variance(after) / len(after))
    return fmean(after) - fmean(before) > _SIGMAS * error + 1e-9


def _of(lines: list[Line], key: str) -> float:
    return mean(line.get(key) for line in lines) or 0.0


def _mean(values: list[float], default: float = math.nan) -> float:
    return fmean(values) if values else default
