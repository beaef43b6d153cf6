def low_ids(completion_ids):
    return [1 - sum(ids) / len(ids) / 260 for ids in completion_ids]
