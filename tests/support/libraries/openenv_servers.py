"""Serves several environments with OpenEnv's own server, each under a path. Usage: openenv_servers.py PORT"""

import os
import random
import sys

import fastapi
import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Reply(Action):
    message: str


class Move(Action):
    row: int
    column: int


class Shown(Observation):
    text: str
    turn: int | None = None


class Echo(Environment):
    """Asks for the number that the seed gives, and takes a few commands."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, highest=10**6, answer=None):
        self.number = random.Random(seed).randint(1, highest)
        return Shown(text=f"Say {self.number} for row {answer}.", metadata={"secret": "hidden"})

    def step(self, action):
        if action.message == "raise":
            raise ValueError("asked for")
        if action.message == "exit":
            os._exit(1)
        is_right = action.message == str(self.number)
        return Shown(text=f"Not {action.message}.", turn=1, reward=1 if is_right else -0.25, done=is_right)


class Unseeded(Echo):
    def reset(self):
        return super().reset()


class Board(Echo):
    def step(self, action):
        return Shown(text="", reward=action.row * action.column, done=True)


class Safe(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("safe")
        self.turned = 0

        @tools.tool
        def turn(by: int) -> str:
            """Turns the dial."""
            self.turned += by
            return f"It is at {self.turned}."

        super().__init__(tools)

    def reset(self, seed=None):
        return Observation(metadata={"question": "Turn it to 5."})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.done = self.turned == 5
        observation.reward = 1 if observation.done else 0.125
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


app = fastapi.FastAPI()
app.mount("/echo", create_app(Echo, Reply, Shown, max_concurrent_envs=3))
app.mount("/unseeded", create_app(Unseeded, Reply, Shown))
app.mount("/board", create_app(Board, Move, Shown, max_concurrent_envs=8))
app.mount("/safe", create_app(Safe, CallToolAction, CallToolObservation, max_concurrent_envs=2))
app.mount("/", create_app(Echo, Reply, Shown, max_concurrent_envs=2))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
