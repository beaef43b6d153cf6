"""One real run, watched and steered in every way: over HTTP, by the commands, and from the page in Chromium."""

import asyncio
import json
import re
import signal
import sys

import aiohttp
from playwright.async_api import expect
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.service.browser import GONE, chromium, drawn, opened
from tests.support.project import ENDLESS, read_lines

STALL_SECONDS = 10


class Operator:
    """Plays the person who watches and steers the run."""

    def __init__(self, project):
        self.project = project
        self.url = project.status["url"]
        self.link = re.search("The dashboard is at (.*)", project.output)[1]
        self.token = (project.run_dir / "token").read_text()

    async def http(self, method, path, code=200, token=True, headers=None, **options):
        bearer = {"Authorization": f"Bearer {self.token}"} if token else {}
        headers = bearer | (headers or {})
        async with aiohttp.request(method, self.url + path, headers=headers, **options) as response:
            assert response.status == code, await response.text()
            return await response.json() if response.content_type == "application/json" else await response.text()

    async def command(self, name, *options):
        arguments = ["-m", "grpo.main", name, self.project.run_dir, *options]
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=asyncio.subprocess.PIPE)
        output, _ = await process.communicate()
        assert process.returncode == 0
        return json.loads(output) if "--json" in options else output.decode()

    async def until(self, condition):
        await asyncio.to_thread(self.project.wait_for, condition, 60)

    async def sees_it_train(self):
        step = self.project.status["step"]
        await self.until(lambda: self.project.status["step"] > step + 2)


async def reads_and_is_refused(you):
    await you.http("GET", "/api/episodes", 401, token=False)
    status = await you.http("GET", "/api/status")
    assert status["state"] == "running"
    assert list(status["pipeline"]) == ["generating", "scoring", "buffered", "training"]
    assert (await you.http("GET", "/api/metrics?limit=2"))["metrics"] == you.project.metrics[:2]
    groups = (await you.http("GET", "/api/episodes?step=1"))["groups"]
    written = read_lines(you.project.run_dir / "episodes" / "step-000001.jsonl")
    assert [e["completion"] for group in groups for e in group["episodes"]] == [e["completion"] for e in written]
    families = {family.name: family for family in text_string_to_metric_families(await you.http("GET", "/metrics"))}
    assert families["grpo_step"].samples[0].value >= 2
    assert sum(sample.value for sample in families["grpo_tokens"].samples) > 0

    await you.http("POST", "/api/stop", 401, token=False)
    await you.http("POST", "/api/stop", 403, headers={"Origin": "http://elsewhere.example"})
    await you.http("GET", "/api/episodes", 403, headers={"Host": "elsewhere.example"})
    await you.http("POST", "/api/stop", 400, data="{")
    await you.http("POST", "/api/stop", 413, data=bytes(100_000))
    await you.sees_it_train()


async def steers_by_command(you):
    step = (await you.command("pause", "--json"))["step"]
    outlasting_the_stall_timeout = asyncio.ensure_future(asyncio.sleep(STALL_SECONDS + 1))
    assert (await you.http("POST", "/api/pause"))["state"] == "paused"
    assert (await you.command("checkpoint", "--json"))["checkpoint_step"] == step
    assert you.project.checkpoints[-1] == f"step-{step:06d}"
    await you.http("POST", "/api/eval")
    await you.until(lambda: read_lines(you.project.run_dir / "eval.jsonl")[-1]["step"] == step)
    await you.until(lambda: you.project.status["evaluating"] is False)
    return step, outlasting_the_stall_timeout


async def test_a_live_run_is_watched_and_steered(project):
    settings = {"data.holdout": 4, "supervisor.stall_timeout": STALL_SECONDS, "service.tensorboard": True}
    project.start(ENDLESS | settings | {"checkpoint.every": None, "learner.lr": 1e-5})
    project.wait_for_step(3)
    you = Operator(project)
    await reads_and_is_refused(you)
    step, long_pause = await steers_by_command(you)

    async with chromium() as browser, opened(browser, you.link, GONE) as page:
        await expect(page.locator("#state")).to_have_text("paused")
        await expect(page.locator(".episode")).to_have_count(16)
        shown, pixels = await drawn(page)
        assert shown == step
        assert pixels > 100
        await long_pause
        health = await you.http("GET", "/healthz", token=False)
        del health["quiet_seconds"]
        assert health == {"healthy": True, "state": "paused", "step": step}
        assert (await you.command("resume", "--json"))["state"] == "running"
        await you.sees_it_train()

        await page.get_by_role("button", name="Pause").click()
        await page.get_by_label("Token", exact=True).fill(you.token)
        await page.keyboard.press("Enter")
        await expect(page.locator("#state")).to_have_text("paused")
        await expect(page.locator(".chart .line .dim").first).to_have_text(f"step {project.status['step']:,}")
        assert (await drawn(page))[0] > step
        await page.get_by_role("button", name="Save").click()
        await you.until(lambda: project.status["checkpoint_step"] == project.status["step"])
        await page.get_by_role("button", name="Resume").click()
        await you.sees_it_train()

        assert (await you.http("POST", "/api/stop"))["pending"] == ["stop"]
        await asyncio.to_thread(project.expect, 0, f"The dashboard is at {you.url}", "Stopped on request")
        last = await you.command("stop", "--json")
        assert (last["state"], last["checkpoint_step"]) == ("stopped", len(project.metrics))
        assert "stopped at step" in await you.command("status")
        assert "report.html" in await you.command("report")
        async with opened(browser, (project.run_dir / "report.html").as_uri()) as report:
            await expect(report.locator("#state")).to_have_text("stopped")
            for title in ("Reward", "Evaluation", "Entropy"):
                _, pixels = await drawn(report, title)
                assert pixels > 20, title

        assert you.token not in project.output + (project.run_dir / "logs" / "run.log").read_text()
        assert "token=" not in (project.run_dir / "logs" / "run.log").read_text()
        board = EventAccumulator(str(project.run_dir / "tensorboard")).Reload()
        assert [event.step for event in board.Scalars("reward")] == [line["step"] for line in project.metrics]

        await expect(page.locator(".episode")).to_have_count(16)
        project.start({"service.tensorboard": False})
        await you.sees_it_train()
        assert project.status["url"] == you.url
        await expect(page.locator("#state.good")).to_have_text("running")
        project.process.kill()
        await expect(page.locator("#state.bad")).to_have_text("unreachable")
        await expect(page.locator("#commands button")).to_have_count(0)
    project.expect(-signal.SIGKILL)
