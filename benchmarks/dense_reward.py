"""The reference work's reward, for both trainers."""


def dense(completion_ids, **_):
    """Differs between any two completions, in practice, so that no group is flat and no advantage is 0."""
    return [len(set(ids)) / len(ids) + sum(ids) % 997 / 1e4 for ids in completion_ids]
