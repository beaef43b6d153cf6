"""How fast a run of 100,000 steps opens, and what ten open dashboards cost."""

import asyncio
import contextlib
import math
import tempfile
import time
from pathlib import Path
from statistics import fmean, median, stdev

import aiohttp

from grpo.commands.report import write_report
from tests.service.browser import chromium
from tests.service.staged import Staged
from tests.support import tiny
from tests.support.project import ENDLESS, Project

STEPS, DASHBOARDS = 100_000, 10
ROUNDS, ROUND_SECONDS = 25, 4.1  # a dashboard asks every 2 s


async def seconds_to_open(browser, url):
    """Until the reward's curve has its last step, and episodes are shown."""
    async with await browser.new_page() as page:
        began = time.monotonic()
        await page.goto(url)
        await page.locator(".chart").first.get_by_text(f"step {STEPS:,}").wait_for()
        await page.locator(".episode").first.wait_for()
        return time.monotonic() - began


async def core_share(run, seconds=20):
    """This process's, while it gets four steps a second."""
    began, used = time.monotonic(), time.process_time()
    for _ in range(4 * seconds):
        run.add_steps(1)
        await asyncio.sleep(0.25)
    return (time.process_time() - used) / (time.monotonic() - began)


async def long_run(folder):
    with (run := Staged(folder, learner={"steps": 2 * STEPS})).opened():
        run.rewind()
        run.add_many_steps(STEPS)
    began = time.monotonic()
    report = write_report([folder], None)
    print(f"writing the report: {time.monotonic() - began:.1f} s, {report.stat().st_size / 1e6:.1f} MB")
    async with chromium() as browser:
        times = [await seconds_to_open(browser, report.as_uri()) for _ in range(5)]
        print(f"opening the report: median {median(times):.2f} s, longest {max(times):.2f} s")
        async with run.served(STEPS):
            print(f"opening the dashboard at the moment of a resume: {await seconds_to_open(browser, run.link):.2f} s")
            times = [await seconds_to_open(browser, run.link) for _ in range(5)]
            print(f"opening the dashboard: median {median(times):.2f} s, longest {max(times):.2f} s")
            alone = await core_share(run)
            for _ in range(DASHBOARDS):
                await (await browser.new_page()).goto(run.link)
            await asyncio.sleep(3)
            print(f"serving {DASHBOARDS} pages in Chromium: {await core_share(run) - alone:.2%} of a core")


async def dashboard(client, known):
    """The page's requests, without the browser, which would take the training's cores."""
    while True:
        async with client.get("/view", params={"wait": 1, **known}) as response:
            curves = (await response.json())["training"]
        known |= {"step": curves["steps"][-1], "width": curves["width"]}


async def step_rate(project, client, dashboards):
    watching = [asyncio.ensure_future(dashboard(client, known)) for known in dashboards]
    began, step = time.monotonic(), project.status["step"]
    await asyncio.sleep(ROUND_SECONDS)
    rate = (project.status["step"] - step) / (time.monotonic() - began)
    for task in watching:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    return rate


async def real_run(folder):
    """A tiny model's steps are nearly all Python, so it feels every moment that the service holds the interpreter."""
    folder.mkdir()
    project = Project(folder, tiny.save(folder / "model"))
    process = project.start(ENDLESS | {"checkpoint.every": None, "learner.lr": 1e-6}, env={"OMP_NUM_THREADS": "1"})
    try:
        project.wait_for_step(50)
        dashboards, costs = [{} for _ in range(DASHBOARDS)], []
        bearer = {"Authorization": f"Bearer {(project.run_dir / 'token').read_text()}"}
        async with aiohttp.ClientSession(project.status["url"], headers=bearer) as client:
            await step_rate(project, client, dashboards)
            for _ in range(ROUNDS):
                watched = await step_rate(project, client, dashboards)
                await asyncio.sleep(2)  # the run still answers the requests that were left
                costs.append(1 - watched / await step_rate(project, client, []))
    finally:
        process.terminate()
        process.wait(60)
    error = stdev(costs) / math.sqrt(ROUNDS)
    print(f"{DASHBOARDS} dashboards cost a real run {fmean(costs):.1%} ± {error:.1%} of its steps a second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(long_run(Path(scratch, "long")))
        asyncio.run(real_run(Path(scratch, "real")))
