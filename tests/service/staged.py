"""A run without a model: the real folder, supervisor and service, around steps that a test makes up."""

import asyncio
import contextlib
import json
import math
import random
import re
import signal
import subprocess
import sys

import aiohttp
import yaml

from grpo.config.root import Config
from grpo.monitor import metrics
from grpo.orchestrator.build import run_info
from grpo.rollout.advantages import compute_advantages
from grpo.service.controls import Controls
from grpo.service.server import serving
from grpo.storage.run_folder import RunFolder
from grpo.storage.secret import link_to, reading_token, run_token
from grpo.supervisor import Supervisor
from grpo.types import Completion, Episode, Fate, Group, Prompt, PromptRef

HOSTILE = '</script><script>window.hacked = 1</script><img src=x onerror="window.hacked = 1"> \x1b[2J \u202e \ud83d'
PROMPTS = 10
GROUPS = 2  # in a step


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while True:
            if result := condition():
                return result
            await asyncio.sleep(0.02)


@contextlib.contextmanager
def dashboard_of(*run_dirs):
    """Yields the link of the real command. It starts with SIGINT ignored, as a script's background job does."""
    command = ["env", "--ignore-signal=INT", sys.executable, "-m", "grpo.main", "dashboard", *run_dirs]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield re.fullmatch(r"The dashboard is at (http://127.0.0.1:\d+/\?token=\w+)\n", process.stdout.readline())[
                1
            ]
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
            assert process.stdout.read() == "Ctrl-C ends it.\n"
        finally:
            process.kill()


class Staged:
    """Stages a run whose prompts come in order. Prompt 3 gives flat groups, and prompt 4 hostile text in turns."""

    def __init__(self, path, **sections):
        required = {"model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}, "rewards": ["right", "brief"]}
        self.config = Config.model_validate(required | sections)
        self.path = path
        self.step = 0

    @contextlib.contextmanager
    def opened(self, step=0):
        self.step = step
        with RunFolder(self.path, save_tokens=False) as self.folder:
            self.folder.begin(step, self.config.learner.steps)
            yield self

    def rewind(self):
        self.folder.rewind(self.step, yaml.safe_dump(self.config.model_dump(mode="json")))
        self.folder.update_status(state="running")

    @contextlib.asynccontextmanager
    async def served(self, step=0):
        with self.opened(step):
            async with Supervisor(self.config.supervisor) as self.supervisor:
                self.controls = Controls(self.supervisor, can_evaluate=bool(self.config.data.eval))
                async with serving(
                    self.config.service, run_info(self.config), self.supervisor, self.folder, self.controls
                ):
                    self.url = self.folder.status["url"]
                    self.token = run_token(self.path)
                    self.link = link_to(self.path, self.url)
                    self.rewind()
                    reader = {"Authorization": f"Bearer {reading_token(self.token)}"}
                    async with aiohttp.ClientSession(self.url, headers=reader) as self.client:
                        yield self

    async def get(self, path, **query):
        async with self.client.get(path, params=query) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    def add_steps(self, count, **changes):
        for _ in range(count):
            self.step += 1
            groups = [self.group((self.step - 1) * GROUPS + place) for place in range(GROUPS)]
            self.folder.write_step(self.line(self.step, groups) | changes, groups)

    def add_many_steps(self, count, with_episodes=20):
        """Only the last have episodes, and none waits for the disk."""
        like = self.line(1, [self.group(0), self.group(3)])
        last = self.step + count - with_episodes
        with (self.path / "metrics.jsonl").open("a") as file:
            for step in range(self.step + 1, last + 1):
                reward = 1 - math.exp(-2 * step / last) + random.gauss(0, 0.1)
                file.write(json.dumps(like | self._measured(step) | {"step": step, "reward": reward}) + "\n")
        self.step = last
        self.add_steps(with_episodes)

    def evaluate(self, reward, name="test", **more):
        line = {"step": self.step, "set": name, "reward": reward, "reward_stderr": 0.01, "rewards": {"right": reward}}
        with (self.path / "eval.jsonl").open("a") as file:
            file.write(json.dumps(line | {"pass@1": reward, "pass@2": reward**0.5, "samples": 2} | more) + "\n")

    def line(self, step, groups):
        return metrics.of_groups(step, groups) | self._measured(step)

    def _measured(self, step):
        noise = random.Random(step)
        names = "loss grad_norm logprob_gap entropy clip_share lr learner_busy mfu"
        parts = {
            f"{name}_seconds": noise.random() for name in ("wait", "backward", "update", "sync_wait", "write_wait")
        }
        figures = {name: noise.random() for name in names.split()} | parts | {"step_seconds": sum(parts.values())}
        return figures | {"sync_seconds": 0.1, "trained_tokens": 24, "tokens_per_second": 24 / figures["step_seconds"]}

    def group(self, number):
        epoch, row = divmod(number, PROMPTS)
        episodes = []
        for place in range(4):
            reward = 0.5 if row == 3 else number + place / 4
            episode = Episode(
                [Completion([1], [1, 2, 3], [-1.0] * 3, "stop", 0)], text=f"Reply {place} to {row}.", reward=reward
            )
            episode.rewards = {"right": reward, "brief": 0.0}
            if row == 4:
                episode.text = HOSTILE
                episode.turns = [{"role": "assistant", "content": HOSTILE}, {"role": "tool", "content": "It is 7."}]
                first = {"continues": None, "kept": 0, "messages": episode.turns[:1]}
                episode.transcript = [first, first | {"continues": 0, "kept": 1}]
            episodes.append(episode)
        compute_advantages(episodes, self.config.rollout)
        for episode in episodes:
            episode.fate = episode.fate or Fate.TRAINED
        content = [{"role": "user", "content": HOSTILE}] if row == 4 else f"Question {row}?"
        return Group(number, PromptRef(epoch, row), Prompt(content, [1]), number // GROUPS, episodes)
