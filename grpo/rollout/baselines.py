"""Computes the controls of an evaluation: what the commonest answer scores, and what a lenient reader would give."""

from dataclasses import dataclass
from typing import Any, Self

from grpo.data.labels import count_answers, labels_among
from grpo.rewards.json_values import as_json, field_score
from grpo.rewards.last_numbers import NUMBER
from grpo.rewards.prose import states
from grpo.types import Episode, Group, gold_texts


@dataclass(frozen=True)
class Baselines:
    """Holds what a task's training rows say about its gold values."""

    commonest_answer: str
    labels: tuple[str, ...]  # empty unless the gold values are labels

    @classmethod
    def of(cls, answers: list[Any]) -> Self | None:
        """Takes the training rows' gold values, and returns None if there are none."""
        counts = count_answers(answers)
        if not counts:
            return None
        [(commonest, _)] = counts.most_common(1)
        return cls(commonest, tuple(labels_among(counts)))

    def commonest_is_right(self, group: Group) -> bool:
        return self.commonest_answer in gold_texts(group.prompt.columns.get("answer"))

    def is_right_in_any_form(self, group: Group, episode: Episode) -> bool:
        """Says whether a lenient reader finds the gold value in the episode."""
        # Numbers may be labels, or results that other numbers lead up to, so they are read in both ways.
        labels_are_numbers = self.labels and all(map(NUMBER.fullmatch, self.labels))
        if labels_are_numbers and states_the_gold_value(group, episode):
            return True
        return states_the_gold_value(group, episode, self.labels)


def states_the_gold_value(group: Group, episode: Episode, labels: tuple[str, ...] = ()) -> bool:
    """Says whether the episode's last completion gives the gold value, whatever words stand around it."""
    answer = group.prompt.columns.get("answer")
    golds = gold_texts(answer)
    if golds and as_json(golds[0]) is not None:
        return field_score(episode.text, golds[0]) == 1
    return states(episode.text, answer, labels, anywhere=True) == 1
