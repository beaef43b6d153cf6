"""A reward in TRL's convention. It gets a group's completions, and returns a score for each."""


def brevity(completion_ids, **_):
    return [1 - len(ids) / 20 for ids in completion_ids]
