"""A reward in TRL's convention. It gets a group's completions, and returns a score for each."""

from grpo.rewards import last_number


def brevity(completions, completion_ids, answer, **_):
    """Pays only for right answers. If any short reply earns a bonus, the model learns to say nothing."""
    rights = last_number(completions, answer)
    return [right * (1 - len(ids) / 20) for right, ids in zip(rights, completion_ids, strict=True)]
