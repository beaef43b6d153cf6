"""Rewards for the tests' runs: one that a tiny model can learn, and ones that misbehave."""

import asyncio
import ctypes
import os
import subprocess
import time
from pathlib import Path


def low_ids(completion_ids, **_):
    """About 0.25 for a random model, and never quite the same for two completions."""
    return [sum(4 <= token < 68 for token in ids) / len(ids) + sum(ids) / 1e6 for ids in completion_ids]


def constant(completions, value, **_):
    return [value] * len(completions)


def flat_for_some(completion_ids, answer):
    return [0.25] * len(answer) if answer[0] % 3 == 0 else low_ids(completion_ids)


def any_low_id(completion_ids):
    return [float(4 <= ids[0] < 132) for ids in completion_ids]


def slow_for_some(completion_ids, answer, seconds):
    time.sleep(seconds if answer[0] % 5 == 0 else 0)
    return low_ids(completion_ids)


def misbehaving(completion_ids, answer, how, every=1, from_row=0):
    if answer[0] >= from_row and answer[0] % every == 0:
        match how:
            case "raise":
                return [1 / 0]
            case "hang":
                subprocess.Popen(["sleep", "600"], start_new_session=True)
                return [5**5**5**5]
            case "exit":
                os._exit(3)
            case "segfault":
                ctypes.string_at(0)
            case "short":
                return [1.0]
            case "text":
                return ["good"] * len(answer)
    return low_ids(completion_ids)


async def meeting(completions, folder, party):
    """Returns only once `party` calls are open at the same time."""
    Path(folder, f"{os.getpid()}-{id(completions)}").touch()
    while len(list(Path(folder).iterdir())) < party:
        await asyncio.sleep(0.01)
    return [1.0] * len(completions)
