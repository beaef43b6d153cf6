"""An environment for verifiers 0.4, with the library's defaults. Its rewards tell how it was run."""

import os
import sys
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["Questions", "TwoTurns"]

hosts = []


def refuse_other_hosts(event, arguments):
    address = {"socket.getaddrinfo": arguments, "socket.connect": arguments[-1:] and arguments[-1]}.get(event)
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", b"127.0.0.1"):
        hosts.append(address[0])
        raise OSError(f"this test sends nothing to {address[0]}")


sys.addaudithook(refuse_other_hosts)


class Data(vf.TaskData):
    answer: str


class Question(vf.Task[Data]):
    @vf.reward(weight=0.5)
    async def turns(self, trace):
        return trace.num_turns

    @vf.reward
    async def stayed_here(self, trace, runtime):
        could_upload = "prime_runs" in sys.modules or "PRIME_API_KEY" in os.environ
        return runtime.type == "subprocess" and not hosts and not could_upload

    @vf.reward
    async def confined(self, trace):
        try:
            Path("escaped").touch()
        except PermissionError:
            return 1
        return 0

    @vf.metric
    async def process(self, trace):
        return os.getpid()

    @vf.metric
    async def unasked(self, trace):
        return 1


class Settings(vf.TasksetConfig):
    split: str = "train"


class Questions(vf.Taskset[Question, Settings]):
    def load(self):
        for number in range(6) if self.config.split == "train" else range(5, 7):
            yield Question(Data(prompt=f"Say {number}.", answer=str(number)), self.config.task)


class Seats(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class TwoTurns(vf.Env[Seats]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as interaction:
            await interaction.turn()
            await interaction.turn("Again.")
