"""Rewards and environments for the tests: ones that a tiny model can learn, and ones that misbehave."""

import asyncio
import ctypes
import json
import os
import random
import signal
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


def scaled(completion_ids, answer, factor, rows=None):
    return [score * (factor if rows is None or answer[0] in rows else 1) for score in low_ids(completion_ids)]


def lost_for_a_while(completion_ids, trainer_state, after, left, marker):
    """From a step on, only a share of it is left, as in a collapse. That ends once a run has gone back."""
    status = json.loads(Path(marker).read_text())
    has_fallen = trainer_state.global_step >= after and not status["rollbacks"]
    return [(1 + score / 10) * (left if has_fallen else 1) for score in low_ids(completion_ids)]


def talkative(completion_ids, megabytes):
    print(("x" * 999 + "\n") * 1000 * megabytes, "The last line.")
    return low_ids(completion_ids)


def indiscreet(completions):
    print("Calling with", key := os.environ["JUDGE_API_KEY"], end="")
    raise PermissionError(f"the key {key} has expired")


def waiting(completion_ids):
    """Says that it has been called, and waits for the test to let go."""
    Path("held").touch()
    while not Path("released").exists():
        time.sleep(0.02)
    return low_ids(completion_ids)


async def waiting_async(completion_ids):
    Path("held-async").touch()
    while not Path("released").exists():
        await asyncio.sleep(0.02)
    return low_ids(completion_ids)


class Waiting:
    def reset(self):
        Path("held-environment").touch()
        while not Path("released").exists():
            time.sleep(0.02)

    def step(self, text):
        return None, random.random(), True


async def meeting(completions, folder, party):
    """Returns only once `party` calls are open at the same time."""
    Path(folder, f"{os.getpid()}-{id(completions)}").touch()
    while len(list(Path(folder).iterdir())) < party:
        await asyncio.sleep(0.01)
    return [1.0] * len(completions)


class Scripted:
    """An environment that does what the model says, and notes its instances in a folder."""

    def __init__(self, folder, opening=None):
        self.folder, self.opening, self.said = folder, opening, []

    def reset(self, answer, seed):
        self.mark = Path(self.folder, f"open-{os.getpid()}-{time.monotonic_ns()}")
        self.mark.touch()
        self.secret = random.random()
        return self.opening and self.opening.format(pid=os.getpid(), many="x" * 300, fault=1 / answer)

    def step(self, text):
        self.said.append(text)
        word, _, rest = text.partition(" ")
        match word:
            case "echo":
                return rest, 0.25, False
            case "recall":
                return "+".join(self.said), 0.25, False
            case "secret":
                return str(self.secret), 0.25, False
            case "pid":
                return str(os.getpid()), 0.25, False
            case "return":
                return eval(rest)
            case "sleep":
                time.sleep(float(rest))
                return "slept", 0.25, False
            case "block":
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
                time.sleep(600)
            case "exit":
                os._exit(3)
            case "raise":
                raise KeyError("as told")
        return None, 1.0, True

    def close(self):
        self.mark.unlink()
        assert "dirty" not in self.said


class AsyncScripted(Scripted):
    async def step(self, text):
        if text.startswith("sleep"):
            await asyncio.sleep(float(text.split()[1]))
        if text == "meet":  # returns only once all four are in a call
            Path(self.folder, f"met-{id(self)}").touch()
            while len(list(Path(self.folder).glob("met-*"))) < 4:
                await asyncio.sleep(0.01)
        return super().step(text)

    async def close(self):
        await asyncio.sleep(0)
        super().close()


class Signal:
    """The second turn must begin with a character from the half of ASCII that the observation stands for."""

    def reset(self):
        self.wanted = None

    def step(self, text):
        if self.wanted is None:
            self.wanted = random.choice(["!O", "P~"])
            return self.wanted[0] * 12, 0.0, False
        return None, float(self.wanted[0] <= text[:1] <= self.wanted[1]), True
