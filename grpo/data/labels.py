"""Tells a task with a fixed set of labels from one whose gold values are free text."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from grpo.types import gold_texts

_MAX_LABELS = 1000
_MAX_LABEL_CHARACTERS = 80
_MAX_UNIQUE_SHARE = 0.1  # of rows whose value occurs once; it estimates how often a new row brings a new value


def count_answers(answers: Iterable[Any]) -> Counter[str]:
    """Counts the rows of each gold value. Of a row's several right answers, the first counts."""
    return Counter(text for answer in answers for text in gold_texts(answer)[:1])


def labels_among(counts: Counter[str]) -> list[str]:
    """Returns the values in order if they are labels, and else none."""
    unique = sum(count == 1 for count in counts.values())
    is_closed = 1 < len(counts) <= _MAX_LABELS and unique <= _MAX_UNIQUE_SHARE * counts.total()
    if not is_closed or max(map(len, counts)) > _MAX_LABEL_CHARACTERS:
        return []
    return sorted(counts, key=lambda label: (len(label) if label.isdecimal() else 0, label))
