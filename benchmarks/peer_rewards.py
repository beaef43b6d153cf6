"""The rewards of the comparisons with TRL. Both trainers call these same functions."""


def dense(completion_ids, **_):
    """Differs between any two completions, in practice, so that no group is flat and no advantage is 0."""
    return [len(set(ids)) / len(ids) + sum(ids) % 997 / 1e4 for ids in completion_ids]


def is_the_label(completions, intent, **_):
    return [float(reply[-1]["content"].strip() == label) for reply, label in zip(completions, intent, strict=True)]
