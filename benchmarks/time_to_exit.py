"""Seconds from a fatal fault until the command, and all that it started, is gone. The tiny checkpoint is included."""

import contextlib
import tempfile
import time
from pathlib import Path

from tests.support import scripted_server, tiny
from tests.support.project import Project, command_line, reward, wait_until
from tests.support.scripted_server import COMPLETE, Fault, ScriptedServer


def server_fault(action):
    def strike(project, server):
        server.faults.append(Fault(COMPLETE, action))

    return strike


def kill_server(project, _):
    next(p for p in project.survivors() if command_line(p)[1:2] == [scripted_server.__file__]).kill()


def release(project, _):
    (project.folder / "released").touch()


HELD = ("backward holds", 20)
RAISING = {"rewards": [reward("misbehaving", args={"how": "raise", "from_row": 48})], "data.shuffle": False}
OWNED = {"generator.command": scripted_server.command(), "generator.urls": [], "generator.max_restarts": 0}
FAULTS = {
    "a reward starts raising": (RAISING, HELD, release),
    "the rollout loop raises": ({}, None, server_fault("huge id")),
    "the loss is not finite": ({}, None, server_fault("vanishing logprobs")),
    "the server starts answering 500 (with all retries)": ({}, None, server_fault("500")),
    "the server dies, with no restart left": (OWNED, None, kill_server),
    "SIGTERM while the learner is stuck": ({}, HELD, lambda project, _: project.process.terminate()),
    "SIGKILL": (OWNED, None, lambda project, _: project.process.kill()),
}

if __name__ == "__main__":
    for name, (settings, sabotage, strike) in FAULTS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            project = Project(Path(folder), model := tiny.save(Path(folder, "model")), rows=200)
            server = stack.enter_context(ScriptedServer(model).running())
            process = project.start({"generator.urls": [server.url], "learner.steps": 10**6} | settings, sabotage)
            project.wait_for_step(19)
            began = time.monotonic()
            strike(project, server)
            code = process.wait(60)
            wait_until(lambda project=project: not project.survivors())
            print(f"{name}: {time.monotonic() - began:.1f} s, exit code {code}")
